"""`busy_program.py THREADING` does most of what a recording can hold, and prints its figures and leaks as JSON."""

import json
import mmap
import random
import sys

import numpy

import btl
import mpool

rng = random.Random(0)
pinning = btl.Simulated("pinning", {"0": 1}, backend="uring", threading=sys.argv[1])
runtime = mpool.Runtime([btl.Simulated("openib"), pinning], report=None, max_regions=12, max_idle_bytes=None)
pools = list(runtime.pools.values())


def mapping():
    return mmap.mmap(-1, 1 << 16, flags=mmap.MAP_PRIVATE)


buffers = [mapping() for _ in range(20)]
shared = mmap.mmap(-1, 1 << 16)
for _ in range(600):
    pool, index = rng.choice(pools), rng.randrange(len(buffers))
    start = rng.randrange(3) * 9000
    pool.register(memoryview(buffers[index])[start : start + rng.choice([100, 20_000])]).release()
    if rng.random() < 0.1:
        buffers[index].close()
        buffers[index] = mapping()
    if rng.random() < 0.1:
        pool.register(shared, access=btl.Access.REMOTE_READ).release()
        with pool.alloc(rng.randrange(1, 50_000), alignment=256) as block:
            pool.register(block.view()[:1]).release()

first = numpy.frombuffer(buffers[0], "uint8").ctypes.data
pools[0].register_many([first, first + 8192], 4096).release()
pools[0].invalidate(first, 4096)
pools[1].flush()
runtime.trim()
runtime.close_module("openib:hca0:1")

pools[0].register(runtime.alloc(3000))  # Definitely lost, and its block indirectly.
given_to_c = runtime.alloc(500).address
kept = pools[0].register(buffers[1])
runtime.alloc(64, permanent=True)

stats = dict(runtime.stats())
print(json.dumps([stats, {leak.kind: leak.nbytes for leak in runtime.finalize().leaks}]))
