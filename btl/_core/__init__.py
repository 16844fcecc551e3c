"""The lowest layer: what a transport is, and how one is found. It imports no transport."""
