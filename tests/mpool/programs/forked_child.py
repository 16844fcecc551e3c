"""A forked child cannot use its parent's registrations, and has a runtime and a report of its own."""

import os
import sys
import warnings

import numpy
import pytest

import mpool
from memory import pinned_slots, simulated

warnings.simplefilter("ignore", DeprecationWarning)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


before, sim = descriptors(), simulated()
runtime = mpool.Runtime(["uring", sim], report=print, shared=True)
array, pool = numpy.ones(1 << 16), runtime.pool()
block, registration = runtime.alloc(111), pool.register(array)
block.view()[0] = 7
calls, slots = sim.calls, pinned_slots(pool.device)
if os.fork() == 0:
    assert descriptors() == before and pool.state == "detached" and block.view()[0] == 7
    for use in (lambda: pool.register(array), lambda: runtime.alloc(1), lambda: registration.key):
        with pytest.raises(mpool.TransportGoneError, match="parent process"):
            use()
    with mpool.Runtime("uring", report=print) as own:
        mine = own.pool().register(array)
        registration.release()
        block.free()
        with pytest.raises(mpool.InvalidFreeError):
            block.free()
        assert mine.key and own.pool().stats().regions == 1
        mine.release()
        own.alloc(222)
    assert runtime.finalize().ok and sim.calls == calls
    sys.exit()
assert os.wait()[1] == 0 and pinned_slots(pool.device) == slots
block.free(), registration.release()
