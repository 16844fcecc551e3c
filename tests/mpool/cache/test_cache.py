"""Requests, options, failures and threads. Staleness, limits and overlap have files of their own."""

import errno
import gc
import inspect
import threading
import weakref

import numpy
import pytest

import btl
import mpool
from btl import Access
from memory import FAKE, calls_of, counting, simulated, touch
from mpool._native.layout import Node
from support import PAGE, MiB


def test_the_same_range_twice_is_one_region(start, sim):
    pool = start(sim, cache="held").pool()
    with pool.register_range(FAKE + 10, PAGE) as first, pool.register_range(FAKE + 20, 30) as second:
        assert (second.address, second.nbytes) == (FAKE + 20, 30)
        assert first.segments == second.segments == ((FAKE, 2 * PAGE, first.key),)
    assert (sim.registers, sim.deregisters, pool.stats()["hits"], pool.stats().misses) == (1, 1, 1, 1)


def test_off_has_a_region_of_its_own_which_release_revokes(start, sim):
    pool = start(sim, cache="manual").pool()
    with pool.register_range(FAKE, PAGE) as shared:
        with pool.register_range(FAKE, PAGE, cache="off") as own:
            assert own.key != shared.key
        assert [region.key for region in sim.live] == [shared.key]
    pool.flush()
    with pool.register_range(FAKE, PAGE, cache="off"):
        assert not touch(pool, FAKE, PAGE)


def test_a_hit_has_at_least_the_access_asked_for(start, sim):
    pool = start(sim, cache="manual").pool()
    asked = [Access.REMOTE_READ, Access.NONE, Access.REMOTE_WRITE, Access.REMOTE_READ, Access.ALL]
    assert [touch(pool, FAKE, PAGE, access=access) for access in asked] == [False, True, False, True, False]
    assert [region.access for region in sim.live] == [Access.ALL]


def test_an_upgrade_leaves_a_holder_its_key(start, sim):
    pool = start(sim, cache="manual").pool()
    with pool.register_range(FAKE, PAGE, access=Access.REMOTE_READ) as reader:
        touch(pool, FAKE, PAGE)
        assert reader.key in [region.key for region in sim.live]
    assert [region.access for region in sim.live] == [Access.ALL]


def test_default_access_is_what_buffer_and_device_allow(start):
    sim = simulated(access=Access.LOCAL_WRITE | Access.REMOTE_READ)
    pool = start(sim, cache="off").pool()
    with pool.register(b"read-only"), pool.register(bytearray(1)):
        assert [region.access for region in sim.live] == [Access.REMOTE_READ, pool.device.access]
    with pytest.raises(mpool.RegistrationError, match="read-only"):
        pool.register(b"read-only", access=Access.LOCAL_WRITE)
    with pytest.raises(mpool.RegistrationError, match=r"supports LOCAL_WRITE\|REMOTE_READ, but REMOTE_WRITE"):
        pool.register(bytearray(1), access=Access.REMOTE_WRITE)


def test_each_memory_has_its_own_addresses(start):
    sim = simulated(memory=("host", "cuda"))
    pool, high = start(sim, cache="manual").pool(), 0xFFFF_8000_0000_0000
    places = [(FAKE, "host"), (FAKE, "cuda:0"), (FAKE, "cuda:1"), (high, "cuda:1")]
    assert [touch(pool, address, PAGE, memory=memory) for address, memory in places * 2] == [False] * 4 + [
        True
    ] * 4
    assert [(region.address, region.memory) for region in sim.live] == places
    with pool.register_many([high], PAGE, memory="cuda:1") as batch:
        assert batch.segments[0][0].address == high
    pool.invalidate(FAKE, 1, memory="cuda:0")
    assert len(sim.live) == 3
    with pool.register_range(high + PAGE, 1, memory="cuda:1", cache="auto") as registration:
        assert registration.address == high + PAGE
    assert len(sim.live) == 3, "device memory cannot be watched"


