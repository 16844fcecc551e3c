"""The `mpool replay` and `mpool explore` commands."""
