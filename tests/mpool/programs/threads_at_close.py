"""Counts the process's threads while a runtime is open, as its component closes, and afterwards."""

import os

import numpy

import mpool
from memory import map_pages, simulated, wait_until


def threads():
    return len(os.listdir("/proc/self/task"))


before, seen = threads(), []
sim = simulated(threading="serialized")
sim.on_close(lambda: (wait_until(lambda: threads() == before + 1, 2), seen.append("only this one")))
with mpool.Runtime([sim]) as runtime:
    runtime.pool().register(numpy.ones(1 << 20)).release()
    assert threads() == before + 1  # The reaper.
    runtime.pool().register_range(map_pages(1), 1).release()
    assert threads() == before + 2
assert seen
wait_until(lambda: threads() == before)
