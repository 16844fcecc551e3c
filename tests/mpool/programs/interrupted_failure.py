"""Raises KeyboardInterrupt at each point of mpool's handling of a failed call, and prints how many there were.

Usage: interrupted_failure.py release|finalize|miss ERRNO
"""

import contextlib
import itertools
import sys

from interrupting import interrupted

import btl
import mpool
from memory import map_pages
from support import PAGE

sys.unraisablehook = lambda unraisable: None  # An interrupt inside a finalizer is dropped by the interpreter.
operation, error = sys.argv[1:]
address = map_pages(8)


def failing_miss():
    """The first of its two regions is made, and has to be undone."""
    with contextlib.suppress(mpool.RegistrationError):
        pool.register_range(address + 4 * PAGE, 2 * PAGE, permanent=True)


for point in itertools.count():
    sim = btl.Simulated("sim", {"0": 1}, threading="caller", max_region_bytes=PAGE)
    runtime = mpool.Runtime([sim], report=None)
    pool = runtime.pool()
    registration = pool.register_range(address, 1, cache="off", permanent=True)
    if operation == "miss":
        sim.fail("0", "register", error, nth=2)
    else:
        sim.fail("0", "deregister", error)
    work = {"release": registration.release, "finalize": runtime.finalize, "miss": failing_miss}[operation]
    was_reached = interrupted(point, work, ["/mpool/_"])
    report = runtime.finalize()
    is_stuck = operation != "miss" and error == "EIO"
    outcome = sim.registers - sim.deregisters, sim.loaded, bool(report.errors), sim.violations
    assert outcome == (is_stuck, is_stuck, is_stuck, []), (point, outcome, str(report))
    if not was_reached:
        break
print(point)
