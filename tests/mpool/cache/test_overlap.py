"""Overlapping requests, segments, and devices that forbid overlap."""

import errno
import itertools
import mmap

import pytest

import mpool
from btl import Access
from memory import FAKE, calls_of, counting, map_pages, simulated, touch
from support import PAGE


def in_pages(registration, origin=FAKE):
    return [((segment.address - origin) // PAGE, segment.nbytes // PAGE) for segment in registration.segments]


def test_held_neighbours_that_share_pages_stay_linear(start, pages, monitor):
    count = 10_000
    pool, address = start(counting()).pool(), pages(count + 1)
    held = [pool.register_range(address + PAGE // 2 + index * PAGE, PAGE) for index in range(count)]
    assert pool.stats().total_registered_bytes <= 4 * sum(each.nbytes for each in held)


def test_a_growing_prefix_that_stays_held_stays_linear(program, monitor):
    program("growing_prefix")


@pytest.mark.parametrize(("discards", "expected"), [(False, 16), (True, 8)])
def test_nothing_is_pinned_ahead_just_after_a_discard(program, monitor, discards, expected):
    """In a process of its own, where nothing else was discarded. A run that stalls proves nothing, and is repeated."""
    assert program("grows_after_a_discard", discards).stdout == f"{expected}\n"


@pytest.mark.parametrize("shape", ["window", "prefix"])
def test_idle_overlap_stays_linear(start, shape):
    pool = start(counting(), cache="manual").pool()
    requests = [(step, 100) if shape == "window" else (0, step + 1) for step in range(1000)]
    for first, count in requests:
        touch(pool, FAKE + first * PAGE, count * PAGE)
    assert pool.stats().peak_registered_bytes <= 3 * 1100 * PAGE
    assert pool.stats().total_registered_bytes <= 2 * PAGE * sum(count for _, count in requests)


def test_when_the_widened_registration_fails_the_plain_one_is_tried(start, sim):
    pool = start(sim, cache="manual").pool()
    touch(pool, FAKE, 4 * PAGE)
    sim.fail("0", "register", "EFAULT")
    with pool.register_range(FAKE + 2 * PAGE, 4 * PAGE) as registration:
        assert in_pages(registration) == [(2, 4)]
    assert [call.nbytes // PAGE for call in calls_of(sim, "register")] == [4, 6, 4]


def test_a_range_above_the_cap_is_segments_and_is_rolled_back(start):
    sim = simulated(max_region_bytes=4 * PAGE)
    pool = start(sim, cache="manual").pool()
    sim.fail("0", "register", "EIO", nth=3)
    with pytest.raises(mpool.RegistrationError):
        pool.register_range(FAKE + 1, 9 * PAGE)
    assert sim.live == []
    with pool.register_range(FAKE + 1, 9 * PAGE) as registration:
        assert in_pages(registration) == [(0, 4), (4, 4), (8, 2)]
        with pytest.raises(mpool.RegistrationError, match=r"3 segments.*use \.segments"):
            _ = registration.key
    assert touch(pool, FAKE + 1, 9 * PAGE)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize(
    ("offset", "granule"), [(0, 3 * PAGE), (PAGE // 2, PAGE + PAGE // 2), (PAGE // 4, PAGE // 4 * 3)]
)
def test_no_granule_is_split(start, overlap, offset, granule):
    pool = start(simulated(max_region_bytes=8 * PAGE, overlap=overlap), cache="manual").pool()
    with pool.register_range(FAKE + offset, 30 * granule, granule=granule) as registration:
        for first in range(FAKE + offset, FAKE + offset + 30 * granule, granule):
            assert any(
                each.address <= first <= each.address + each.nbytes - granule
                for each in registration.segments
            )


def test_a_granule_that_cannot_be_kept_whole_is_refused(start):
    sim = simulated(max_region_bytes=2 * PAGE)
    with pytest.raises(mpool.RegistrationError, match="no place to split"):
        start(sim).pool().register_range(FAKE, 9 * PAGE, granule=3 * PAGE)
    assert sim.live == []


@pytest.fixture
def strict():
    return simulated(overlap=False)  # It counts an overlap as a violation.


def test_without_overlap_held_regions_are_used_and_idle_ones_removed(start, strict):
    #   0 1 2 3 4 5 6 7 8 9
    #       [held]  [idle-]
    #   [-----request-]
    pool = start(strict, cache="manual").pool()
    touch(pool, FAKE + 6 * PAGE, 4 * PAGE)
    with (
        pool.register_range(FAKE + 2 * PAGE, 3 * PAGE) as held,
        pool.register_range(FAKE, 8 * PAGE) as around,
    ):
        assert in_pages(around) == [(0, 2), (2, 3), (5, 3)] and around.segments[1].key == held.key
        assert len(strict.live) == 3


@pytest.mark.parametrize(
    ("held", "asked"),
    [
        ({"access": Access.REMOTE_READ}, {}),
        ({"cache": "off"}, {}),
        ({}, {"cache": "off"}),
        ({}, {"granule": 2 * PAGE}),
    ],
)
def test_without_overlap_a_conflict_raises_and_changes_nothing(start, strict, held, asked):
    pool = start(strict, cache="manual").pool()
    with pool.register_range(FAKE, PAGE, **held) as holder:
        with pytest.raises(mpool.RegistrationError, match="forbids overlap") as raised:
            pool.register_range(FAKE, 4 * PAGE, **asked)
        assert raised.value.status == errno.EBUSY and [region.key for region in strict.live] == [holder.key]


@pytest.mark.parametrize("released", [True, False])
def test_without_overlap_the_old_region_goes_before_new_memory_is_pinned(
    start, strict, pages, monitor, released
):
    pool, address = start(strict).pool(), pages(2)
    old = pool.register_range(address, 2 * PAGE)
    if released:
        old.release()
    map_pages(2, at=address)
    with pool.register_range(address, 2 * PAGE) as new:
        assert [call.name for call in strict.calls[1:]] == ["register", "deregister", "register"]
        if not released:
            with pytest.raises(mpool.RegistrationError, match="revoked"):
                _ = old.key
            old.release()
        assert [region.key for region in strict.live] == [new.key]


def test_without_overlap_a_holder_of_intact_bytes_keeps_its_key(start, strict, pages, monitor):
    pool, address = start(strict).pool(), pages(2)
    touch(pool, address, 2 * PAGE)
    with pool.register_range(address, PAGE) as holder:
        map_pages(1, at=address + PAGE)
        with pytest.raises(mpool.RegistrationError, match="own bytes are intact"):
            pool.register_range(address + PAGE, PAGE)
        assert [region.key for region in strict.live] == [holder.key]
    assert not touch(pool, address + PAGE, PAGE)


def test_a_device_without_overlap_belongs_to_one_runtime_at_a_time(start, strict):
    first = start(strict)
    with pytest.raises(mpool.MpoolError, match="one runtime at a time"):
        start(strict)
    touch(first.pool(), FAKE, 1)
    first.finalize()
    start(strict)


def test_byte_aligned_regions_can_share_a_page(start):
    sim = simulated(alignment=1, overlap=False)
    pool = start(sim, cache="manual").pool()
    ranges = list(itertools.pairwise(range(FAKE, FAKE + 500, 100)))
    assert [touch(pool, low, high - low) for low, high in ranges * 2] == [False] * 4 + [True] * 4
    assert [(region.address, region.nbytes) for region in sim.live] == [(low, 100) for low, _ in ranges]


@pytest.mark.parametrize("mode", ["held", "manual"])
def test_without_overlap_the_unheld_rest_of_an_unwatched_region_is_not_served(start, strict, pages, mode):
    pool, address = start(strict).pool(), pages(4)
    with (
        pool.register_range(address, 4 * PAGE, cache=mode) as whole,
        pool.register_range(address, 1, cache=mode),
    ):
        whole.release()
        map_pages(1, at=address + 2 * PAGE)
        assert touch(pool, address + 8, 8)
        with pytest.raises(mpool.RegistrationError, match="may be stale"):
            pool.register_range(address + 2 * PAGE, 1)


@pytest.mark.parametrize("overlap", [True, False])
def test_a_held_view_vouches_for_its_whole_base(start, overlap):
    sim = simulated(overlap=overlap)
    pool, base = start(sim, cache="held").pool(), memoryview(mmap.mmap(-1, 4 * PAGE))
    with pool.register(base) as whole, pool.register(base[:1]):
        whole.release()
        with pool.register(base[PAGE:]):
            assert sim.registers == 1


def test_pages_that_only_alignment_brought_in_are_not_trusted(start, pages):
    sim = simulated(alignment=16 * PAGE)
    pool, address = start(sim, cache="held").pool(), (pages(32) + 16 * PAGE) & -16 * PAGE
    with pool.register_range(address, 100):
        assert touch(pool, address + 200, 1) and not touch(pool, address + PAGE, 1)
