"""A child reads, resizes and drops the parent's arrays, and makes its own. Some are still alive at exit."""

import os

import numpy

import mpool

runtime = mpool.Runtime("mlock")
with runtime.numpy_allocator():
    made, kept = numpy.arange(10_000), runtime.empty(10_000, "int64")
    kept[:] = made
    if (pid := os.fork()) == 0:
        made.resize(20_000, refcheck=False)
        is_right = (made[:10_000] + kept == 2 * numpy.arange(10_000)).all()
        kept[:] = 0
        del made, kept
        os._exit(0 if is_right else 1)
assert os.waitpid(pid, 0)[1] == 0
assert (made == kept).all() and runtime.stats().blocks == 2
