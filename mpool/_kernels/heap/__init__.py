"""The heap's mechanism: spans of pages, slabs of small blocks, and the checking mode's patterns."""
