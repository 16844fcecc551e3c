"""Holds ever longer prefixes of one mapping, after a discard somewhere else."""

import mmap

import mpool
from memory import counting, libc, map_pages, touch
from support import PAGE

with mpool.Runtime([counting()], report=None) as runtime:
    pool, address, elsewhere = runtime.pool(), map_pages(2000), map_pages(1)
    touch(pool, elsewhere, 1)
    libc.madvise(elsewhere, PAGE, mmap.MADV_DONTNEED)
    held = [pool.register_range(address, count * PAGE) for count in range(1, 2001)]
    assert pool.stats().total_registered_bytes <= 8 * held[-1].nbytes
