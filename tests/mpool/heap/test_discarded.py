"""Chunks that lose pages: what is registered again, who keeps which key, and what is reported."""

import ctypes
import mmap
import sys
import threading

import pytest

import leakcheck
import mpool
from memory import CApi, bytes_seen_by, check_inventory, libc, map_pages, simulated
from mpool._native.loader import native
from support import PAGE, TESTS, KiB, MiB

SIZE = 8 * PAGE
LOSSES = {
    "madvise": lambda pool, address: libc.madvise(address, PAGE, mmap.MADV_DONTNEED),
    "mmap": lambda pool, address: map_pages(1, at=address),
    "invalidate": lambda pool, address: pool.invalidate(address, 1),
}


def discard(address):
    assert libc.madvise(address, PAGE, mmap.MADV_DONTNEED) == 0


def errors_of(runtime):
    return [(error.kind, error.count) for error in runtime.finalize().errors]


def sends_its_bytes(pool, block, byte):
    block.array()[:] = byte
    return bytes_seen_by(pool, block) == bytes([byte]) * 64


@pytest.mark.parametrize("surroundings", ["plain", "container"])
def test_the_default_needs_no_help(program, surroundings):
    inner = [sys.executable, TESTS / "mpool/programs/discarded_blocks.py"]
    result = program("discarded_blocks") if surroundings == "plain" else program("in_a_container", *inner)
    assert result.stdout.split() == ["True", "unmapped-while-held"]


@pytest.mark.parametrize("setting", ["monitor=off", "monitor=userfaultfd", "cache=owner"])
def test_these_settings_patch_nothing_and_invalidate_still_works(program, monitor, setting):
    assert program("discarded_blocks", setting).stdout.split() == ["False"]


@pytest.mark.parametrize("loss", LOSSES)
def test_a_block_gets_a_new_key_and_its_neighbour_keeps_the_old(start, uring, loss):
    runtime = start(uring)
    pool = runtime.pool()
    with pool.alloc(SIZE) as neighbour, pool.alloc(SIZE) as block:
        old = neighbour.key
        for byte in range(1, 20):
            assert sends_its_bytes(pool, block, byte)
            LOSSES[loss](pool, block.address)
        assert sends_its_bytes(pool, block, 20) and sends_its_bytes(pool, neighbour, 21)
        assert neighbour.key == old != block.key and pool.stats().regions == 2
        neighbour.free()
        runtime.trim()
        assert pool.stats().regions == 1 and sends_its_bytes(pool, block, 22)
    assert errors_of(runtime) == ([] if loss == "invalidate" else [("unmapped-while-held", 19)])


@pytest.mark.parametrize("settings", [{}, {"pool_max_bytes": SIZE}, {"max_bytes": SIZE}])
def test_discarding_free_space_is_no_error_even_in_a_full_heap(start, uring, settings):
    runtime = start(uring, **settings)
    pool = runtime.pool()
    pool.reserve(SIZE)
    for byte in range(1, 4):
        with pool.alloc(SIZE) as block:
            assert sends_its_bytes(pool, block, byte)
            assert not settings or pool.try_alloc(1) is None
        discard(block.address)
    assert pool.stats().regions == 1 and errors_of(runtime) == []


@pytest.mark.parametrize("then", ["free", "free_many", "drop", "finalize", "snapshot"])
def test_a_live_block_is_reported_whatever_comes_next(start, sim, then):
    runtime = start(sim)
    neighbour, block = runtime.alloc(SIZE), runtime.alloc(SIZE, permanent=True)
    array = runtime.empty(SIZE, "uint8")
    discard(array.ctypes.data if then == "drop" else block.address + SIZE - PAGE)
    if then == "snapshot":
        assert [error.kind for error in leakcheck.snapshot().errors] == ["unmapped-while-held"]
    del array
    runtime.free_many([block] * (then == "free_many"))
    if then == "free":
        block.free()
    neighbour.free()
    assert errors_of(runtime) == [("unmapped-while-held", 1)]


def test_mprotect_loses_nothing(start, sim):
    runtime = start(sim)
    with runtime.alloc(SIZE) as block:
        assert libc.mprotect(block.address, SIZE, mmap.PROT_READ) == 0
        assert block.key and sim.registers == 1
        libc.mprotect(block.address, SIZE, mmap.PROT_READ | mmap.PROT_WRITE)
    assert errors_of(runtime) == []


def test_a_discard_is_seen_after_another_library_has_touched_libc(start, sim):
    runtime = start(sim)
    with runtime.alloc(SIZE) as block:
        old = block.key
        code = ctypes.cast(libc.munmap, ctypes.c_void_p).value & -PAGE
        assert libc.mprotect(code, PAGE, mmap.PROT_READ | mmap.PROT_EXEC) == 0 and not native.check_hooks()
        discard(block.address)
        assert block.key != old


def test_only_the_pool_that_was_invalidated_registers_again(start):
    sims = simulated("a"), simulated("b")
    runtime = start(*sims)
    with runtime.alloc(SIZE) as block, runtime.alloc(SIZE) as waiting:
        before, api = dict(block.keys), CApi(runtime.pool("a:0"))
        waiting.set_aside()
        api._invalidate(api.cache, block.address, 1)
        assert block.keys["a:0"] != before["a:0"] and block.keys["b:0"] == before["b:0"]
        runtime.trim()
        assert [len(sim.live) for sim in sims] == [2, 1]
        check_inventory(runtime, sims)
        waiting.return_to_pool()
    runtime.trim()
    assert not any(sim.live for sim in sims)


@pytest.mark.parametrize("traits", [{"overlap": False}, {"by_address": True}])
def test_without_overlap_a_chunk_waits_for_its_intact_blocks(start, traits):
    sim = simulated(**traits)
    pool = start(sim).pool()
    with pool.alloc(SIZE) as neighbour, pool.alloc(SIZE) as block:
        old = block.key
        discard(block.address)
        with pytest.raises(mpool.RegistrationError, match="other blocks"):
            _ = block.key
        with pool.alloc(SIZE) as elsewhere:
            assert elsewhere.key != old == neighbour.key == sim.live[0].key
        neighbour.free()
        assert block.key != old and old not in [region.key for region in sim.live]


def test_a_failed_register_leaves_the_chunk_out_of_use_until_one_succeeds(start, sim):
    pool = start(sim).pool()
    with pool.alloc(SIZE) as block:
        old = block.key
        discard(block.address)
        sim.fail("0", "register", "EIO")
        with pytest.raises(mpool.RegistrationError):
            _ = block.key
        assert [block.key] == [region.key for region in sim.live] != [old]


def test_a_block_of_several_segments_gets_all_of_them_again(start):
    sim = simulated(max_region_bytes=256 * KiB)
    pool = start(sim).pool()
    with pool.alloc(MiB) as block:
        old = block.segments["sim:0"]
        discard(block.address + 512 * KiB)
        new = block.segments["sim:0"]
        assert len(new) == len(sim.live) == 4 and not {each.key for each in old} & {each.key for each in new}


def test_threads_discard_their_own_blocks_of_one_chunk(start, uring):
    pool, wrong = start(uring).pool(), []

    def work():
        for byte in range(1, 150):
            with pool.alloc(SIZE) as block:
                if byte % 2:
                    discard(block.address)
                if not sends_its_bytes(pool, block, byte):
                    wrong.append(byte)

    threads, interval = [threading.Thread(target=work) for _ in range(3)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    pool.flush()
    assert wrong == [] and pool.stats().regions == 0
