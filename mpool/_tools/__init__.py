"""The `mpool` command and the pytest plugin. Nothing below imports them."""
