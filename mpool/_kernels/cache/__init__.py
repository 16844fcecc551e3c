"""The cache's mechanism: a region's states, hits, the native steps of a miss, and the monitor's thread."""
