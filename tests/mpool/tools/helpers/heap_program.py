"""Uses each kind of allocation, and leaks a heap and a block of another."""

import mmap

import numpy

import btl
import mpool

with mpool.Runtime([btl.from_functions("nic", id, id)], report=None) as runtime:
    pool = runtime.pool()
    with pool.heap(mmap.mmap(-1, 1 << 20), label='it\'s a "store" # 1') as store:
        pages = store.alloc_many([1 << 18] * 4, label="page")
        assert store.try_alloc(1 << 18) is None
        store.free_many(pages[1:])
        pool.register(store.empty(1000, "u1")).release()
    with pool.register(mmap.mmap(-1, 1 << 16), label="weights") as registration:
        pool.heap(registration)
    for _ in range(3):
        pool.register(pool.empty(1 << 16, "f4")[100:]).release()
        with runtime.numpy_allocator(label="numpy"):
            kept = numpy.ones(1 << 16)
        pool.register(kept).release()
    with pool.alloc(1 << 16) as block, pool.heap(block) as inner:
        inner.alloc(100).free()
    with runtime.heap(numpy.empty(1000, "u1"), align_offsets=True) as growing:
        growing.extend(mmap.mmap(-1, 1 << 16))
        growing.free_many(growing.alloc_many([1000, 60_000]))
