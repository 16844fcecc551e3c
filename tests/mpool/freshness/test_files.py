"""Shared and file-backed memory, which the cache keeps by its file's change time."""

import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy
import pytest

import btl
from interrupting import interrupted
from memory import CApi, address_of, bytes_seen_by, counting, libc, simulated, touch, wait_until
from mpool._base.libc import memory_file
from mpool._freshness import files
from support import PAGE, TESTS, run

PUNCH = ["fallocate", "--punch-hole", "--offset", "0", "--length", str(PAGE)]


@pytest.fixture(autouse=True)
def time_to_wait():
    files.files()._waited_until = 0


@pytest.fixture(params=["memfd", "shm"])
def shared(request):
    """Returns a filled mapping of a new file, and the path by which another process reaches that."""
    numbers = []

    def shared(pages=4):
        is_memfd = request.param == "memfd"
        numbers.append(memory_file("shared") if is_memfd else os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR))
        os.ftruncate(numbers[-1], pages * PAGE)
        memory = mmap.mmap(numbers[-1], pages * PAGE)
        memory[:] = b"a" * len(memory)
        return memory, f"/proc/{os.getpid()}/fd/{numbers[-1]}"

    yield shared
    for number in numbers:
        os.close(number)


def our_descriptors():
    found = []
    for number in map(int, os.listdir("/proc/self/fd")):
        if os.path.exists(f"/proc/self/fd/{number}") and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_PATH:
            found.append(number)
    return found


def from_another_process(change, path):
    commands = [[*PUNCH, path]]
    if change == "truncate":
        commands = [["truncate", "-s", size, path] for size in (0, os.path.getsize(path))]
    for command in commands:
        assert run(command).returncode == 0


ASKERS = {
    "object": lambda pool, memory: pool.register(memory),
    "address": lambda pool, memory: pool.register_range(address_of(memory), len(memory)),
    "pin": lambda pool, memory: pool.pin(memory),
}


@pytest.mark.parametrize("ask", ASKERS.values(), ids=ASKERS)
@pytest.mark.parametrize("change", ["punch", "truncate"])
def test_the_bytes_are_right_after_another_process_takes_the_pages(start, uring, shared, change, ask):
    pool, (memory, path) = start(uring).pool(), shared()
    for _ in range(10):
        with ask(pool, memory) as registration:
            assert bytes_seen_by(pool, registration) == b"a" * 64
    assert pool.stats().misses == 1
    from_another_process(change, path)
    memory[:64] = b"b" * 64
    with ask(pool, memory) as registration:
        assert bytes_seen_by(pool, registration) == b"b" * 64


def untouched():
    with open(memory_file("untouched"), "r+b") as file:
        file.truncate(4 * PAGE)
        return mmap.mmap(file.fileno(), 4 * PAGE)


def test_pinning_untouched_pages_does_not_count_as_a_change(start, uring):
    pool, memory = start(uring).pool(), untouched()
    for _ in range(3):
        pool.register(memory).release()
    assert pool.stats().misses == 1


def test_a_pin_keeps_its_key_on_any_device_that_faults_its_pages_in(start):
    sim, memory = simulated(), untouched()
    sim.before_call = lambda call: call.name == "register" and memory.__setitem__(0, 1)
    pool = start(sim).pool()
    key = pool.pin(memory).key
    assert pool.pin(memory).key == key and len(sim.live) == 1


@pytest.mark.parametrize("folder", ["/dev/shm", None])
@pytest.mark.parametrize("traits", [{}, {"overlap": False}])
def test_a_pin_outlasts_first_writes_but_not_a_hole(start, tmp_path, folder, traits):
    with tempfile.TemporaryFile(dir=folder or tmp_path) as file:
        file.truncate(8 * PAGE)
        memory, pool = mmap.mmap(file.fileno(), 0), start(simulated(**traits)).pool()
        rows, path = (
            numpy.frombuffer(memory, "uint8").reshape(8, PAGE),
            f"/proc/{os.getpid()}/fd/{file.fileno()}",
        )
        key = pool.pin(rows).key
        if not (folder or files._File(os.fsencode(path), os.fstat(file.fileno()).st_ino).sends_events):
            rows = rows[:0]  # This file system cannot tell a write from a hole.
        for row in rows:
            with mmap.mmap(file.fileno(), 0) as peers:
                peers[row.ctypes.data - address_of(memory)] = 1
            pool.register(row).release()
            assert pool.pin(row).key == key
        from_another_process("punch", path)
        assert pool.pin(memory).key != key