def test_memory_that_the_device_cannot_take_is_refused(start):
    runtime = start(simulated("host"), simulated("gpu", memory="cuda"))
    with pytest.raises(mpool.RegistrationError, match="supports host memory, but cuda:0 was requested"):
        runtime.pool("host:0").register_range(FAKE, 1, memory="cuda:0")
    with pytest.raises(mpool.RegistrationError, match="supports cuda memory, but host"):
        runtime.pool("gpu:0").register(b"x")
    with runtime.alloc(1) as block:
        assert list(block.keys) == ["host:0"]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((FAKE, 0), {}, ValueError, "at least one byte"),
        ((FAKE, -1), {}, ValueError, "at least one byte"),
        ((-PAGE, 1), {}, ValueError, "overflow"),
        ((2**64 - PAGE, 2 * PAGE), {}, ValueError, "overflow"),
        ((FAKE, 2**70), {}, ValueError, "overflow"),
        ((FAKE, 1.0), {}, TypeError, "nbytes must be an integer"),
        ((FAKE, True), {}, TypeError, "nbytes must be an integer"),
        ((FAKE, 1), {"cache": "always"}, ValueError, "auto, owner, held, manual or off"),
        ((FAKE, 1), {"access": 16}, ValueError, "btl.Access"),
        ((FAKE, 1), {"granule": 0}, ValueError, "granule"),
        ((FAKE, 1), {"memory": "gpu"}, ValueError, "cuda:N"),
        ((FAKE, 1), {"colour": 1}, TypeError, "colour"),
    ],
)
def test_bad_requests_never_reach_the_device(start, sim, arguments, options, error, words):
    with pytest.raises(error, match=words):
        start(sim).pool().register_range(*arguments, **options)
    assert calls_of(sim, "register") == []


@pytest.mark.parametrize(
    "key", [None, 0, -1, 2**64 - 1, 2**64, "text", btl.Key(1, 2**63, 3), btl.Key(-1, 0, 0), (1, 2, 3)]
)
def test_any_key_comes_back_as_it_was(start, key):
    returned = []
    with (
        start(btl.from_functions("t", lambda request: key, returned.append), cache="held")
        .pool()
        .register(b"x") as held
    ):
        assert held.key == key and type(held.key) is type(key)
    assert returned == [key]


def test_a_key_object_lives_exactly_as_long_as_its_region(start):
    pool = start(
        btl.from_functions("t", lambda request: numpy.empty(1), lambda key: None), cache="held"
    ).pool()
    with pool.register(b"x") as registration:
        key = weakref.ref(registration.key)
        assert key() is registration.key
    assert key() is None


def test_a_status_is_raised_at_once_and_nothing_is_cached_or_evicted(start):
    statuses = iter([0, 719, 0])
    component = btl.from_status_functions(
        "cuda", lambda address, nbytes: next(statuses), lambda address: 0, exhausted=[2]
    )
    pool = start(component, cache="manual").pool()
    touch(pool, FAKE, PAGE)
    with pytest.raises(mpool.RegistrationError, match="719") as raised:
        pool.register_range(FAKE + PAGE, PAGE)
    assert (raised.value.status, type(raised.value), pool.stats().regions) == (
        719,
        mpool.RegistrationError,
        1,
    )
    assert not touch(pool, FAKE + PAGE, PAGE)


def test_a_second_release_raises_and_takes_nobody_elses_hold(start, sim):
    runtime = start(sim, cache="held")
    with runtime.pool().register_range(FAKE, 1), runtime.pool().register_range(FAKE, 1) as registration:
        registration.release()
        with pytest.raises(
            mpool.InvalidReleaseError, match=r"(?s)already released.*test_cache.py.*registered at"
        ):
            registration.release()
        with pytest.raises(mpool.InvalidReleaseError, match="was released"):
            _ = registration.key
        assert len(sim.live) == 1
    assert [error.kind for error in runtime.finalize().errors] == ["invalid-release"]


def test_a_dropped_registration_stays_pinned_with_its_buffer(start, sim):
    runtime, array = start(sim), numpy.ones(100, "uint8")
    alive = weakref.ref(array)
    runtime.pool().register(array)
    del array
    gc.collect()
    assert alive() is not None and len(sim.live) == 1
    assert [(leak.kind, leak.nbytes) for leak in runtime.finalize().leaks] == [("definite", 100)]
    assert alive() is None


