"""What a block, a refusal, `empty`, a tensor view and an option cost."""

import timeit

import numpy
import torch
from measuring import best_of, do_nothing, row

import btl
import mpool

BLOCKS, BLOCK_BYTES = 20_000, 1 << 16
SHAPE = (128, 256)


def compare(measure, ours, theirs, *, number=5000, at_most=None, **names):
    timers = [timeit.Timer(each, globals={**globals(), **names}) for each in (ours, theirs)]
    sides = [lambda timer=timer: timer.timeit(number) / number * 1e9 for timer in timers]
    row(measure, *best_of(*sides, repeats=25), "ns", at_most=at_most)


def refuse(pool):
    try:
        pool.alloc(BLOCK_BYTES)
    except mpool.LimitError:
        return
    raise AssertionError("the heap is not full")


def fill(runtime, count):
    runtime.pool().reserve(count * BLOCK_BYTES)
    runtime.pool().alloc_many([BLOCK_BYTES] * count, permanent=True)
    return runtime.pool()


def running_full(pool):
    with (
        mpool.Runtime([do_nothing()], pool_max_bytes=BLOCKS * BLOCK_BYTES) as many,
        mpool.Runtime([do_nothing()], pool_max_bytes=200 * BLOCK_BYTES) as few,
    ):
        names = {"pool": pool, "full": fill(many, BLOCKS), "small": fill(few, 200)}
        assert names["full"].try_alloc(BLOCK_BYTES) is None
        refused, served = "full.try_alloc(BLOCK_BYTES)", "pool.alloc(BLOCK_BYTES).free()"
        compare("Refused try_alloc at 20,000 blocks: alloc and free", refused, served, at_most=2, **names)
        compare(
            "LimitError at 20,000 blocks: at 200",
            "refuse(full)",
            "refuse(small)",
            number=200,
            at_most=1.5,
            **names,
        )


def turnover(pool):
    """A cache that is full evicts one block for each that it takes in."""
    with pool.heap(numpy.empty(BLOCKS * BLOCK_BYTES + 64, numpy.uint8)) as heap:
        blocks = heap.alloc_many([BLOCK_BYTES] * BLOCKS)
        assert heap.try_alloc(BLOCK_BYTES) is None
        blocks.pop(BLOCKS // 2).free()
        ours, theirs = "heap.alloc(BLOCK_BYTES).free()", "empty(BLOCK_BYTES, uint8)"
        names = {"heap": heap, "empty": numpy.empty, "uint8": numpy.uint8}
        compare("alloc and free of 64 KiB in a full heap: numpy.empty", ours, theirs, at_most=1, **names)
        heap.free_many(blocks)


def arrays(pool):
    for shape in ((16,), SHAPE):
        ours, theirs = (f"{maker}.empty({shape}, numpy.float32)" for maker in ("pool", "numpy"))
        compare(
            f"empty and release, {shape} float32: numpy.empty",
            ours,
            theirs,
            at_most=3,
            pool=pool,
            numpy=numpy,
        )
    sliced = "big[4096 : 4096 + BLOCK_BYTES].view(torch.bfloat16).view(SHAPE)"
    with pool.alloc(BLOCK_BYTES) as block:
        names = {"pool": pool, "block": block, "big": torch.empty(1 << 24, dtype=torch.uint8), "number": 1000}
        made = "pool.empty(SHAPE, torch.bfloat16)"
        compare("empty and release, bf16 tensor: slice and view", made, sliced, at_most=1, **names)
        compare("block.tensor, bf16: slice and view", "block.tensor(torch.bfloat16, SHAPE)", sliced, **names)


def options(pool):
    for option in ("alignment=4096", "permanent=True", "timeout=1.0", "label='kv'"):
        ours, theirs = f"pool.alloc(4096, {option}).free()", "pool.alloc(4096).free()"
        compare(f"alloc and free with {option}: without", ours, theirs, at_most=1.5, pool=pool)
    names = {"pool": pool, "array": numpy.ones(1000), "READ": btl.Access.REMOTE_READ}
    for option in ("access=READ", "cache='auto'", "permanent=True"):
        ours, theirs = f"pool.register(array, {option}).release()", "pool.register(array).release()"
        compare(f"A hit with {option}: without", ours, theirs, at_most=1.5, **names)
    names = {"pool": pool, "sizes": [BLOCK_BYTES] * 64, "number": 200}
    looped = "for block in [pool.alloc(size) for size in sizes]: block.free()"
    compare(
        "alloc_many and free_many of 64: two loops", "pool.free_many(pool.alloc_many(sizes))", looped, **names
    )


if __name__ == "__main__":
    with mpool.Runtime([do_nothing()]) as runtime:
        runtime.pool().reserve(16 << 20)
        for part in (running_full, turnover, arrays, options):
            part(runtime.pool())