def test_a_batch_and_a_c_caller_see_the_change_too(start, uring, shared):
    pool, (memory, path) = start(uring).pool(), shared()
    api = CApi(pool)
    for ask in (
        lambda: pool.register_many([memory]).release(),
        lambda: api.release(api.acquire(address_of(memory), PAGE)),
    ):
        ask()
        before = pool.stats().misses
        ask()
        assert pool.stats().misses == before
        from_another_process("punch", path)
        ask()
        assert pool.stats().misses == before + 1


@pytest.mark.parametrize("kinds", [files._LOCAL, ()])
def test_a_change_in_the_same_tick_as_the_last_is_not_missed(start, uring, shared, monkeypatch, kinds):
    monkeypatch.setattr(files, "_LOCAL", kinds)
    pool, (memory, path) = start(uring).pool(), shared()
    for number in range(100):
        os.truncate(path, 0)
        os.truncate(path, len(memory))
        memory[:] = bytes([number]) * len(memory)
        with pool.register(memory) as registration:
            assert bytes_seen_by(pool, registration) == bytes([number]) * 64


def test_a_recent_change_time_is_waited_out_but_only_for_a_share_of_the_time(monkeypatch):
    now = [10**18 + 1]
    monkeypatch.setattr(time, "clock_gettime_ns", lambda clock: now[0] - now[0] % 4_000_000)
    monkeypatch.setattr(time, "monotonic_ns", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + int(seconds * 1e9)))
    table, waited = files.Files(), 0
    for _ in range(100_000):
        now[0] += 1_000_000
        changed = now[0]
        if table._outlast_tick(changed):
            assert time.clock_gettime_ns(0) > changed
        waited += now[0] - changed
    assert 0.5e9 < waited < 1.1e9
    assert not files.Files()._outlast_tick(now[0] - now[0] % 10**9), "it may be rounded to seconds"
    assert table._outlast_tick(now[0] + 10**12)
    now[0] = 10**18 + 500_000_000
    assert files.Files()._outlast_tick(now[0]), "a round time within a second is only a tick"


@pytest.mark.parametrize("traits", [{}, {"overlap": False}])
def test_a_holder_keeps_its_key_when_a_peer_only_writes(start, shared, traits):
    runtime, (memory, path) = start(simulated(**traits)), shared()
    with runtime.pool().register(memory) as first:
        key = first.key
        with open(path, "r+b") as file:
            file.write(b"c")
        with runtime.pool().register(memory) as second:
            assert first.key == key and (second.key == key) == bool(traits)
    assert runtime.finalize().errors == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_file_has_one_descriptor_which_goes_with_its_last_region(start, shared):
    pool, (memory, _), before = start(counting()).pool(), shared(64), our_descriptors()
    for page in range(0, 64, 2):
        pool.register_range(address_of(memory) + page * PAGE, PAGE).release()
    assert (pool.stats().regions, len(our_descriptors())) == (32, len(before) + 1)
    if not (child := os.fork()):
        os._exit(our_descriptors() != [])
    assert os.waitpid(child, 0)[1] == 0
    pool.register(memory).release()
    memory.close()
    pool.progress()
    wait_until(lambda: our_descriptors() == before)


def test_the_descriptors_are_bounded(start, shared, monkeypatch):
    monkeypatch.setattr(files, "_MOST_FILES", len(files.files()._open) + 3)
    pool, before, mappings = start(counting()).pool(), our_descriptors(), [shared()[0] for _ in range(8)]
    for memory in mappings:
        pool.register(memory).release()
    assert (pool.stats().regions, pool.stats().uncacheable, len(our_descriptors()) - len(before)) == (3, 5, 3)


def test_a_number_that_the_program_has_reused_is_neither_believed_nor_closed(start, shared):
    runtime, (memory, path), before = start(counting()), shared(), our_descriptors()
    runtime.pool().register(memory).release()
    (number,) = set(our_descriptors()) - set(before)
    with open(__file__) as other:
        os.dup2(other.fileno(), number)
    from_another_process("punch", path)
    for _ in range(3):
        runtime.pool().register(memory).release()
    assert runtime.stats().misses == 2
    runtime.finalize()
    os.close(number)


def test_the_programs_record_locks_survive(start, tmp_path):
    with open(tmp_path / "locked", "w+b") as file:
        file.truncate(PAGE)
        memory, runtime = mmap.mmap(file.fileno(), PAGE), start(counting())
        fcntl.lockf(file, fcntl.LOCK_EX)
        runtime.pool().register(memory).release()
        assert runtime.stats().regions == 1
        runtime.finalize()
        assert "POSIX" in Path(f"/proc/self/fdinfo/{file.fileno()}").read_text()


