"""mpool.h, from ctypes, C and Numba."""

import ctypes
import errno
import gc
import threading

import pytest

import btl
import leakcheck
import mpool
from memory import FAKE, CApi, counting, map_pages, simulated, touch
from support import PAGE, TESTS, compile_c

HIT_ONLY = 1 << 16


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    output = tmp_path_factory.mktemp("caller") / "caller.so"
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{mpool.get_include()}"]
    return compile_c(TESTS / "mpool/api/c_caller.c", output, *flags)


def test_a_miss_registers_and_python_shares_the_region(start, sim):
    pool = start(sim, cache="held").pool()
    api = CApi(pool)
    assert api.acquire(FAKE + 5, 10, HIT_ONLY) == -errno.EWOULDBLOCK
    ticket = api.acquire(FAKE + 5, 10)
    with pool.register_range(FAKE, PAGE) as registration:
        assert api.region == (FAKE, PAGE, *registration.key)
    assert api.release(ticket) == 0
    assert (sim.live, pool.stats().hits, pool.stats().misses) == ([], 1, 1)


@pytest.mark.parametrize("holders", [1, 2, 3])
def test_a_ticket_works_once(start, sim, holders):
    runtime = start(sim, cache="manual")
    api = CApi(runtime.pool())
    touch(runtime.pool(), FAKE, PAGE)
    spent = [api.acquire(FAKE, 1) for _ in range(holders)]
    assert [api.release(ticket) for ticket in spent] == [0] * holders
    fresh = [api.acquire(FAKE, 1) for _ in range(holders)]
    other_pool = CApi(start(simulated("other")).pool())
    assert {*map(api.release, [*spent, 0, -1, 1, 2**62 + 4]), *map(other_pool.release, fresh)} == {
        -errno.EINVAL
    }
    runtime.pool().flush()
    assert len(sim.live) == 1 and [api.release(ticket) for ticket in fresh] == [0] * holders
    assert runtime.finalize().ok


def test_errors(start):
    capped = simulated(max_region_bytes=PAGE)
    api = CApi(start(capped, cache="manual").pool())
    capped.fail("0", "register", "EPERM")
    requests = [(FAKE, 0), (2**64 - 1, 2), (FAKE, 1, 1 << 20), (FAKE, 2 * PAGE), (FAKE, 1)]
    assert [-api.acquire(*request) for request in requests] == [*[errno.EINVAL] * 3, errno.E2BIG, errno.EPERM]
    pool = start(btl.from_functions("objects", lambda request: "key", id), cache="manual").pool()
    assert CApi(pool).acquire(FAKE, 1) == -errno.ENOTSUP and pool.stats().regions == 0
    touch(pool, FAKE, 1)
    assert CApi(pool).acquire(FAKE, 1, HIT_ONLY) == -errno.ENOTSUP


def test_an_integer_key_fills_all_three_fields(start):
    api = CApi(start(counting(), cache="manual").pool())
    api.release(api.acquire(FAKE, 1))
    assert api.region[2:] == (1, 1, 1)


def test_a_hit_is_never_stale(start, sim, pages, monitor):
    api, address = CApi(start(sim).pool()), pages(1)
    for drop in (lambda: map_pages(1, at=address), lambda: api.invalidate(address, 1)):
        api.release(api.acquire(address, 1))
        assert api.release(api.acquire(address, 1, HIT_ONLY)) == 0
        drop()
        assert api.acquire(address, 1, HIT_ONLY) == -errno.EWOULDBLOCK


def test_the_table_outlives_its_pool():
    runtime = mpool.Runtime([counting()], cache="manual")
    api = CApi(runtime.pool())
    tickets = [api.acquire(FAKE, 1) for _ in range(3)]
    runtime.unload("counting")
    assert {api.release(ticket) for ticket in tickets} == {-errno.ENODEV}
    assert runtime.finalize().ok
    del runtime
    gc.collect()
    assert {api.acquire(FAKE, 1), api.release(tickets[1]), api.invalidate(FAKE, 1)} == {-errno.ENODEV}


def test_tickets_that_are_never_released_are_leaks(start, sim):
    runtime = start(sim, cache="manual")
    api = CApi(runtime.pool())
    touch(runtime.pool(), FAKE, PAGE)
    released = api.acquire(FAKE, PAGE)
    assert sum(leak.blocks for leak in leakcheck.snapshot().leaks if "acquire" in leak.stack[0].function) == 1
    assert api.release(released) == 0
    api.acquire(FAKE, PAGE), api.acquire(FAKE, PAGE)
    [leak] = runtime.finalize().leaks
    assert (leak.kind, leak.blocks, leak.stack[0].function) == ("possible", 2, "mpool_cache.acquire")


def test_a_ticket_keeps_a_freed_block_from_reuse(start, sim):
    pool = start(sim).pool()
    api, block = CApi(pool), pool.alloc(64)
    address = block.address
    ticket = api.acquire(address, 64, HIT_ONLY)
    block.free()
    with pool.alloc(64) as other:
        assert other.address != address
    api.release(ticket)
    with pool.alloc(64) as other:
        assert other.address == address


def test_hits_on_threads_need_no_gil_and_are_all_counted(program, caller, monitor):
    program("hits_on_c_threads", caller)


def test_eviction_and_unload_race_with_c_threads(start, caller):
    sim = simulated(max_calls=0)
    runtime = start(sim, cache="manual", max_idle_bytes=PAGE)
    pool, hammer = runtime.pool(), ctypes.CDLL(caller).hammer_on_threads
    thread = threading.Thread(
        target=hammer, args=[ctypes.c_size_t(pool.c_api), ctypes.c_size_t(FAKE), 1_000_000]
    )
    thread.start()
    for round in range(600):
        touch(pool, FAKE + round % 2 * PAGE, 1)
        pool.invalidate(FAKE, 1) if round % 7 == 0 else None
    runtime.unload("sim")
    thread.join()
    assert runtime.finalize().ok and runtime._state.idle_budget.table.idle_bytes == 0


def test_from_njit(program):
    program("from_njit")


def test_a_ticket_from_before_a_reload_is_refused(start, sim):
    runtime = start(sim, cache="held")
    old = CApi(runtime.pool()).acquire(FAKE, 1)
    runtime.unload("sim")
    runtime.load(sim)
    with runtime.pool().register_range(FAKE, 1):
        assert CApi(runtime.pool()).release(old) == -errno.EINVAL and len(sim.live) == 1


def test_a_pool_that_is_gone_hands_on_its_hit_counters():
    used = set()
    for _ in range(6):
        with mpool.Runtime([counting()], cache="manual") as runtime:
            api = CApi(runtime.pool())
            for _ in range(3):
                api.release(api.acquire(FAKE, PAGE))
            assert runtime.stats().hits == 2
            used.add(runtime.pool()._cache.table.hit_counters)
        gc.collect()
    assert len(used) < 6


@pytest.mark.parametrize("where", ["miss", "release", "free"])
@pytest.mark.parametrize(
    ("name", "raised"), [("SIGINT", "KeyboardInterrupt()"), ("SIGTERM", "SystemExit(7)")]
)
def test_a_signal_inside_a_call_that_cannot_raise_is_delivered_after_it(program, where, name, raised):
    assert program("signal_in_a_c_call", where, name).stdout == f"{raised}\n"
