"""An old code base with two leaks. The baseline's tests edit copies of it, at the comments in capitals."""

import mpool

runtime = mpool.Runtime()


def load():
    runtime.alloc(4096)


def cache():
    """It forgets to free."""
    # ADD HERE
    runtime.alloc(4 * 1024)  # FIX ME


for _ in range(1):
    load()
cache()
