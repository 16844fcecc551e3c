"""userfaultfd does the program no harm: its waits are bounded, and its watches end and have a budget."""

import ctypes
import mmap
import re
from pathlib import Path

import pytest

from memory import MREMAP_FIXED, MREMAP_MAYMOVE, bytes_seen_by, counting, libc, map_pages, touch, wait_until
from mpool._freshness.mappings import Mappings
from support import PAGE, TESTS, compile_c

pytestmark = pytest.mark.usefixtures("monitor")


def is_watched(address):
    """By Linux's own flags."""
    for start, end, flags in re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    ):
        if int(start, 16) <= address < int(end, 16):
            return "uw" in flags.split()
    return False


@pytest.fixture
def apart(pages):
    """Pages in a mapping of their own, with room to grow."""

    def apart(count):
        address = pages(2 * count + 2)
        libc.mprotect(address, (2 * count + 2) * PAGE, 0)
        return map_pages(count, at=address + PAGE)

    return apart


def test_a_hit_stops_waiting_for_other_threads_unmaps_and_so_does_exit(program, tmp_path):
    library = compile_c(
        TESTS / "mpool/freshness/discarding.c", tmp_path / "discarding.so", "-shared", "-fPIC"
    )
    assert program("busy_unmaps", library, timeout=60).stdout == "12\n"


@pytest.mark.parametrize("then", ["munmap", "register", "fork", "exit"])
def test_a_daemon_that_closes_every_descriptor_keeps_its_files_and_is_warned_once(program, tmp_path, then):
    assert program("daemonize", tmp_path, then, timeout=60).stdout == "1\n"


@pytest.mark.parametrize("how", ["new", "holes"])
def test_watching_adds_no_more_mappings_than_its_budget(program, how):
    own_tables = 10
    assert int(program("many_mappings", how, 100).stdout) <= 100 + own_tables
    assert int(program("many_mappings", how, 100_000).stdout) > 1000


def test_a_watch_ends_at_once_on_flush_unless_a_region_needs_it(start, apart):
    pool, idle, held = start(counting()).pool(), apart(4), apart(4)
    touch(pool, idle, PAGE)
    with pool.register_range(held, PAGE):
        assert is_watched(idle + 3 * PAGE)
        pool.flush()
        assert (is_watched(idle), is_watched(held)) == (False, True)
    assert [touch(pool, idle, PAGE) for _ in range(2)] == [False, True]
    map_pages(1, at=idle)
    assert not touch(pool, idle, PAGE)


def test_a_watch_ends_soon_after_its_last_region_with_no_further_call(start, apart):
    pool, address = start(counting()).pool(), apart(4)
    touch(pool, address, PAGE)
    libc.madvise(address, PAGE, mmap.MADV_DONTNEED)
    wait_until(lambda: not is_watched(address + PAGE))


@pytest.mark.parametrize("change", ["grown", "moved", "split"])
def test_flush_ends_a_watch_whatever_became_of_its_mapping(start, apart, change):
    pool, address = start(counting()).pool(), apart(4)
    touch(pool, address, PAGE)
    last = address + 3 * PAGE
    if change == "grown":
        libc.munmap(address + 4 * PAGE, 4 * PAGE)
        assert libc.mremap(address, 4 * PAGE, 8 * PAGE, 0, 0) == address
        last = address + 7 * PAGE
    elif change == "moved":
        last = libc.mremap(address, 4 * PAGE, 8 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, apart(8)) + 7 * PAGE
        map_pages(4, at=address)
    else:
        map_pages(1, at=address + PAGE)
    assert is_watched(last)
    pool.flush()
    assert not is_watched(last)


@pytest.mark.parametrize("remedy", ["invalidate", "flush"])
def test_a_change_that_sends_no_event_does_not_blind_the_monitor_for_good(start, uring, apart, remedy):
    pool, address = start(uring).pool(), apart(16)
    touch(pool, address, 16 * PAGE)
    segment = libc.shmget(0, 16 * PAGE, 0o1600)
    libc.shmat(segment, ctypes.c_size_t(address), 0o40000)  # SHM_REMAP
    libc.shmctl(segment, 0, None)
    pool.invalidate(address, PAGE) if remedy == "invalidate" else pool.flush()
    for letter in b"ABC":
        ctypes.memset(map_pages(16, at=address), letter, 1)
        with pool.register_range(address, 16 * PAGE) as registration:
            assert bytes_seen_by(pool, registration, 1)[0] == letter


@pytest.mark.parametrize("moment", ["begins", "ends"])
def test_a_neighbour_that_grows_as_a_watch_begins_or_ends_is_not_split(start, apart, monkeypatch, moment):
    pool, address = start(counting(), monitor="userfaultfd").pool(), apart(8)
    neighbour, look = address + 4 * PAGE, Mappings.areas

    def look_and_then_grow(*arguments):
        areas = list(look(*arguments))
        monkeypatch.undo()
        libc.munmap(address + 8 * PAGE, 2 * PAGE)
        assert libc.mremap(neighbour, 4 * PAGE, 6 * PAGE, 0, 0) == neighbour
        return areas

    if moment == "ends":
        touch(pool, address, PAGE)
    monkeypatch.setattr(Mappings, "areas", look_and_then_grow)
    touch(pool, address, PAGE) if moment == "begins" else pool.flush()
    assert Mappings.areas is look and is_watched(neighbour) == is_watched(neighbour + 5 * PAGE)
    assert touch(pool, address, PAGE) == (moment == "begins")


def test_with_hooks_a_watch_never_makes_mremap_fail(start, apart):
    pool, address = start(counting()).pool(), apart(4)
    touch(pool, address, PAGE)
    map_pages(2, at=address + 4 * PAGE)  # But for the watch, the two would be one mapping.
    moved = libc.mremap(address + 2 * PAGE, 4 * PAGE, 64 * PAGE, MREMAP_MAYMOVE, 0)
    assert moved != -1 and libc.munmap(moved, 64 * PAGE) == 0
    map_pages(4, at=address + 2 * PAGE)
    assert touch(pool, address, PAGE) and is_watched(address)


def test_the_manual_names_the_changes_that_send_no_event():
    manual = (TESTS.parent / "docs/cache.md").read_text()
    assert "MADV_GUARD_INSTALL" in manual and "SHM_REMAP" in manual


def test_idle_regions_do_not_pin_the_same_pages_many_times_over(program):
    pytest.importorskip("torch")
    pinned_over_live, share_of_hits = map(float, program("tensors_come_and_go").stdout.split())
    # Where malloc puts the tensors moves these between 1.7 and 2.1, and 0.8 and 0.9. Without the rule it is over 4.
    assert pinned_over_live <= 2.5 and share_of_hits > 0.7
