"""Grows a held range by a page, after a discard if the argument is True. Prints the new region's pages."""

import mmap
import sys
import time

import mpool
from memory import counting, libc, map_pages
from support import PAGE

for address in [map_pages(64) for _ in range(20)]:
    with mpool.Runtime([counting()]) as runtime, runtime.pool().register_range(address, 7 * PAGE):
        began = time.monotonic()
        if sys.argv[1] == "True":
            libc.madvise(address + 9 * PAGE, PAGE, mmap.MADV_DONTNEED)
        with runtime.pool().register_range(address, 8 * PAGE) as grown:
            if time.monotonic() - began < 1:
                print(grown.segments[0].nbytes // PAGE)
                break
