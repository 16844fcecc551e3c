"""A C thread misses and evicts while the main thread holds the GIL.

Usage: miss_without_the_gil.py TRANSPORT|uring THREADS MONITOR CACHE
"""

import ctypes
import os
import sys

import mpool
from books import Books
from memory import map_pages, touch
from support import PAGE

library, threads_library, monitor, cache = sys.argv[1:]
transport = "uring" if library == "uring" else Books(library, "serialized").transport
miss_on_another_thread = ctypes.PyDLL(threads_library).miss_on_another_thread  # PyDLL keeps the GIL.
miss_on_another_thread.argtypes = [ctypes.c_void_p] * 2
with mpool.Runtime([transport], monitor=monitor, cache=cache, max_regions=4, max_idle_bytes=None) as runtime:
    pool, pages = runtime.pool(), map_pages(64)
    if monitor == "userfaultfd":
        touch(pool, pages + 63 * PAGE, 1)  # The first miss in a mapping needs Python, to watch it.
    before = pool.stats()
    if (done := miss_on_another_thread(pool.c_api, pages)) < 0:
        os._exit(3)
    after = pool.stats()
    print(done, after.misses - before.misses, after.regions)
