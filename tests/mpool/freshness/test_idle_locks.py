"""`mlock` keeps idle regions, and its locks stay out of the program's way. Linux's count is the oracle."""

import ctypes
import errno
import mmap
import random
import threading

import numpy
import pytest

from btl._transports.mlock.ownership import has_locked_pages
from memory import address_of, libc, map_pages, private_map, touch
from support import PAGE, status_bytes

libc.mlock.argtypes = libc.munlock.argtypes = [ctypes.c_size_t] * 2
MADV_COLD, MADV_PAGEOUT, MAP_LOCKED = 20, 21, 0x2000


def locked(address, count):
    first = address // PAGE
    return [has_locked_pages(page, page + 1) for page in range(first, first + count)]


@pytest.fixture
def pool(start):
    before, runtime = status_bytes("VmLck"), start("mlock")
    yield runtime.pool()
    assert runtime.finalize().errors == [] and status_bytes("VmLck") == before


def test_an_idle_region_stays_locked_and_is_hit(pool, pages):
    address = pages(4)
    assert [touch(pool, address, 2 * PAGE) for _ in range(3)] == [False, True, True]
    assert locked(address, 4) == [True, True, False, False]


@pytest.mark.parametrize("setting", ["off", "userfaultfd"])
def test_nothing_is_kept_without_hooks(start, pages, monitor, setting):
    pool, address = start("mlock", monitor=setting).pool(), pages(1)
    assert [touch(pool, address, PAGE) for _ in range(2)] == [False, False] and locked(address, 1) == [False]


@pytest.mark.parametrize("advice", [mmap.MADV_DONTNEED, 8, MADV_COLD, MADV_PAGEOUT])
def test_madvise_works_over_an_idle_region(pool, pages, advice):
    address = pages(8)
    touch(pool, address + 2 * PAGE, 4 * PAGE)
    assert libc.madvise(address, 4 * PAGE, advice) == 0
    assert not touch(pool, address + 2 * PAGE, 4 * PAGE)
    assert locked(address, 8) == [False] * 2 + [True] * 4 + [False] * 2


@pytest.mark.parametrize("part", [(0, 2), (3, 5), (0, 8)])
@pytest.mark.parametrize("new_pages", [4, 4096])
def test_a_mapping_can_be_resized_and_takes_no_lock_along(pool, part, new_pages):
    memory = private_map(8)
    pool.register(memoryview(memory)[part[0] * PAGE : part[1] * PAGE]).release()
    assert pool.stats().regions == 1
    memory.resize(new_pages * PAGE)
    pool.flush()
    assert not any(locked(address_of(memory), new_pages))


def test_a_lock_that_the_program_takes_later_is_the_programs(pool, pages):
    address = pages(4)
    touch(pool, address, 4 * PAGE)
    assert libc.mlock(address + PAGE + 10, PAGE) == 0
    assert touch(pool, address, 4 * PAGE)
    assert libc.madvise(address + PAGE, PAGE, mmap.MADV_DONTNEED) == -1 and ctypes.get_errno() == errno.EINVAL
    pool.flush()
    assert locked(address, 4) == [False, True, True, False]
    libc.munlock(address, 4 * PAGE)


@pytest.mark.parametrize("unlock", [lambda address: libc.munlock(address, 1), lambda _: libc.munlockall()])
def test_pages_that_the_program_unlocks_are_locked_again_before_they_are_used(pool, pages, unlock):
    address = pages(2)
    touch(pool, address, 2 * PAGE)
    assert unlock(address) == 0
    with pool.register_range(address, 2 * PAGE):
        assert locked(address, 2) == [True, True]


def test_a_region_that_is_kept_for_its_owner_goes_when_its_lock_is_lifted(pool):
    memory, array = private_map(4), numpy.ones(PAGE)
    pool.register(array).release()  # This starts the hooks.
    pool.register(memory, cache="owner").release()
    memory.madvise(MADV_COLD)
    with pool.register(memory, cache="owner"):
        assert all(locked(address_of(memory), 4))


def test_a_locked_mapping_in_the_place_of_an_idle_region_is_the_programs(start, pages):
    pool, address = start("mlock").pool(), pages(2)
    is_replaced = threading.Event()
    pool.on_deregister(lambda _: is_replaced.wait(20))
    touch(pool, address, 2 * PAGE)
    map_pages(2, at=address, flags=MAP_LOCKED)
    is_replaced.set()
    pool.flush()
    assert locked(address, 2) == [True, True]


@pytest.mark.parametrize("seed", range(5))
def test_the_locks_are_right_after_any_mix_of_our_calls_and_the_programs(pool, pages, seed):
    count, choices = 24, random.Random(seed)
    base, theirs = pages(count), set()
    for _ in range(600):
        first = choices.randrange(count)
        span = range(first, min(first + choices.randint(1, 6), count))
        address, nbytes = base + first * PAGE, len(span) * PAGE
        step = choices.choice(["register"] * 4 + ["lock", "unlock", "discard", "replace", "flush"])
        if step == "register":
            with pool.register_range(address, nbytes):
                assert all(locked(address, len(span)))
        elif step == "lock":
            assert libc.mlock(address, nbytes) == 0
            theirs.update(span)
        elif step == "discard":
            assert (libc.madvise(address, nbytes, mmap.MADV_DONTNEED) == 0) == theirs.isdisjoint(span)
        elif step == "flush":
            pool.flush()
            assert locked(base, count) == [page in theirs for page in range(count)]
        else:
            libc.munlock(address, nbytes) if step == "unlock" else map_pages(len(span), at=address)
            theirs.difference_update(span)
        assert all(locked(base + page * PAGE, 1)[0] for page in theirs)
    libc.munlock(base, count * PAGE)
