"""Breaks one rule of the kernels' tables on purpose, and then goes on using the cache.

Usage: corrupt_the_cache.py WHAT
"""

import resource
import sys
import threading

import mpool
from memory import FAKE, counting
from mpool._native import layout
from support import PAGE

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
runtime = mpool.Runtime([counting()], cache="manual", max_idle_bytes=None)
pool = runtime.pool()
tables = pool._cache.tables


def register(number):
    return pool.register_range(FAKE + number * 64 * PAGE, PAGE)


def index_of(number):
    start = FAKE + number * 64 * PAGE
    return next(
        index for index in range(1, tables.header.regions_used) if tables.region(index).start == start
    )


held = register(0)
for number in (1, 2):
    register(number).release()

match sys.argv[1]:
    case "count":
        tables.region(index_of(0)).state &= ~layout.HOLDERS
    case "state":
        tables.region(index_of(0)).state |= layout.DEREGISTERING
    case "list":
        tables.region(index_of(2)).previous = 0
    case "tree":
        tables.region(index_of(1)).start = FAKE - PAGE
    case "lock":
        tables.header.lock_holder = threading.get_ident()

held.release()
register(3).release()
assert runtime.finalize().ok