def test_an_owner_is_kept_until_after_the_deregister(start, sim):
    pool, owner, seen = start(sim, cache="held").pool(), numpy.ones(1), []
    alive, registration = weakref.ref(owner), pool.register_range(FAKE, 1, owner=owner)
    del owner
    sim.before_call = lambda call: seen.append(alive() is not None)
    registration.release()
    assert seen == [True] and alive() is None


def test_a_loop_that_never_releases_is_one_record(start, sim):
    runtime, array = start(sim), numpy.ones(10, "uint8")
    for _ in range(3000):
        line, _ = inspect.currentframe().f_lineno, runtime.pool().register(array).nbytes
    [leak] = runtime.finalize().leaks
    assert (leak.blocks, leak.nbytes, leak.stack[0].line, len(leak.stack)) == (3000, 30000, line, 1)


def test_on_deregister_comes_before_anything_takes_the_place(start, sim):
    pool, seen = start(sim, cache="manual").pool(), []
    pool.on_deregister(lambda segment: seen.append((segment, sim.registers, sim.deregisters)))
    with pool.register_range(FAKE, PAGE) as registration:
        segment = registration.segments[0]
    touch(pool, FAKE, 2 * PAGE)
    assert seen == [(segment, 1, 0)]


def test_a_failing_callback_is_reported_and_the_deregister_still_happens(start, sim):
    runtime = start(sim, cache="held")
    runtime.pool().on_deregister(lambda segment: 1 / 0)
    touch(runtime.pool(), FAKE, 1)
    assert sim.deregisters == 1 and "on_deregister callback" in runtime.finalize().errors[0].message


def test_invalidate_and_flush(start, sim):
    pool = start(sim, cache="manual").pool()
    for page in range(3):
        touch(pool, FAKE + page * PAGE, PAGE)
    with pool.register_range(FAKE, PAGE), pool.register_range(FAKE + 9 * PAGE, PAGE):
        pool.invalidate(FAKE + PAGE - 1, 2)
        assert (pool.stats().invalidations, sim.deregisters) == (2, 1)
        pool.flush()
        assert sorted(region.address for region in sim.live) == [FAKE, FAKE + 9 * PAGE]
    assert [region.address for region in sim.live] == [FAKE + 9 * PAGE] and pool.stats().evictions == 0


def test_a_batch_mixes_hits_and_misses(start, sim):
    runtime = start(sim, cache="manual")
    pool, addresses = runtime.pool(), FAKE + 2 * PAGE * numpy.array([0, 1, 2, 1], "uint64")
    with pool.register_range(FAKE, PAGE) as single, pool.register_many(addresses, [PAGE] * 4) as batch:
        assert batch.keys == [single.key, *(region.key for region in sim.live[1:]), sim.live[1].key]
        assert (len(batch), pool.stats().hits, pool.stats().misses) == (4, 2, 3)
    with pool.register_many([], []) as empty:
        assert empty.keys == []
    pool.flush()
    assert sim.live == []
    pool.register_many(addresses, 100)
    assert [(leak.kind, leak.nbytes, leak.blocks) for leak in runtime.finalize().leaks] == [
        ("definite", 400, 4)
    ]


def test_a_batch_is_all_or_nothing(start, sim):
    runtime = start(sim, cache="manual")
    pool = runtime.pool()
    touch(pool, FAKE, PAGE)
    sim.fail("0", "register", "EIO", nth=3)
    with pytest.raises(mpool.RegistrationError):
        pool.register_many(FAKE + 2 * PAGE * numpy.arange(5), PAGE)
    assert [region.address for region in sim.live] == [FAKE]
    pool.flush()
    for addresses, sizes, error in [
        ([FAKE, FAKE], [1, 0], "range 1"),
        ([FAKE], [1, 2], "equally long"),
        ([1.5], 1, "integers"),
    ]:
        with pytest.raises((ValueError, TypeError), match=error):
            pool.register_many(addresses, sizes)
    assert sim.live == [] and runtime.finalize().ok


