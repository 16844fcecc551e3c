"""Raises KeyboardInterrupt at each point of one operation in turn, and prints how many points there were.

Usage: interrupt_sweep.py OPERATION plain|strict
"""

import itertools
import mmap
import sys

import mpool
from interrupting import interrupted
from memory import bytes_seen_by, map_pages, pinned_slots, touch, wait_until
from mpool._native.layout import CLOSED_TO_CALLS
from support import PAGE

sys.unraisablehook = lambda unraisable: None  # An interrupt inside a finalizer is dropped by the interpreter.


witness = mpool.Runtime("uring")  # Keeps the ring open, to be read after each finalize.
ring, address = witness.pool().device, map_pages(64)
touch(witness.pool(), address, 1), witness.pool().flush()
if sys.argv[2] == "strict":
    ring.overlap, ring.threading, ring.max_region_bytes = False, "caller", 4 * PAGE
    gate = witness.pool()._cache.gate
    witness_table = gate.table  # The witness's cache still points to it.
    gate.__init__(gate.component, ring)
    witness.pool()._cache.sharers.clear()


def miss():
    kept.append(pool.register_range(address + PAGE, 6 * PAGE))


def batch():
    kept.append(pool.register_many([address, address + 20 * PAGE, address + 30 * PAGE], PAGE))


def release():
    private.release()
    kept[0].release()


def alloc():
    kept.append(runtime.alloc(3 * PAGE))


def many():
    kept.extend(runtime.alloc_many([64, 70 * PAGE] if ring.overlap else [64]))


def empty():
    runtime.empty(64, "uint8").resize(3 * PAGE, refcheck=False)


def heap():
    kept.append(pool.heap(mmap.mmap(-1, 4 * PAGE)))
    kept.append(kept[0].alloc(1))
    kept[0].close()


def extend():
    kept[0].extend(mmap.mmap(-1, 2 * PAGE))


def renew():
    return kept[0].key


def unload():
    runtime.unload("uring")


def finalize():
    runtime.finalize()


for point in itertools.count():
    runtime, kept = mpool.Runtime("uring", report=None, max_regions=5), []
    pool = runtime.pool()
    for page in (0, 50, 52):
        touch(pool, address + page * PAGE, 4 * PAGE if page == 0 else 1)
    private = pool.register_range(address + 40 * PAGE, 1, cache="off", permanent=True)
    if sys.argv[1] in ("unload", "finalize"):
        kept.append(runtime.alloc(1, permanent=True))
    if sys.argv[1] == "extend":
        kept.append(runtime.heap(mmap.mmap(-1, PAGE)))
    if sys.argv[1] == "renew":
        kept += runtime.alloc_many([PAGE] * (2 if ring.overlap else 1))
        pool.invalidate(kept[0].address, 1)
    if sys.argv[1] == "release":
        kept.append(pool.register_many([address + 44 * PAGE], 1, cache="off", permanent=True))
    was_reached = interrupted(point, globals()[sys.argv[1]])
    if pool.state == "owned":
        pool._cache.table.is_reapers = False  # It may otherwise take up what the interrupt left.
        wait_until(lambda: not pool._cache.table.calls)  # noqa: B023
        slots, stats = pinned_slots(ring), pool.stats()
        assert (len(slots), sum(size for _, size in slots)) == (stats.regions, stats.registered_bytes), point
        if sys.argv[1] == "renew":
            kept[0].view()[0] = 7
            assert bytes_seen_by(pool, kept[0], 1) == b"\7" and bytes_seen_by(pool, kept[-1]), point
        for handle in [private, *kept]:
            handle.__exit__()
        runtime.trim(), pool.flush()
        # What was made just before the interrupt, and never reached the caller, is a leak and is reported as one.
        assert not pinned_slots(ring) or runtime.finalize().leaks, point
    report = runtime.finalize()
    assert not pinned_slots(ring) and not report.errors, (point, str(report))
    assert pool._cache.table.calls == CLOSED_TO_CALLS and len(pool._cache.gate.component.users) == 1, point
    if not was_reached:
        break
print(point)
