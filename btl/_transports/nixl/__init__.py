"""A transport over the caller's NIXL agent. Nothing here imports NIXL, since the agent brings all that is needed."""
