"""Running whole scenarios in child processes: replaying, exploring and shrinking."""
