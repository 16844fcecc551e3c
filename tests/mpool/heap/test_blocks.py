"""Allocating and freeing, and how long a block's memory lasts."""

import ctypes
import gc
import itertools
import threading
import tracemalloc

import numpy
import pytest

import mpool
from memory import bytes_seen_by, counting, is_mapped, pinned_slots, simulated
from support import PAGE, GiB, KiB, MiB


@pytest.mark.parametrize("checking", [False, True])
def test_every_size_and_alignment(start, checking):
    runtime = start(counting(), checking=checking)
    sizes = [1, 63, 64, 65, 512, 513, 700, 4095, 4096, 4097, 16 * KiB - 128, 16 * KiB, 16 * KiB + 1, MiB + 1]
    blocks = [
        runtime.alloc(size, alignment=1 << power) for size in sizes for power in (0, 6, 7, 9, 12, 13, 21)
    ]
    for block, power in zip(blocks, itertools.cycle((6, 6, 7, 9, 12, 13, 21))):
        assert block.address % (1 << power) == 0
        block.array()[:] = 1
    spans = sorted((block.address, block.address + block.nbytes) for block in blocks)
    assert all(low[1] <= high[0] for low, high in itertools.pairwise(spans))
    for block in blocks:
        block.free()
    runtime.trim()
    assert runtime.stats().reserved_bytes == runtime.stats().spans == 0 and runtime.finalize().ok


@pytest.mark.parametrize(
    ("nbytes", "options", "error"),
    [
        (0, {}, ValueError),
        (-1, {}, ValueError),
        (2**70, {}, ValueError),
        ("1", {}, TypeError),
        (1, {"alignment": 3}, ValueError),
        (1, {"timeout": -1}, ValueError),
        (2**47, {}, mpool.LimitError),
    ],
)
def test_bad_requests(start, sim, nbytes, options, error):
    runtime = start(sim)
    runtime.alloc(1).free()
    with pytest.raises(error):
        runtime.alloc(nbytes, **options)


def test_arrays_and_views_share_the_blocks_bytes_with_the_device(start, uring):
    pool = start(uring).pool()
    with pool.alloc(100) as block, pool.register(block) as registration:
        block.array("<u4", (2, 3))[1, 2] = 0x64636261
        assert block.view()[20:24] == b"abcd" == bytes_seen_by(pool, registration)[20:24]
        assert (block.array("float32").shape, registration.key) == ((25,), block.keys["uring:0"])
        for dtype, shape, words in [
            ("float64", None, "whole number"),
            ("uint8", 101, "needs 101"),
            (object, 1, "plain"),
        ]:
            with pytest.raises((ValueError, TypeError), match=words):
                block.array(dtype, shape)
    with pytest.raises(mpool.InvalidFreeError, match=r"was freed at test_blocks.py:\d+"):
        block.view()


def test_large_blocks_are_page_exact_and_coalesce(start, sim):
    pool = start(sim, pool_chunk_bytes=30 * PAGE).pool()
    blocks = [pool.alloc(9 * PAGE + 1) for _ in range(3)]
    assert [block.address - blocks[0].address for block in blocks] == [0, 10 * PAGE, 20 * PAGE]
    for index in (0, 2, 1):
        blocks[index].free()
    with pool.alloc(30 * PAGE):
        assert sim.registers == 1


def test_two_gibibytes_and_a_bit_are_rounded_to_a_page(start):
    sim, nbytes = simulated(max_region_bytes=GiB), int(2.08 * GiB)
    runtime = start(sim)
    with runtime.alloc(nbytes) as block:
        assert nbytes <= sum(region.nbytes for region in sim.live) < nbytes + PAGE
        assert len(block.segments["sim:0"]) == 3
        with pytest.raises(mpool.RegistrationError, match="3 segments"):
            block.keys["sim:0"]
    assert sim.live == []


