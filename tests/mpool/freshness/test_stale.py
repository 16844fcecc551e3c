"""The cache is never stale. The oracle is the bytes that io_uring really moves."""

import ctypes
import mmap
import os
import threading
from pathlib import Path

import numpy
import pytest

import mpool
from memory import (
    MREMAP_FIXED,
    MREMAP_MAYMOVE,
    bytes_seen_by,
    calls_of,
    counting,
    libc,
    map_pages,
    pinned_slots,
    private_map,
    simulated,
    touch,
    wait_until,
)
from mpool._freshness import userfaultfd
from support import PAGE, MiB, status_bytes

pytestmark = pytest.mark.usefixtures("monitor")


@pytest.mark.parametrize(("mode", "expected"), [("auto", b"new!"), ("manual", b"old!")])
@pytest.mark.parametrize(
    "change", ["munmap", "map_fixed", "mremap", "madvise", "heap_trimming", "realloc", "torch_resize"]
)
def test_the_bytes_that_move_after_pages_change_hands(program, uring, change, mode, expected):
    if change == "torch_resize":
        pytest.importorskip("torch")
    assert program("pages_change_hands", change, mode).stdout == f"{expected} {mode == 'auto'}\n"


@pytest.mark.parametrize("rounds", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("choice", ["auto", "hooks", "userfaultfd"])
def test_the_remap_race(program, choice, rounds):
    assert program("remap_race", rounds, choice, timeout=1500).stdout == f"0 stale of {rounds}\n"


def test_an_idle_region_is_hit_and_does_not_keep_its_array(start, uring):
    pool, array = start(uring).pool(), numpy.ones(64 * MiB, "uint8")[:PAGE]
    keys = []
    for _ in range(2):
        with pool.register(array) as registration:
            keys.append(registration.key)
    assert keys[0] == keys[1] and len(pinned_slots(pool.device)) == 1
    del array
    wait_until(lambda: pinned_slots(pool.device) == [])  # With no further call from us.


def test_a_caller_device_is_only_called_inside_our_own_calls(start, sim, pages):
    pool, address = start(sim).pool(), pages(1)
    touch(pool, address, PAGE)
    map_pages(1, at=address)
    threading.Event().wait(0.05)
    assert (pool.stats().invalidations, sim.deregisters) == (1, 0)
    pool.progress()
    assert [call.thread for call in calls_of(sim, "deregister")] == [threading.get_ident()]


def test_unmapping_held_bytes_is_an_error_and_unmapping_beside_them_is_not(start, sim, pages):
    runtime, address = start(sim), pages(4)
    pool = runtime.pool()
    touch(pool, address, 4 * PAGE)
    with pool.register_range(address, PAGE):
        map_pages(1, at=address + 3 * PAGE)
        pool.progress()
        assert sim.deregisters == 0 and not touch(pool, address, PAGE)
    assert sim.deregisters == 1
    registration = pool.register_range(address + PAGE, 100)
    map_pages(1, at=address + PAGE)
    registration.release()
    [error] = runtime.finalize().errors
    assert (error.kind, error.count, error.stack[0].file) == ("unmapped-while-held", 1, __file__)


@pytest.mark.parametrize(
    ("kind", "way"), [("shared", "auto"), ("file", "userfaultfd"), ("mlock", "userfaultfd")]
)
def test_what_cannot_be_watched_is_only_shared_while_held(start, sim, kind, way, tmp_path):
    pool = start("mlock" if kind == "mlock" else sim, monitor=way).pool()
    with open(tmp_path / "file", "w+b") as file:
        file.truncate(PAGE)
        buffer = {
            "shared": mmap.mmap(-1, PAGE),
            "file": mmap.mmap(file.fileno(), PAGE, mmap.MAP_PRIVATE),
        }.get(kind)
    buffer = buffer or private_map(1)
    with pool.register(buffer) as first, pool.register(buffer) as second:
        assert first.key == second.key
    assert pool.stats().regions == 0


def test_an_unwatched_region_is_not_trusted_beyond_what_is_still_held(start, uring, pages):
    pool, address = start(uring, cache="held").pool(), pages(2)
    whole = pool.register_range(address, 2 * PAGE)
    with pool.register_range(address, PAGE):
        whole.release()
        map_pages(1, at=address + PAGE)
        ctypes.memmove(address + PAGE, b"new!", 4)
        assert touch(pool, address + 8, 100)
        with pool.register_range(address + PAGE, PAGE) as registration:
            assert bytes_seen_by(pool, registration, 4) == b"new!"


def test_auto_never_hits_a_manual_region(start, sim, pages):
    pool, address = start(sim).pool(), pages(1)
    touch(pool, address, PAGE, cache="manual")
    assert not touch(pool, address, PAGE)


def test_memory_under_someone_elses_userfaultfd_is_left_to_them(start, sim, pages):
    runtime, address, theirs = start(sim), pages(3) + PAGE, userfaultfd.open_userfaultfd()
    try:
        userfaultfd.register(theirs, address, address + PAGE)
        assert [touch(runtime.pool(), address, PAGE) for _ in range(2)] == [False, False]
        runtime.finalize()
        flags = Path("/proc/self/smaps").read_text().partition(f"\n{address:x}-")[2].partition("VmFlags")[2]
        assert " uw" in flags.partition("\n")[0]
    finally:
        os.close(theirs)


def test_resizing_works_after_a_slice_was_registered(start, sim):
    pool, mapping, array = start(sim).pool(), private_map(16), numpy.zeros(MiB, "uint8")
    for _ in range(2):
        pool.register(memoryview(mapping)[PAGE : 2 * PAGE]).release()
        pool.register(array).release()
    assert pool.stats().hits == 2
    mapping.resize(4096 * PAGE)
    array.resize(8 * MiB, refcheck=False)


@pytest.mark.parametrize("fork", ["os", "libc", "syscall"])
def test_munmap_returns_after_finalize_with_a_child_alive(program, fork):
    program("unmap_with_a_child_alive", fork, timeout=60)


def test_two_runtimes_cache_one_buffer(start, pages):
    runtimes, address = [start(simulated(name)) for name in "abc"], pages(1)
    assert [touch(runtime.pool(), address, PAGE) for runtime in runtimes * 2] == [False] * 3 + [True] * 3
    runtimes.pop().finalize()
    map_pages(1, at=address)
    assert [touch(runtime.pool(), address, PAGE) for runtime in runtimes] == [False, False]


@pytest.mark.parametrize("count", [50_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_disjoint_regions_do_not_split_their_mapping(start, pages, count):
    pool, address = start(counting()).pool(), pages(2 * count)
    before = Path("/proc/self/maps").read_text().count("\n")
    pool.register_many(address + 2 * PAGE * numpy.arange(count), PAGE).release()
    assert pool.stats().regions == count
    assert Path("/proc/self/maps").read_text().count("\n") - before < 100


def test_a_burst_of_events_takes_no_memory_and_loses_nothing(start, pages):
    count = 10_000
    pool, address = start(counting()).pool(), pages(count)
    pool.register_many(address + PAGE * numpy.arange(count), PAGE).release()
    before = status_bytes("RssAnon")
    for page in list(range(count)) * 2:
        libc.madvise(address + page * PAGE, PAGE, mmap.MADV_DONTNEED)
    assert status_bytes("RssAnon") - before < MiB
    pool.progress()
    assert (pool.stats().invalidations, pool.stats().regions) == (count, 0)


def test_a_failed_monitor_stops_the_caching_and_says_so(program):
    program("failed_monitor")


def test_the_list_of_mappings_gives_the_same_answers_as_the_query(pages):
    from mpool._freshness.mappings import Mappings

    address, shared = pages(8), mmap.mmap(-1, PAGE)
    libc.mprotect(address + 2 * PAGE, PAGE, mmap.PROT_READ)
    libc.munmap(address + 6 * PAGE, PAGE)
    shared_address = ctypes.addressof(ctypes.c_char.from_buffer(shared))
    ranges = [
        (address + PAGE, address + 4 * PAGE),
        (address, address + 8 * PAGE),
        (shared_address, shared_address + 1),
    ]
    with Mappings() as mappings:
        answers = [mappings.private_anonymous_extent(*each) for each in ranges]
        mappings.can_query = False
        assert [mappings.private_anonymous_extent(*each) for each in ranges] == answers
    assert answers[0][1] == address + 6 * PAGE and answers[1:] == [None, None]


def test_a_transport_may_free_collect_and_release_inside_its_calls(program):
    program("meddling_transport")


def test_a_register_from_inside_a_register_is_refused_rather_than_deadlocked(start, sim):
    pool = start(sim).pool()
    sim.before_call = lambda call: call.name == "register" and pool.register(bytearray(MiB))
    with pytest.raises(mpool.RegistrationError, match="one call at a time"):
        pool.register(b"x")
    assert pool.stats().regions == 0


def test_moving_a_mapping_takes_its_watch_along(start, sim, pages):
    pool, first, second = start(sim).pool(), pages(1), pages(1)
    touch(pool, first, PAGE)
    libc.mremap(first, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, second)
    map_pages(1, at=first)
    assert [touch(pool, second, PAGE) for _ in range(2)] == [False, True]
    map_pages(1, at=second)
    assert not touch(pool, second, PAGE)


@pytest.mark.parametrize("case", ["a_batch_over_both_monitors", "a_pin", "a_file_mapping", "a_chunk"])
def test_nothing_is_stale_after_a_lapse_of_the_hooks(program, uring, monitor, hooked, case):
    program("after_a_lapse", case)
