"""An ordinary user's RLIMIT_MEMLOCK of 8 MiB, on io_uring. The argument names the case."""

import mmap
import os
import sys

import numpy  # noqa: F401  # A batch needs it, and another user may not be able to read its files.
import pytest

import mpool
from memory import become_unprivileged, libc, map_pages, touch
from support import PAGE, KiB, MiB, status_bytes


def rank():
    with mpool.Runtime("uring") as runtime:
        try:
            for _ in range(4):
                touch(runtime.pool(), map_pages(MiB // PAGE), MiB)
                runtime.alloc(MiB).free()
                runtime.pool().alloc(MiB).free()
            print("ok", status_bytes("VmPin"), flush=True)
        except mpool.LimitError as error:
            print(error, flush=True)
        yield


def idle_ranks():
    """Six take turns, and each stays alive with whatever it keeps idle."""
    end_reader, end_writer = os.pipe()
    for _ in range(6):
        reader, writer = os.pipe()
        if not os.fork():
            os.close(end_writer)
            for _ in rank():
                os.close(writer)
                os.read(end_reader, 1)
            os._exit(0)
        os.close(writer)
        os.read(reader, 1)
    os.close(end_writer)
    assert [os.wait()[1] for _ in range(6)] == [0] * 6


def one_budget():
    with mpool.Runtime("uring") as runtime:
        pool, buffers = runtime.pool(), [map_pages(256 * KiB // PAGE) for _ in range(12)]
        runtime.alloc(2 * MiB).free()
        assert status_bytes("VmPin") == 2 * MiB  # With nothing idle, a heap may have it all.
        for _ in range(3):
            for buffer in buffers:
                touch(pool, buffer, 256 * KiB)
                assert status_bytes("VmPin") <= 2 * MiB
            assert runtime.stats().idle_bytes >= MiB
            for heap in (runtime, pool):
                heap.alloc(768 * KiB).free()
                assert status_bytes("VmPin") <= 2 * MiB, runtime.inventory()
                assert runtime.stats().reserved_bytes == 768 * KiB, runtime.inventory()
        mapped = runtime.stats().total_reserved_bytes
        for buffer in buffers:
            runtime.alloc(768 * KiB).free()
            touch(pool, buffer, 256 * KiB)
        assert runtime.stats().total_reserved_bytes == mapped  # A full cache leaves a heap its half.


def huge_pages():
    first = (map_pages(16 * MiB // PAGE) + 2 * MiB - 1) & -(2 * MiB)
    libc.madvise(first, 12 * MiB, mmap.MADV_HUGEPAGE)
    places = range(first + PAGE, first + 12 * MiB, 2 * MiB)
    with mpool.Runtime("uring") as runtime:
        pool = runtime.pool()
        with pool.register_range(places[0], PAGE):
            if status_bytes("VmPin") < 2 * MiB:
                return print("no huge page")
        for place in places:
            touch(pool, place, PAGE)
            assert status_bytes("VmPin") <= 2 * MiB
        assert touch(pool, places[-1], PAGE)
        pool.flush()
        assert pool._cache.budget.table.idle_bytes == 0
        with pool.register_many(places[:3], PAGE), pytest.raises(mpool.LimitError) as refused:
            pool.register_many(places[3:], PAGE)
        print(refused.value)


mpool.Runtime("uring").finalize()

become_unprivileged(8 * MiB)
globals()[sys.argv[1]]()
