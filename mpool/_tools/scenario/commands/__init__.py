"""The `mpool replay` and `mpool explore` commands, and the collector for pytest."""
