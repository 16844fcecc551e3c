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
from support import PAGE, MiB, status_bytes

pytestmark = pytest.mark.usefixtures("monitor")

# Each yields an address twice, with other pages behind it the second time.
CHANGES = """
import ctypes, mmap, sys
from memory import *
SIZE = 16 * PAGE

def munmap():
    yield (address := map_pages(16))
    libc.munmap(address, SIZE)
    yield map_pages(16, at=address)

def map_fixed():
    yield (address := map_pages(16))
    yield map_pages(16, at=address)

def mremap():
    yield (address := map_pages(16))
    libc.mremap(address, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, map_pages(16))
    yield map_pages(16, at=address)

def madvise():
    yield (address := map_pages(16))
    libc.madvise(address, SIZE, mmap.MADV_DONTNEED)
    yield address

def heap_trimming():
    libc.mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD
    libc.mallopt(-1, 1 << 16)  # M_TRIM_THRESHOLD
    block = libc.malloc(8 << 20)
    yield block + (4 << 20)
    libc.free(block)
    libc.malloc_trim(0)
    assert abs(libc.malloc(8 << 20) - block) < 1 << 20
    yield block + (4 << 20)

def realloc():
    block = libc.malloc(64 << 20)
    yield block + (1 << 20)
    assert libc.realloc(block, PAGE) == block == libc.realloc(block, 64 << 20)
    yield block + (1 << 20)

def torch_resize():
    import torch
    storage = torch.empty(64 << 20, dtype=torch.uint8).untyped_storage()
    yield (address := storage.data_ptr() + (32 << 20))
    storage.resize_(0)
    storage.resize_(64 << 20)
    assert 0 < address - storage.data_ptr() < 63 << 20
    yield address
"""


@pytest.mark.parametrize(("mode", "expected"), [("auto", b"new!"), ("manual", b"old!")])
@pytest.mark.parametrize(
    "change", ["munmap", "map_fixed", "mremap", "madvise", "heap_trimming", "realloc", "torch_resize"]
)
def test_the_bytes_that_move_after_pages_change_hands(child, uring, change, mode, expected):
    if change == "torch_resize":
        pytest.importorskip("torch")
    program = """
import mpool, os
with mpool.Runtime("uring", cache=sys.argv[2]) as runtime:
    pool = runtime.pool()
    pool.register_range(map_pages(1), 1).release()
    for address, text in zip(globals()[sys.argv[1]](), [b"old!", b"new!"]):
        ctypes.memmove(address, text, 4)
        with pool.register_range(address, PAGE) as registration:
            written = bytes_seen_by(pool, registration, 4)
            file = os.memfd_create("source")
            os.write(file, b"read")
            pool.device.read_fixed(file, address + 4, 4, registration.key)
        arrived = ctypes.string_at(address + 4, 4) == b"read"
    print(written, arrived)
"""
    assert child(CHANGES + program, change, mode).stdout == f"{expected} {mode == 'auto'}\n"


RACE = """
import sys, threading, itertools, btl, mpool
from memory import *
sys.setswitchinterval(1e-5)
born, stale, reused = {}, [], set()
# A key is the number of the mapping that was at the address when it was registered.
component = btl.from_functions("t", lambda request: born[request.address], lambda key: None, threading="concurrent")
numbers = itertools.count()
def work(pool):
    for _ in range(int(sys.argv[1]) // 2):
        address = map_pages(4)
        born[address] = number = next(numbers)
        reused.add((address, threading.get_ident()))
        with pool.register_range(address, 4 * PAGE) as registration:
            if registration.key != number:
                stale.append(number)
        libc.munmap(address, 4 * PAGE)
with mpool.Runtime([component]) as runtime:
    threads = [threading.Thread(target=work, args=[runtime.pool()]) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert runtime.pool().stats().invalidations > int(sys.argv[1]) // 2
assert len(reused) > len(born), "the threads never shared an address"
assert runtime.finalize().ok
print(len(stale), "stale of", next(numbers))
"""


