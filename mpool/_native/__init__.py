"""Python's side of the compiled code: the layouts that both share, and loading and calling it."""
