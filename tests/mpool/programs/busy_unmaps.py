"""Registers a range while native threads keep unmap events in flight, and then exits. Prints the misses.

Usage: busy_unmaps.py LIBRARY
"""

import ctypes
import sys

import mpool
from memory import counting, map_pages
from support import PAGE

pool, address = mpool.Runtime([counting()], monitor="userfaultfd").pool(), map_pages(64)
held = pool.register_range(address + 50 * PAGE, PAGE, permanent=True)  # So that the watch lasts.
pool.register_range(address + 60 * PAGE, PAGE).release()
ctypes.CDLL(sys.argv[1]).start_discarding(ctypes.c_size_t(address), ctypes.c_long(PAGE), 16)
while pool.stats().misses < 12:
    pool.register_range(address + 60 * PAGE, PAGE).release()
print(pool.stats().misses)
