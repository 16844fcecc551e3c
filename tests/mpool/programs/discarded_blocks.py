"""Discards the pages of a pool's arrays and blocks, and prints whether libc was patched, and the errors.

Usage: discarded_blocks.py [SETTING=VALUE]. With a setting, nothing sees the discards, so it invalidates them.
The device reads through io_uring where that is allowed. Elsewhere, a register must follow each discard.
"""

import mmap
import sys

import btl
import mpool
from memory import bytes_seen_by, counting, libc
from mpool._native.loader import native
from support import PAGE

settings = dict(argument.split("=") for argument in sys.argv[1:])
try:
    runtime = mpool.Runtime("uring", report=None, **settings)
except btl.UnavailableError:
    runtime = mpool.Runtime([counting()], report=None, **settings)
pool, stale_keys = runtime.pool(), []


def discard(holder):
    stale_keys.append(holder.key if pool.name != "uring:0" else None)
    assert libc.madvise(holder.address, holder.nbytes, mmap.MADV_DONTNEED) == 0
    if settings:
        pool.invalidate(holder.address, holder.nbytes)


def check(holder, array):
    array[:] = len(stale_keys) + 1
    assert holder.key not in stale_keys
    assert pool.name != "uring:0" or bytes_seen_by(pool, holder) == bytes(array[:64])


with pool.alloc(8 * PAGE) as block:
    for _ in range(100):
        check(block, block.array())
        discard(block)
with pool.alloc(8 * PAGE) as later:
    check(later, later.array())
    discard(later)
array = pool.empty(8 * PAGE, "uint8")
with pool.register(array) as registration:
    check(registration, array)
assert (pool.stats().misses, pool.stats().regions) == (0, 1)
print(bool(native.check_hooks()), *sorted({error.kind for error in runtime.finalize().errors}))
