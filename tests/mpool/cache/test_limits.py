"""Limits, eviction and retry."""

import errno

import pytest

import mpool
from memory import FAKE, calls_of, counting, simulated, touch
from support import PAGE, TESTS, MiB

PROGRAMS = TESTS / "mpool/programs"


def page(number):
    return FAKE + 2 * number * PAGE


def live_pages(sim):
    return sorted((region.address - FAKE) // (2 * PAGE) for region in sim.live)


@pytest.mark.parametrize(
    ("traits", "settings"),
    [
        ({}, {"max_regions": 3}),
        ({}, {"max_bytes": 3 * PAGE}),
        ({}, {"max_idle_bytes": 3 * PAGE}),
        ({"max_regions": 3}, {}),
        ({"capacity_bytes": 3 * PAGE}, {}),
    ],
)
def test_the_least_recently_used_region_goes(start, traits, settings):
    sim = simulated(**traits)
    pool = start(sim, cache="manual", **settings).pool()
    for number in (0, 1, 2, 1, 0, 3, 4):
        touch(pool, page(number), PAGE)
    assert (live_pages(sim), pool.stats().evictions) == ([0, 3, 4], 2)


def test_a_held_region_is_never_evicted(start, sim):
    pool = start(sim, cache="manual", max_regions=1).pool()
    touch(pool, page(0), PAGE)
    with pool.register_range(page(0), PAGE) as held:
        with pytest.raises(
            mpool.LimitError, match=r"max_regions is 1.*held by 1 registration .*test_limits.py:\d+"
        ):
            pool.register_range(page(1), PAGE)
        assert [region.key for region in sim.live] == [held.key]
    touch(pool, page(1), PAGE)
    assert live_pages(sim) == [1]


def test_a_request_that_can_never_fit_evicts_nothing(start, sim):
    pool = start(sim, cache="manual", max_bytes="1 MiB").pool()
    touch(pool, FAKE, PAGE)
    with pytest.raises(mpool.LimitError, match="cannot pin 2 MiB more: max_bytes is 1 MiB"):
        pool.register_range(FAKE + MiB, 2 * MiB)
    assert len(sim.live) == 1


@pytest.mark.parametrize("number", [errno.ENOMEM, errno.EAGAIN, errno.ENOSPC])
def test_exhaustion_evicts_from_any_pool_of_the_process(start, number):
    theirs, ours = simulated("theirs"), simulated("ours")
    touch(start(theirs, cache="manual").pool(), FAKE, PAGE)
    ours.fail("0", "register", number)
    touch(start(ours, cache="manual").pool(), FAKE, PAGE)
    assert (len(theirs.live), len(ours.live), len(calls_of(ours, "register"))) == (0, 1, 2)


def test_exhaustion_takes_spare_chunks_too(start):
    runtime = start(simulated(capacity_bytes=MiB), cache="manual")
    runtime.alloc(MiB).free()
    touch(runtime.pool(), FAKE, MiB)
    assert runtime.stats().reserved_bytes == 0
    runtime.alloc(MiB).free()


def test_a_devices_count_holds_across_runtimes(start):
    live = set()
    component = counting(max_regions=2)
    component.register = lambda request: live.add(request.address) or request.address
    component.deregister = live.remove
    pools = [start(component, cache="manual").pool() for _ in range(2)]
    for number in range(6):
        touch(pools[number // 2 % 2], page(number), PAGE)
        assert len(live) <= 2


def test_the_memlock_limit_is_named_with_who_holds_the_most(program, uring):
    source = PROGRAMS / "over_the_memlock_limit.py"
    line = 1 + source.read_text().partition("# The largest.")[0].count("\n")
    assert program(source.stem).stdout == (
        "uring:0 cannot pin 4 MiB more: RLIMIT_MEMLOCK is 8 MiB, and 6 MiB is held by 3 registrations "
        f"(the call site with the most: 1 registration, in total 4 MiB at {source.name}:{line}). "
        "Release some, or raise the limit with `ulimit -l`.\n"
    )


def test_an_unused_pool_gives_way_in_the_idle_budget(start):
    old, busy = simulated("old"), simulated("busy")
    runtime = start(old, busy, cache="manual", max_idle_bytes=PAGE)
    touch(runtime.pool("old:0"), FAKE, PAGE)
    assert [touch(runtime.pool("busy:0"), FAKE, PAGE) for _ in range(2)] == [False, True] and old.live == []


def test_a_request_larger_than_the_whole_limit_is_not_told_to_release_some(start, sim):
    with pytest.raises(mpool.LimitError, match="Register it in smaller parts, or raise max_bytes"):
        start(sim, max_bytes=PAGE, cache="manual").pool().register_range(FAKE, 2 * PAGE)


def test_the_advice_on_mlock_names_only_what_helps_there(start, pages, caplog):
    pool, address = start("mlock", monitor="off").pool(), pages(1)
    for _ in range(40):
        pool.register_range(address, 1).release()
    (advice,) = caplog.messages
    assert 'cache="owner"' in advice and "owner=" in advice and "manual" not in advice
