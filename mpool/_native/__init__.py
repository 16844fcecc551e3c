"""Python's side of the compiled code: the layouts that both share, and caching, loading and calling it."""
