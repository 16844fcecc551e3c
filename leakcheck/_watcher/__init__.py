"""The native watcher: a preloaded C library (in `c/`), and the Python that builds it and judges what it saw."""