@pytest.mark.slow
def test_two_gibibytes_and_a_bit_really_pinned(start, uring):
    pool, nbytes = start(uring).pool(), int(2.08 * GiB)
    with pool.alloc(nbytes):
        assert nbytes <= sum(size for _, size in pinned_slots(pool.device)) < nbytes + PAGE


@pytest.mark.parametrize("checking", [False, True])
def test_a_block_within_the_cap_never_straddles_regions(start, checking):
    runtime = start(
        simulated("a", max_region_bytes=4 * PAGE), simulated("b", alignment=2 * PAGE), checking=checking
    )
    oversize = runtime.alloc(9 * PAGE)
    blocks = [runtime.alloc(size) for size in (1, 3 * PAGE, 4 * PAGE - 1, 4 * PAGE, PAGE, 100) * 3]
    oversize.free()
    for block in blocks:
        for [segment] in block.segments.values():
            assert segment.address <= block.address <= segment.address + segment.nbytes - block.nbytes


def test_a_million_balanced_calls_change_nothing_once_warm(start, sim):
    pool = start(sim).pool()
    sizes = [64, 100, 4096, 10_000, 70_000] * 20

    def cycle():
        for block in list(map(pool.alloc, sizes)):
            block.free()

    for _ in range(20):
        cycle()
    tables = pool._cache.tables

    def bookkeeping():
        return len(sim.calls), pool.stats().spans, tables.header.spans_used, tables.records.header.used

    before = bookkeeping()
    for _ in range(10_000):
        cycle()
    assert bookkeeping() == before and pool.stats().total_requested_bytes == 10_020 * sum(sizes)


def test_figures_and_spare_chunks(start, sim):
    pool = start(sim, pool_spare_bytes=MiB).pool()
    blocks = [pool.alloc(MiB) for _ in range(3)]
    for block in blocks:
        block.free()
    stats = pool.stats()
    for figure, now in [("requested_bytes", 0), ("reserved_bytes", MiB), ("registered_bytes", MiB)]:
        assert (stats[figure], stats[f"peak_{figure}"], stats[f"total_{figure}"]) == (now, 3 * MiB, 3 * MiB)
    pool.flush()
    assert sim.live == [] and not is_mapped(blocks[0]._address)


def test_a_reservation_is_made_up_front_and_kept(start, sim):
    runtime = start(sim, pool_reserve_bytes="4 MiB", pool_spare_bytes=0)
    assert [region.nbytes for region in sim.live] == [4 * MiB]
    for block in [runtime.alloc(MiB) for _ in range(4)]:
        block.free()
    runtime.trim()
    assert (sim.registers, sim.deregisters) == (1, 0)


def test_a_reservation_is_all_or_nothing(start):
    sim = simulated(max_region_bytes=MiB, capacity_bytes=2 * MiB)
    with pytest.raises(mpool.LimitError):
        start(sim).pool().reserve(3 * MiB)
    assert sim.live == []


@pytest.mark.parametrize("checking", [False, True])
def test_the_budget_can_be_used_whole_and_waited_for(start, sim, checking):
    pool = start(sim, pool_max_bytes=MiB, checking=checking, red_zone_bytes=0).pool()
    blocks = [pool.alloc(64 * KiB) for _ in range(16)]
    for timeout in (None, 0.01):
        with pytest.raises(mpool.LimitError, match=r"pool_max_bytes is 1 MiB.*16 blocks .*test_blocks.py"):
            pool.alloc(1, timeout=timeout)
    timer = threading.Timer(0.05, lambda: [block.free() for block in blocks])
    timer.start()
    with pool.alloc(MiB, timeout=20):
        assert pool.stats().peak_reserved_bytes == MiB
    timer.join()


def test_a_tiny_budget_still_serves_small_blocks(start, sim):
    pool = start(sim, pool_max_bytes=PAGE).pool()
    for _ in range(2):
        pool.alloc(1000).free()


