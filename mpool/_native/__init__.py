"""Python's side of the compiled code: the layouts it shares, and building, caching and loading it."""
