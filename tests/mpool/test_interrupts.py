"""A KeyboardInterrupt at any point of a miss, a release or teardown leaves the books true.

The interpreter runs signal handlers when a function starts and when a call to C returns. A profile function sees
just those moments, so each of them is tried in turn. The oracle is the ring's own list of slots.
"""

import itertools

import pytest

SWEEP = """
import gc, itertools, sys, btl, mpool
from memory import *
sys.unraisablehook = lambda unraisable: None  # An interrupt inside a finalizer is dropped by the interpreter.

def interrupted(point, work):
    seen = itertools.count()
    def profile(frame, event, argument):
        if event in ("call", "c_return") and "/mpool/_" in frame.f_code.co_filename.replace("/btl/_", "/mpool/_"):
            if next(seen) == point:
                raise KeyboardInterrupt
    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(seen) > point

witness = mpool.Runtime("uring")  # Keeps the ring open, to be read after each finalize.
ring, address = witness.pool().device, map_pages(64)
touch(witness.pool(), address, 1), witness.pool().flush()
if sys.argv[2] == "strict":
    ring.overlap, ring.threading, ring.max_region_bytes = False, "caller", 4 * PAGE
    gate = witness.pool()._cache.gate
    gate.__init__(gate.component, ring)
    witness.pool()._cache.sharers.clear()

def miss():
    kept.append(pool.register_range(address + PAGE, 6 * PAGE))
def batch():
    kept.append(pool.register_many([address, address + 20 * PAGE, address + 30 * PAGE], PAGE))
def release():
    private.release()
def alloc():
    kept.append(runtime.alloc(3 * PAGE))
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
    was_reached = interrupted(point, globals()[sys.argv[1]])
    if pool.state == "owned":
        slots, stats = pinned_slots(ring), pool.stats()
        assert (len(slots), sum(size for _, size in slots)) == (stats.regions, stats.registered_bytes), point
        for handle in [private, *kept]:
            handle.__exit__()
        runtime.trim(), pool.flush()
        # What was made just before the interrupt, and never reached the caller, is a leak and is reported as one.
        assert not pinned_slots(ring) or runtime.finalize().leaks, point
    report = runtime.finalize()
    assert not pinned_slots(ring) and not report.errors, (point, str(report))
    assert not pool._cache.context.operations.in_flight and len(pool._cache.gate.component.users) == 1, point
    if not was_reached:
        break
print(point)
"""


QUICK = [("miss", "plain"), ("release", "plain"), ("finalize", "strict")]
CASES = itertools.product(["miss", "batch", "release", "alloc", "unload", "finalize"], ["plain", "strict"])


@pytest.mark.parametrize(
    ("work", "device"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in CASES],
)
def test_an_interrupt_at_every_point(child, uring, monitor, work, device):
    assert int(child(SWEEP, work, device).stdout) > 10