HOLDERS = {
    "view": lambda pool, block: block.view()[1:],
    "array": lambda pool, block: block.array("float32")[::2],
    "registration": lambda pool, block: pool.register(block),
    "registered view": lambda pool, block: pool.register(block.view()),
    "raw range": lambda pool, block: pool.register_range(block.address + 8, 8),
    "raw range of its own": lambda pool, block: pool.register_range(block.address, 8, cache="off"),
    "batch": lambda pool, block: pool.register_many([block.address], 8),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_freed_block_is_not_reused_or_unmapped_under_a_holder(start, sim, holder):
    runtime = start(sim)
    pool, block = runtime.pool(), runtime.alloc(256 * KiB)
    address, held = block.address, HOLDERS[holder](pool, block)
    block.free()
    runtime.trim()
    with runtime.alloc(256 * KiB) as other:
        assert other.address != address and address in [region.address for region in sim.live]
    held.release() if hasattr(held, "release") else None
    del held
    runtime.trim()
    assert sim.live == [] and runtime.finalize().ok


@pytest.mark.parametrize("checking", [False, True])
def test_a_block_set_aside_takes_a_late_write(start, sim, checking):
    runtime = start(sim, checking=checking, quarantine_bytes=0)
    with runtime.alloc(64) as block:
        address = block.address
        block.set_aside()
    with runtime.alloc(64) as other:
        ctypes.memset(address, 1, 64)
        assert other.address != address and runtime.stats().set_aside_bytes == 64
    block.return_to_pool()
    with pytest.raises(mpool.InvalidFreeError, match="not set aside"):
        block.return_to_pool()
    with runtime.alloc(64) as other:
        assert other.address == address
    assert runtime.finalize().ok


@pytest.mark.untraced
def test_what_stays_mapped_after_finalize():
    with mpool.Runtime([counting()], report=None) as runtime:
        viewed, in_c, lost = (runtime.alloc(MiB) for _ in range(3))
        view, addresses = viewed.view(), [viewed._address, in_c.address, lost._address]
        view[0] = 9
        viewed.free()
    del runtime, viewed, in_c, lost
    gc.collect()
    assert view[0] == 9
    del view
    gc.collect()
    assert [is_mapped(address) for address in addresses] == [False, True, False]


def test_the_four_kinds_of_leak(start, sim):
    runtime = start(sim)
    runtime.alloc(1)
    runtime.pool().register(runtime.alloc(2).array()[:1].view("uint8"))
    _ = runtime.alloc(3).address
    view = runtime.alloc(4).view()
    runtime.alloc(5, permanent=True)
    kinds = sorted((leak.kind, leak.nbytes) for leak in runtime.finalize().leaks)
    assert kinds == [
        ("definite", 1),
        ("definite", 1),
        ("indirect", 2),
        ("possible", 3),
        ("reachable", len(view)),
    ]


def test_tracemalloc_sees_blocks_and_regions(start, sim):
    def traced():
        traces = tracemalloc.take_snapshot().traces
        return [
            [trace.size for trace in traces if trace.domain == domain]
            for domain in (mpool.BLOCK_DOMAIN, mpool.REGION_DOMAIN)
        ]

    runtime = start(sim)
    untraced = runtime.pool().alloc(1)
    tracemalloc.start()
    try:
        untraced.free()
        block = runtime.alloc(MiB - 1)
        assert traced() == [[MiB - 1], [MiB]]
        block.free()
        runtime.alloc(7)
        assert traced() == [[7], [MiB]]
        runtime.finalize()
        assert traced() == [[], []]
    finally:
        tracemalloc.stop()


def test_a_stray_write_over_a_whole_chunk_cannot_reach_the_bookkeeping(start, sim):
    pool = start(sim).pool()
    blocks = [pool.alloc(100) for _ in range(100)]
    for block in blocks[::2]:
        block.free()
    ctypes.memset(sim.live[0].address, 0xFF, sim.live[0].nbytes)
    blocks[::2] = [pool.alloc(100) for _ in range(50)]
    assert len({block.address for block in blocks}) == 100
    assert numpy.ptp([block.address for block in blocks]) < sim.live[0].nbytes
