"""Raises KeyboardInterrupt at each point of mpool's handling of a failed call, and prints how many there were.

Usage: interrupted_failure.py release|finalize|miss ERRNO LIBRARY python|compiled
"""

import contextlib
import errno
import itertools
import sys

import mpool
from books import Books
from interrupting import interrupted
from memory import map_pages
from support import PAGE

sys.unraisablehook = lambda unraisable: None  # An interrupt inside a finalizer is dropped by the interpreter.
operation, error, library, caller = sys.argv[1:]
address = map_pages(8)
mpool.Runtime([], monitor="hooks").finalize()  # Installing them has a test of its own.
# Not the adapter's own `deregister`: an interrupt there hides the device's answer, and is reported as a failure.
OURS = ["/mpool/_"]


def failing_miss():
    with contextlib.suppress(mpool.RegistrationError):
        pool.register_range(address + 4 * PAGE, PAGE, permanent=True)


for point in itertools.count():
    books = Books(library)
    runtime = mpool.Runtime([books.transport], report=None)
    pool = runtime.pool()
    if caller == "python":
        pool.on_deregister(id)  # Kernels leave the calls to Python once it has a callback to make.
    registration = pool.register_range(address, 1, cache="off", permanent=True)
    setattr(books, "register_errno" if operation == "miss" else "deregister_errno", getattr(errno, error))
    work = {"release": registration.release, "finalize": runtime.finalize, "miss": failing_miss}[operation]
    was_reached = interrupted(point, work, OURS)
    if operation == "miss":
        pool.flush()
        assert pool.stats().regions == 1, point
    report = runtime.finalize()
    is_stuck = operation != "miss" and error == "EIO"
    outcome = books.faults, books.is_open, bool(report.errors)
    assert outcome == ({"still_registered": 1} if is_stuck else {}, is_stuck, is_stuck), (
        point,
        outcome,
        str(report),
    )
    if not was_reached:
        break
print(point)