def test_a_block_over_several_pools_is_all_or_nothing(start):
    first, second = simulated("first"), simulated("second")
    runtime = start(first, second)
    second.fail("0", "register", "EIO")
    with pytest.raises(mpool.RegistrationError) as raised:
        runtime.alloc(MiB)
    assert (raised.value.status, first.live, runtime.stats().reserved_bytes) == (errno.EIO, [], 0)


def run_threads(count, work):
    threads = [threading.Thread(target=work, args=[index]) for index in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("level", ["caller", "serialized"])
def test_one_call_at_a_time_even_across_runtimes(start, level):
    sim = simulated(threading=level)  # It counts calls that overlap as violations.
    pools = [start(sim, cache="held").pool() for _ in range(2)]
    sim.before_call = lambda call: threading.Event().wait(0.0002)
    run_threads(4, lambda index: [touch(pools[index % 2], FAKE + index * PAGE, 1) for _ in range(20)])
    assert sim.registers == sim.deregisters == 80


def test_threads_that_miss_together_share_one_region(start, sim):
    pool = start(sim, cache="manual").pool()
    sim.before_call = lambda call: threading.Event().wait(0.02)
    run_threads(4, lambda index: touch(pool, FAKE, 1))
    assert sim.registers == 1


def test_a_concurrent_device_is_called_concurrently(start):
    barrier = threading.Barrier(3, timeout=20)
    pool = start(
        btl.from_functions("t", lambda request: barrier.wait(), id, threading="concurrent"), cache="manual"
    ).pool()
    run_threads(3, lambda index: touch(pool, FAKE + index * PAGE, 1))
    assert pool.stats().regions == 3


def test_a_transport_may_wait_for_a_thread_that_releases(start, sim):
    pool = start(sim, cache="held").pool()
    other = pool.register_range(FAKE, 1)
    sim.before_call = lambda call: call.name == "register" and run_threads(1, lambda _: other.release())
    with pool.register_range(FAKE + PAGE, 1):
        assert len(sim.live) == 1


def test_fast_methods_keep_their_signatures(start):
    pool = start(counting()).pool()
    assert list(inspect.signature(pool.register).parameters) == [
        "obj",
        "access",
        "cache",
        "permanent",
        "whole",
        "granule",
        "label",
    ]
    assert "Registers a buffer" in pool.register.__doc__
    with pool.register(obj=b"by keyword"), pytest.raises(TypeError):
        pool.register()


@pytest.mark.parametrize("kind", [numpy.int64, numpy.uint64])
def test_numpy_integers_are_addresses_and_sizes_and_booleans_are_not(start, sim, kind):
    pool = start(sim, cache="manual").pool()
    for _ in range(2):
        with pool.register_range(kind(FAKE + 1), kind(10)) as registration, pool.alloc(kind(10)) as block:
            assert (registration.address, registration.nbytes, block.nbytes) == (FAKE + 1, 10, 10)
    assert (pool.stats().misses, pool.stats().hits) == (1, 1)
    for wrong in (True, 1.0, numpy.float64(1), "1"):
        with pytest.raises(TypeError, match="nbytes must be an integer"):
            pool.register_range(kind(FAKE), wrong)
    with pytest.raises(ValueError, match="at least one byte"):
        pool.register_range(kind(FAKE), kind(0))


@pytest.mark.parametrize("stride", [1, 29, 200, 610, 1024])
def test_the_index_stays_shallow_when_pages_are_registered_in_strides(start, stride):
    """As when a KV cache fills its layers in turn. A search without the lock gives up below 200 levels."""
    transport = btl.from_functions("nothing", lambda request: 1, lambda key: None)
    pool = start(transport, cache="manual", max_idle_bytes=None).pool()
    addresses = FAKE + 2 * PAGE * numpy.arange(10_000 // stride * stride)
    pool.register_many(addresses.reshape(stride, -1).T.ravel(), PAGE).release()
    nodes = (Node * (1 << 24)).from_address(pool._cache.tables.header.nodes)
    level, depth = [pool._cache.table.root], 0
    while level:
        level = [child for index in level for child in (nodes[index].left, nodes[index].right) if child]
        depth += 1
    assert 13 < depth < 50