@pytest.mark.parametrize("rounds", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_the_remap_race(child, rounds):
    assert child(RACE, rounds, timeout=1500).stdout == f"0 stale of {rounds}\n"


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


@pytest.mark.parametrize("kind", ["shared", "file", "mlock"])
def test_what_cannot_be_watched_is_only_shared_while_held(start, sim, kind, tmp_path):
    pool = start("mlock" if kind == "mlock" else sim).pool()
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
    import fcntl
    import struct

    from mpool._freshness import userfaultfd as _monitor

    runtime, address, theirs = start(sim), pages(3) + PAGE, _monitor._open_userfaultfd()
    try:
        fcntl.ioctl(theirs, _monitor._REGISTER, struct.pack("4Q", address, PAGE, 2, 0))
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


@pytest.mark.parametrize("fork", ["os.fork()", "libc.fork()", "libc.syscall(CLONE, 17, 0, 0, 0, 0)"])
def test_munmap_returns_after_finalize_with_a_child_alive(child, fork):
    program = f"""
        import ctypes, os, warnings, mpool
        from memory import *
        warnings.simplefilter("ignore", DeprecationWarning)
        CLONE = {{"x86_64": 56}}.get(os.uname().machine, 220)
        address, (reader, writer) = map_pages(4), os.pipe()
        with mpool.Runtime([counting()]) as runtime:
            touch(runtime.pool(), address, PAGE)
            libc = ctypes.PyDLL(None)
            if {fork} == 0:
                libc.close(writer), libc.read(reader, ctypes.create_string_buffer(1), 1), libc._exit(0)
        assert libc.munmap(ctypes.c_size_t(address), 4 * PAGE) == 0
    """
    child(program, timeout=60)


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


def test_a_failed_monitor_stops_the_caching_and_says_so(child):
    child("""
        import os, pytest, mpool
        from memory import *
        with mpool.Runtime([counting()]) as runtime:
            pool, address = runtime.pool(), map_pages(1)
            assert [touch(pool, address, PAGE) for _ in range(2)] == [False, True]
            os.dup2(os.open("/dev/null", os.O_RDONLY), runtime._context.tables.header.userfaultfd)
            map_pages(1, at=address)
            with pytest.warns(RuntimeWarning, match="monitor failed.*Idle regions are not kept"):
                assert [touch(pool, address, PAGE) for _ in range(2)] == [False, False]
            assert pool.stats().regions == 0
    """)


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
    mappings = Mappings()
    answers = [mappings.private_anonymous_extent(*each) for each in ranges]
    mappings._can_query = False
    assert [mappings.private_anonymous_extent(*each) for each in ranges] == answers
    mappings.close()
    assert answers[0][1] == address + 6 * PAGE and answers[1:] == [None, None]


def test_a_transport_may_free_collect_and_release_inside_its_calls(child):
    child("""
        import gc, numpy, btl, mpool
        arrays, held, depth = [], [], 0
        def meddle(_):
            global depth
            depth += 1
            assert depth == 1, "one call at a time"
            if arrays:
                arrays.pop()  # Watched memory is unmapped while the cache is in the middle of a miss.
            if held:
                held.pop().release()
            runtime.alloc(64).free() if warm else None
            gc.collect(0)
            depth -= 1
        warm = False
        with mpool.Runtime([btl.from_functions("t", meddle, meddle)], max_idle_bytes=None) as runtime:
            pool = runtime.pool()
            runtime.alloc(64).free()
            warm, ready = True, [numpy.empty(64 << 20, "uint8") for _ in range(8)]
            for array in ready:
                pool.register(array).release()
            registrations = [pool.register(bytearray(9000), cache="off") for _ in range(8)]
            arrays, held = ready, registrations
            del array, ready, registrations
            pool.register(bytearray(1 << 20), cache="off").release()
            pool.progress()
            assert not held and pool.stats().regions == 1
            warm = False
        assert runtime.finalize().ok, runtime.finalize()
    """)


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
