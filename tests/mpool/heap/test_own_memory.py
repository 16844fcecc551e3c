"""`pool.heap(obj)` and `runtime.heap(obj)`: blocks in memory that the caller has."""

import ctypes
import itertools
import mmap
import random

import numpy
import pytest

import mpool
from memory import bytes_seen_by, check_inventory, simulated
from mpool._freshness.foreign import read_export
from support import PAGE, KiB, MiB

torch = pytest.importorskip("torch")

DEVICE_ADDRESS = 0x1000_0000  # Nothing is mapped there, so touching it would crash.

MEMORIES = {
    "tensor": lambda pool: torch.empty(MiB // 2, dtype=torch.bfloat16),
    "shared mapping": lambda pool: mmap.mmap(-1, MiB),
    "block": lambda pool: pool.alloc(MiB, permanent=True),
    "array from empty": lambda pool: pool.empty(MiB, "uint8"),
}


def fill(heap, nbytes, **options):
    return list(iter(lambda: heap.try_alloc(nbytes, **options), None))


def bytes_of(memory):
    return (
        memory.view(torch.uint8).numpy()
        if isinstance(memory, torch.Tensor)
        else numpy.frombuffer(memory, "uint8")
    )


@pytest.mark.parametrize("checking", [False, True])
@pytest.mark.parametrize("kind", MEMORIES)
def test_all_of_the_memory_is_handed_out_under_one_registration(start, uring, kind, checking):
    runtime = start(uring, checking=checking)
    pool = runtime.pool()
    memory = MEMORIES[kind](pool)
    with pool.heap(memory) as heap:
        misses, blocks = pool.stats().misses, fill(heap, 128 * KiB)
        assert sorted(block.offset for block in blocks) == list(range(0, MiB, 128 * KiB))
        for number, block in enumerate(blocks):
            block.tensor(torch.uint8)[:] = number
            with pool.register(block) as registration:
                assert bytes_seen_by(pool, registration) == bytes([number]) * 64
                assert registration.key == block.key
        assert [bytes_of(memory)[block.offset] for block in blocks] == list(range(8))
        assert (pool.stats().misses, heap.stats().requested_bytes) == (misses, MiB)
        with pytest.raises(mpool.LimitError, match=r"no room for 1 B.*over 1 MiB with 8 blocks"):
            heap.alloc(1)
        runtime.free(blocks.pop().address)
        pool.free(blocks.pop())
        heap.free_many(blocks)
        assert heap.empty(MiB, torch.uint8).data_ptr() == bytes_of(memory).ctypes.data
    report = runtime.finalize()
    assert not report.errors and not report.leaks


@pytest.mark.parametrize("traits", [{}, {"overlap": False}, {"by_address": True}])
@pytest.mark.parametrize("mode", ["auto", "owner", "held"])
def test_its_blocks_and_arrays_hit(start, mode, traits):
    sim = simulated(**traits)
    pool = start(sim, cache=mode).pool()
    with pool.heap(torch.empty(MiB)) as heap, heap.alloc(100) as block:
        for value in (
            block,
            block.tensor(torch.uint8),
            heap.empty(9, "uint8"),
            heap.empty(9, torch.bfloat16),
        ):
            with pool.register(value) as registration:
                assert (registration.key, sim.registers) == (block.key, 1)
        del value


@pytest.mark.parametrize("skew", [0, 1, 64, 192, 2048])
def test_alignment_in_memory_that_starts_anywhere(start, sim, skew):
    memory = numpy.frombuffer(mmap.mmap(-1, 4 * MiB), "uint8")[skew:-100]
    with start(sim, checking=True).pool().heap(memory) as heap:
        asked = list(itertools.product([1, 100, PAGE, 16 * KiB, 20 * KiB], [1, 128, PAGE, 8 * PAGE]))
        blocks = [heap.alloc(nbytes, alignment=alignment) for nbytes, alignment in asked]
        assert all(
            block.address % alignment == 0 for block, (_, alignment) in zip(blocks, asked, strict=True)
        )
        blocks += fill(heap, PAGE)
        spans = sorted((block.offset, block.offset + block.nbytes) for block in blocks)
        assert all(low[1] <= high[0] for low, high in itertools.pairwise([(0, 0), *spans, (len(memory), 0)]))
        heap.free_many(blocks)


def test_only_a_block_that_no_region_could_hold_lies_in_several(start):
    pool = start(simulated(max_region_bytes=256 * KiB)).pool()
    with pool.heap(mmap.mmap(-1, MiB)) as heap:
        blocks = fill(heap, 96 * KiB)
        assert len(blocks) == 8 and len({block.key for block in blocks}) == 4
        for block in blocks:
            [segment] = block.segments["sim:0"]
            assert segment.address <= block.address <= segment.address + segment.nbytes - block.nbytes
        heap.free_many(blocks)
        with heap.alloc(KiB) as small, heap.alloc(600 * KiB) as large, heap.alloc(200 * KiB) as last:
            assert [len(block.segments["sim:0"]) for block in (small, large, last)] == [1, 3, 1]
            assert (large.offset, last.offset) == (KiB, 768 * KiB)
            assert heap.stats().largest_free_bytes == 167 * KiB
            with pytest.raises(mpool.RegistrationError, match="3 segments"):
                _ = large.key
        assert heap.stats().largest_free_bytes == MiB


def test_a_block_of_device_memory_has_the_right_segments_in_each_pool(start):
    traits = {"memory": ("host", "cuda")}
    runtime = start(
        simulated("a", max_region_bytes=256 * KiB, **traits), simulated("b", **traits), simulated("c")
    )
    runtime.pool("a:0").register_range(DEVICE_ADDRESS, 8, memory="cuda:0", cache="held").release()
    other = runtime.pool("b:0")
    with other.register_range(DEVICE_ADDRESS, MiB, memory="cuda:1") as whole, runtime.heap(whole) as heap:
        with heap.alloc(300 * KiB) as block:
            assert {name: len(each) for name, each in block.segments.items()} == {"a:0": 2, "b:0": 1}
            held = runtime.pool("a:0").register_range(block.address, 8, memory="cuda:1")
        assert heap.try_alloc(MiB) is None
        held.release()
        heap.alloc(MiB).free()


@pytest.mark.parametrize("mode", ["auto", "owner", "off"])
def test_a_heap_over_a_registration_shares_its_key_and_outlasts_it(start, sim, mode):
    runtime = start(sim, cache=mode)
    registration = runtime.pool().register(mmap.mmap(-1, MiB))
    with runtime.pool().heap(registration) as heap, heap.alloc(1) as block:
        key = registration.key
        registration.release()
        runtime.pool().flush()
        assert block.key == key and sim.registers == 1 == len(sim.live)
    with pytest.raises(mpool.InvalidReleaseError):
        runtime.pool().heap(registration)
    runtime.pool().flush()
    assert sim.live == [] and runtime.finalize().ok


def test_device_memory_is_never_touched(start):
    runtime = start(simulated(memory=("host", "cuda")), checking=True)
    pool = runtime.pool()
    with pool.register_range(DEVICE_ADDRESS, MiB, memory="cuda:1") as whole, pool.heap(whole) as heap:
        first, second = heap.alloc_many([100, 64 * KiB])
        assert (second.address, second.key) == (DEVICE_ADDRESS + second.offset, whole.key)
        for view in (numpy.asarray, memoryview, mpool.Block.array, lambda _: heap.empty(1, "uint8")):
            with pytest.raises((BufferError, TypeError), match="cuda:1 memory"):
                view(first)
        export = read_export(second)
        assert (export.address, export.span.nbytes, export.memory) == (second.address, 64 * KiB, "cuda:1")
        del export
        with pool.register(second) as part:
            assert (part.key, part.address) == (whole.key, second.address)
        with pool.register_range(second.address, 8, memory="cuda:1"):
            heap.free_many([first, second])
            with heap.alloc(64 * KiB) as third:
                assert third.offset != second.offset
    assert runtime.finalize().ok


def test_misuse_is_caught(start, sim):
    runtime = start(sim, checking=True)
    pool = runtime.pool()
    with pool.heap(torch.empty(MiB)) as heap, pool.alloc(1) as foreign:
        block = heap.alloc(100)
        address = block.address
        ctypes.memset(address + 100, 0, 1)
        for target in (address + 1, foreign):
            with pytest.raises(mpool.InvalidFreeError):
                heap.free(target)
        block.free()
        with pytest.raises(mpool.InvalidFreeError):
            heap.free(block)
        ctypes.memset(address, 0, 2)
    kinds = [error.kind for error in runtime.finalize().errors for _ in range(error.count)]
    assert sorted(kinds) == ["invalid-free"] * 3 + ["invalid-write"] * 2


def test_a_raw_registration_keeps_a_block_from_reuse(start, sim):
    pool = start(sim).pool()
    with pool.heap(mmap.mmap(-1, MiB)) as heap:
        blocks = fill(heap, MiB // 2)
        with pool.register_range(blocks[0].address, 8):
            blocks[0].free()
            assert heap.try_alloc(MiB // 2) is None
        heap.free_many([heap.alloc(MiB // 2), blocks[1]])


def test_the_memory_is_kept_until_the_heap_is_closed_and_its_last_block_is_gone(start, sim):
    runtime = start(sim, cache="held")
    memory = mmap.mmap(-1, MiB)
    with runtime.pool().heap(memory) as heap:
        block, array = heap.alloc(1), heap.empty(1, "uint8")
    with pytest.raises(mpool.MpoolError, match="closed"):
        heap.alloc(1)
    del array
    with pytest.raises(BufferError):
        memory.close()
    assert block.key and len(sim.live) == 1
    block.free()
    memory.close()
    heap.close()
    assert sim.live == [] and runtime.finalize().ok


def test_leaks(start, sim):
    runtime = start(sim)
    pool = runtime.pool()
    pool.heap(mmap.mmap(-1, MiB), label="dropped")
    kept = pool.heap(mmap.mmap(-1, 2 * MiB))
    pool.heap(mmap.mmap(-1, MiB), permanent=True)
    with pool.heap(mmap.mmap(-1, MiB)) as heap:
        heap.alloc(7, label="page")
    assert [(leak.kind, leak.nbytes, *leak.origins) for leak in runtime.finalize().leaks] == [
        ("definite", 7, 'block (a heap of sim:0) labelled "page"'),
        ("definite", MiB, 'registration (sim:0) labelled "dropped"'),
        ("reachable", 2 * MiB, "registration (sim:0)"),
    ]
    kept.close()


@pytest.mark.parametrize(
    ("end", "error"), [("unload", mpool.TransportGoneError), ("finalize", mpool.FinalizedError)]
)
def test_a_heap_outlives_its_transport_safely(start, sim, end, error):
    runtime, memory = start(sim), mmap.mmap(-1, MiB)
    with runtime.pool().heap(memory) as heap, heap.alloc(1) as block:
        runtime.unload("sim") if end == "unload" else runtime.finalize()
        assert sim.live == []
        with pytest.raises(error):
            heap.try_alloc(1)
        with pytest.raises(mpool.TransportGoneError):
            _ = block.key
        block.view()[0] = 1
    memory.close()


def test_what_a_heap_cannot_lie_over(start):
    runtime = start(simulated("a"), simulated("b"))
    pool, memory = runtime.pool("a:0"), numpy.empty(MiB, "uint8")
    with pool.heap(memory), runtime.pool("b:0").register(memory) as elsewhere:
        for obj, words in [
            (bytes(MiB), "read-only"),
            (bytearray(), "empty"),
            (memoryview(mmap.mmap(-1, PAGE))[1:64], "have none"),
            (memory[MiB // 2 :], "another heap"),
            (elsewhere, "b:0"),
        ]:
            with pytest.raises(ValueError, match=words):
                pool.heap(obj)
    assert not runtime.finalize().leaks


SIZES = {
    "uniform": lambda chance: chance.randint(1, 16 * KiB),
    "log-uniform": lambda chance: int(2 ** chance.uniform(6, 14)),
    "just over a page": lambda chance: PAGE + 1,
}


@pytest.mark.parametrize("checking", [False, True])
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("sort", ["own memory", "budget"])
def test_a_small_heap_refuses_only_when_nearly_full(start, sort, sizes, checking):
    runtime = start(pool_max_bytes=MiB, checking=checking)
    heap = runtime if sort == "budget" else runtime.heap(numpy.empty(MiB, "uint8"))
    for seed in range(5):
        chance = random.Random(seed)
        blocks = list(iter(lambda chance=chance: heap.try_alloc(SIZES[sizes](chance)), None))
        assert heap.stats().requested_bytes >= 0.95 * MiB
        heap.free_many(blocks)


@pytest.mark.parametrize("nbytes", [1, 64, 100, 1000, PAGE + 1])
def test_a_heap_of_any_size_gives_out_every_byte(start, sim, nbytes):
    memory = memoryview(mmap.mmap(-1, 2 * PAGE))
    with start(sim, checking=True).pool().heap(memory[64 : 64 + nbytes]) as heap:
        assert heap.stats().largest_free_bytes == nbytes and heap.try_alloc(nbytes + 1) is None
        heap.alloc(nbytes).free()
        blocks = fill(heap, 1)
        assert len(blocks) == -(-nbytes // 64)
        heap.free_many([block.address for block in blocks])
    assert not any(memory[:64]) and not any(memory[64 + nbytes :])


@pytest.mark.parametrize("skew", [0, 16, 64, 2048])
def test_offsets_can_be_aligned_in_place_of_addresses(start, skew):
    memory = numpy.frombuffer(mmap.mmap(-1, 4 * MiB), "uint8")[skew:]
    with start().heap(memory[:MiB], align_offsets=True) as heap:
        blocks = fill(heap, 60 * KiB + 1, alignment=64 * KiB)
        assert sorted(block.offset for block in blocks) == list(range(0, MiB, 64 * KiB))
        heap.extend(memory[MiB : MiB + 100])
        heap.extend(memory[MiB + 100 :])
        blocks += fill(heap, 100, alignment=PAGE)
        assert all(block.offset % PAGE == 0 for block in blocks)
        assert {block.address - block.offset for block in blocks} == {memory.ctypes.data}
        heap.free_many(blocks)


@pytest.mark.parametrize("names", ["", "a", "ab"])
def test_the_runtimes_heap_is_registered_with_every_pool(start, names):
    sims = [simulated(name) for name in names]
    runtime, memory = start(*sims, cache="held"), mmap.mmap(-1, MiB)
    with runtime.heap(memory, label="store") as heap, heap.alloc(KiB, label="page") as block:
        block.view()[0] = 7
        assert memory[block.offset] == 7 and list(block.keys) == [f"{name}:0" for name in names]
        assert [sim.live[0].key for sim in sims] == list(block.keys.values())
        assert (runtime.stats().blocks, runtime.stats().reserved_bytes) == (1, MiB)
        assert check_inventory(runtime, sims).get(("held", "page"), (1, KiB)) == (1, KiB)
        runtime.free(heap.alloc(1).address)
    memory.close()
    assert not any(sim.live for sim in sims) and runtime.finalize().ok


def test_the_runtimes_heap_outlives_its_pools_and_ends_with_the_runtime(start):
    runtime = start(simulated("a"), simulated("b"))
    with runtime.heap(mmap.mmap(-1, PAGE)) as heap, heap.alloc(PAGE):
        runtime.unload("a")
        heap.extend(mmap.mmap(-1, PAGE))
        with heap.alloc(1) as block, pytest.raises(mpool.TransportGoneError):
            assert block.keys["b:0"] and runtime.inventory()
            block.keys["a:0"]
        runtime.unload("b")
        heap.alloc(1).free()
        runtime.finalize()
        for call in (heap.try_alloc, heap.extend, runtime.heap):
            with pytest.raises(mpool.FinalizedError):
                call(1 if call == heap.try_alloc else bytearray(PAGE))


def test_a_heap_with_no_pool_keeps_its_tensor_in_place_and_reports_its_blocks(start):
    runtime, tensor = start(), torch.empty(MiB)
    with runtime.heap(tensor) as heap, pytest.raises(BufferError):
        tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(0)
    with runtime.heap(bytearray(PAGE)) as heap:
        heap.alloc(7)
    assert [(leak.nbytes, *leak.origins) for leak in runtime.finalize().leaks] == [
        (7, "block (a heap of the runtime)")
    ]


@pytest.mark.parametrize("traits", [{}, {"overlap": False}, {"by_address": True}])
def test_a_full_heap_is_extended_by_the_next_part_of_a_tensor(start, traits):
    sim = simulated(**traits)
    runtime, tensor = start(sim, cache="held"), torch.zeros(3 * MiB, dtype=torch.uint8)
    with runtime.pool().heap(tensor[:MiB]) as heap:
        blocks = fill(heap, 100 * KiB)
        heap.extend(tensor[MiB:])
        blocks += fill(heap, 100 * KiB)
        assert len(blocks) == 10 + 20 and heap.stats().reserved_bytes == 3 * MiB
        for number, block in enumerate(blocks):
            block.array()[:] = number
            assert block.key
        assert tensor[[block.offset for block in blocks]].tolist() == list(range(30))
        check_inventory(runtime, [sim])
        heap.free_many(blocks)
    assert sim.live == [] and runtime.finalize().ok


def test_a_refused_extension_changes_nothing(start):
    sims = simulated("a", memory=("host", "cuda")), simulated("b")
    runtime, memory = start(*sims, cache="held"), numpy.frombuffer(mmap.mmap(-1, 2 * PAGE), "uint8")
    on_gpu = runtime.pool("a:0").register_range(DEVICE_ADDRESS, MiB, memory="cuda:0")
    with on_gpu, runtime.heap(memory[:PAGE]) as heap, heap.alloc(PAGE) as block:
        for obj, words in [
            (memory, "same bytes"),
            (block, "same bytes"),
            (on_gpu, "cuda:0"),
            (b"1", "read-only"),
        ]:
            with pytest.raises(ValueError, match=words):
                heap.extend(obj)
        sims[1].fail("0", "register", "EIO")
        with pytest.raises(mpool.RegistrationError):
            heap.extend(memory[PAGE:])
        assert [len(sim.live) for sim in sims] == [2, 1] and heap.try_alloc(1) is None
        heap.extend(memory[PAGE:])
        with heap.alloc(1) as second:
            assert second.offset == PAGE
    with pytest.raises(mpool.MpoolError, match="closed"):
        heap.extend(bytearray(PAGE))
    assert runtime.finalize().ok


def test_an_address_is_freed_in_the_innermost_heap(start, sim):
    runtime = start(sim)
    inner, outer = runtime.pool().heap(bytearray(100)), runtime.heap(mmap.mmap(-1, PAGE))
    with inner, outer, outer.alloc(PAGE) as lent:
        inner.extend(lent)
        runtime.free(inner.alloc(PAGE).address)
        assert (inner.stats().blocks, outer.stats().blocks) == (0, 1)


@pytest.mark.parametrize("checking", [False, True])
@pytest.mark.parametrize("sort", ["own memory", "chunks"])
def test_the_largest_free_block_is_exactly_what_fits(start, sort, checking):
    runtime, chance = start(simulated(max_region_bytes=256 * KiB), checking=checking), random.Random(1)
    heap = runtime.heap(numpy.empty(MiB, "uint8"), permanent=True) if sort == "own memory" else runtime
    blocks = []
    for _ in range(400):
        if blocks and chance.random() < 0.45:
            blocks.pop(chance.randrange(len(blocks))).free()
        else:
            blocks += filter(None, [heap.try_alloc(int(2 ** chance.uniform(0, 17)))])
        before = heap.stats()
        assert heap.stats() == before
        if largest := before.largest_free_bytes:
            with heap.alloc(largest):
                assert heap.stats().total_reserved_bytes == before.total_reserved_bytes
        if heap is not runtime:
            assert heap.try_alloc(largest + 1) is None
