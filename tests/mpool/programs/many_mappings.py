"""Prints how many mappings the process gains.

Usage: many_mappings.py HOW LIMIT, where HOW is "new" (each new buffer is registered) or "holes" (buffers take the
places of parts of one watched mapping).
"""

import contextlib
import ctypes
import sys
from pathlib import Path

import mpool
from memory import counting, libc, map_pages, touch, wait_until
from mpool._freshness.userfaultfd import userfaultfd_monitor
from support import PAGE


def mappings():
    return Path("/proc/self/maps").read_text().count("\n")


def used(address):
    ctypes.memset(address, 1, 1)
    return address


with mpool.Runtime([counting()], max_watched_mappings=int(sys.argv[2]), max_idle_bytes=None) as runtime:
    pool, large = runtime.pool(), used(map_pages(4000))
    touch(pool, large, PAGE)
    before = mappings()
    if sys.argv[1] == "new":
        for _ in range(2000):
            touch(pool, used(map_pages(4)), PAGE)
    else:
        holes = range(large + PAGE, large + 4000 * PAGE, 2 * PAGE)
        header, lock = pool._cache.tables.header, userfaultfd_monitor()._lock
        # With room for every piece, the reaper would still end their watches, if this took a quarter of a second.
        with lock if int(sys.argv[2]) > 2 * len(holes) else contextlib.nullcontext():
            for hole in holes:
                libc.munmap(hole, PAGE)
            wait_until(lambda: header.new_watch_edges <= max(header.spare_watch_edges, 0))
            with lock:  # The reaper has finished.
                for hole in holes:
                    used(map_pages(1, at=hole))
    print(mappings() - before)