def test_a_range_over_two_files_is_not_kept(start, shared, pages):
    pool, address = start(counting()).pool(), pages(2)
    for page in range(2):
        with open(shared()[1], "r+b") as file:
            libc.mmap(address + page * PAGE, PAGE, 3, mmap.MAP_SHARED | 0x10, file.fileno(), 0)
    pool.register_range(address, 2 * PAGE).release()
    assert pool.stats().regions == 0


def test_a_system_v_segment_is_not_kept(start):
    pool, segment = start(counting()).pool(), libc.shmget(0, PAGE, 0o600)
    address = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_long] * 3)(("shmat", libc))(segment, 0, 0)
    libc.shmctl(segment, 0, None)
    pool.register_range(address, PAGE).release()
    assert (pool.stats().regions, libc.shmdt(ctypes.c_void_p(address))) == (0, 0)


def test_a_new_mapping_at_the_same_address_is_a_miss(start, uring, shared):
    pool, (memory, _), (other, path) = start(uring).pool(), shared(), shared()
    other[:64] = b"o" * 64
    pool.register(memory).release()
    with open(path, "r+b") as file:
        libc.mmap(address_of(memory), len(memory), 3, mmap.MAP_SHARED | 0x10, file.fileno(), 0)
    with pool.register(memory) as registration:
        assert bytes_seen_by(pool, registration) == b"o" * 64


@pytest.mark.extended
@pytest.mark.parametrize("is_contained", [False, True])
def test_every_sort_of_tensor_hits_with_nothing_set(program, tmp_path, is_contained):
    pytest.importorskip("torch")
    pytest.importorskip("safetensors")
    contained = ["in_a_container", sys.executable, TESTS / "mpool/programs/default_hits.py"]
    lines = program(*contained if is_contained else ["default_hits"], tmp_path).stdout.splitlines()
    assert len(lines) == 14 and all(line.endswith(" 99") for line in lines), lines


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("call", ["madvise", "mprotect"])
def test_a_call_that_leaves_shared_pages_in_place_does_not_wrong_their_holder(start, call, overlap):
    runtime, access = start(counting(overlap=overlap)), btl.Access.REMOTE_READ
    with open(memory_file("held"), "r+b") as file:
        file.truncate(PAGE)
        pool, mapping = runtime.pool(), mmap.mmap(file.fileno(), PAGE)
        wait_until(lambda: touch(pool, address_of(mapping), PAGE, access=access))
        with pool.register(mapping, access=access) as held:
            word = mmap.MADV_DONTNEED if call == "madvise" else mmap.PROT_READ
            assert getattr(libc, call)(held.address, PAGE, word) == 0
            pool.register(mapping, access=access).release()
            assert held.key
    assert runtime.finalize().ok


def test_a_pin_does_not_vouch_for_a_file_that_has_changed(start):
    pool = start(counting(overlap=False)).pool()
    with open(memory_file("pinned"), "r+b") as file:
        file.truncate(PAGE)
        key = pool.pin(mapping := mmap.mmap(file.fileno(), PAGE)).key
        file.truncate(0)
        file.truncate(PAGE)
        with pool.register(mapping) as registration:
            assert registration.key != key


def test_a_watch_that_ends_as_it_begins_is_not_relied_on(start, monkeypatch):
    """Another thread may be dropping an earlier descriptor of the same file, whose watch has the same number."""
    pool, count = start(counting()).pool(), files.native.count_modifications

    def end_and_count(events, watch):
        libc.inotify_rm_watch(files.files()._events.instance.fileno(), watch)
        return count(events, watch)

    monkeypatch.setattr(files.native, "count_modifications", end_and_count)
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(PAGE)
        mapping = mmap.mmap(file.fileno(), PAGE)
        wait_until(lambda: touch(pool, address_of(mapping), PAGE))
        file.truncate(0)
        file.truncate(PAGE)
        assert not touch(pool, address_of(mapping), PAGE)


@pytest.mark.parametrize("is_another_file", [False, True])
def test_an_interrupt_at_any_point_leaves_no_file_open(start, shared, is_another_file):
    start(counting())
    path, before = shared()[1].encode(), our_descriptors()
    inode = os.stat(path).st_ino + is_another_file

    def open_and_drop():
        with contextlib.suppress(FileNotFoundError):
            files._File(path, inode)
        time.sleep(0)  # An interrupt during the drop is raised again by now.

    open_and_drop()
    for point in itertools.count():
        is_reached = interrupted(point, open_and_drop)
        assert our_descriptors() == before, point
        if not is_reached:
            break
    assert point > 5
