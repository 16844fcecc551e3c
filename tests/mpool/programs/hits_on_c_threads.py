"""C threads hit one region while this thread keeps the GIL. The argument is their library."""

import ctypes
import sys

import mpool
from memory import counting, map_pages, touch
from support import PAGE

with mpool.Runtime([counting()], max_idle_bytes=PAGE) as runtime:
    pool, address = runtime.pool(), map_pages(1)
    touch(pool, address, 1)
    hammer = ctypes.PyDLL(sys.argv[1]).hammer_on_threads  # PyDLL keeps the GIL throughout.
    assert hammer(ctypes.c_size_t(pool.c_api), ctypes.c_size_t(address), 50_000) == 0
    assert (pool.stats().hits, runtime._state.idle_budget.table.idle_bytes) == (150_000, PAGE)
assert runtime.finalize().ok
