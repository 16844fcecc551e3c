"""A heap at its budget: refusals, batches, labels and options."""

import ctypes
import gc
import sys
import threading

import numpy
import pytest

import btl
import mpool
from memory import counting, simulated
from support import PAGE, KiB, MiB


def python_calls(work):
    """How many Python functions run inside `work`."""
    calls = []
    gc.disable()  # A collection would run other tests' finalizers and callbacks.
    sys.setprofile(lambda frame, event, argument: calls.append(frame) if event == "call" else None)
    try:
        work()
    finally:
        sys.setprofile(None)
        gc.enable()
    return len(calls) - 1


def fill(heap, nbytes):
    return list(iter(lambda: heap.try_alloc(nbytes), None))


@pytest.mark.parametrize("checking", [False, True])
@pytest.mark.parametrize("reserved", [0, 16 * MiB, 64 * MiB])
@pytest.mark.parametrize("nbytes", [8 * MiB, 64 * MiB, 192 * KiB, 4 * KiB])
def test_a_budget_holds_what_it_says(start, checking, reserved, nbytes):
    pool = start(counting(), pool_max_bytes=64 * MiB, checking=checking, quarantine_bytes=MiB).pool()
    pool.reserve(reserved)
    for _ in range(2):
        blocks = fill(pool, nbytes)
        assert len(blocks) == 64 * MiB // nbytes
        pool.free_many(blocks)
    assert pool.stats().peak_registered_bytes <= 64 * MiB


@pytest.mark.parametrize("checking", [False, True])
def test_so_does_a_pools_limit(start, checking):
    pool = start(counting(), max_bytes=64 * MiB, checking=checking).pool()
    assert len(fill(pool, 8 * MiB)) == 8


def test_an_overrun_under_a_budget_is_seen_in_what_the_block_leaves_over(start, sim):
    runtime = start(sim, pool_max_bytes=MiB, checking=True)
    with runtime.alloc(100) as block, runtime.alloc(MiB // 2 - 1) as large:
        ctypes.memset(block.address + 100, 0, 4)
        ctypes.memset(large.address + large.nbytes, 0, 1)
    assert sorted(error.message for error in runtime.finalize().errors) == [
        "Invalid write of size 1",
        "Invalid write of size 4",
    ]


def test_a_reserve_stays_if_giving_it_up_would_not_help(start, sim):
    pool = start(sim, pool_max_bytes=4 * MiB).pool()
    with pool.alloc(2 * MiB):
        pool.reserve(MiB)
        assert pool.try_alloc(3 * MiB) is None and pool.stats().reserved_bytes == 3 * MiB


def test_a_reserve_gives_way_at_a_devices_limit(start):
    runtime = start(simulated(capacity_bytes=4 * MiB), pool_reserve_bytes=3 * MiB, pool_chunk_bytes=2 * MiB)
    with runtime.pool().alloc(PAGE * 8):
        assert runtime.stats().reserved_bytes > 3 * MiB  # A smaller chunk would do.
        runtime.pool().register(numpy.empty(2 * MiB, "uint8")).release()


def test_a_refusal_looks_at_no_block_and_names_a_call_sites_total(start):
    work = []
    for count in (200, 20_000):
        pool = start(counting(), pool_max_bytes=count << 16).pool()
        pool.reserve(count << 16)
        blocks = pool.alloc_many([1 << 16] * (count - 1))
        blocks.append(pool.alloc(1 << 16))

        def refused(pool=pool, count=count):
            words = (
                rf"{count:,} blocks \(the call site with the most: {count - 1:,} blocks, in total .* at test_"
            )
            with pytest.raises(mpool.LimitError) as error:
                pool.alloc(1 << 16)
            return error, words

        error, words = refused()
        assert error.match(words)
        work.append(python_calls(refused))
        attempt = lambda pool=pool: pool.try_alloc(1 << 16)  # noqa: E731
        assert min(python_calls(attempt) for _ in range(2)) == 0 and attempt() is None
        pool.free_many(blocks)
    assert work[0] == work[1]


@pytest.mark.parametrize("checking", [False, True])
@pytest.mark.parametrize("way", ["free", "view", "raw range", "other size", "small"])
def test_a_refusal_is_not_remembered_once_there_is_room(start, sim, way, checking):
    pool = start(sim, pool_max_bytes=4 * MiB, checking=checking).pool()
    blocks = fill(pool, 256 * KiB)
    view = blocks[0].view() if way == "view" else None
    raw = [pool.register_range(block.address, 8) for block in blocks] if way == "raw range" else []
    assert pool.try_alloc(256 * KiB) is None
    pool.free_many(blocks if way in ("raw range", "other size") else blocks[:1])
    if way in ("view", "raw range"):
        assert pool.try_alloc(256 * KiB) is None
    del view
    for registration in raw:
        registration.release()
    assert pool.try_alloc({"other size": 4 * MiB, "small": 1}.get(way, 256 * KiB)) is not None


def test_try_alloc_hides_only_limits(start):
    sim = simulated(capacity_bytes=MiB)
    pool = start(sim).pool()
    assert pool.try_alloc(2 * MiB) is None
    with pytest.raises(ValueError, match="from 1 byte"):
        pool.try_alloc(0)
    sim.fail("0", "register", "EIO")
    with pytest.raises(mpool.RegistrationError):
        pool.try_alloc(1)


@pytest.mark.parametrize("checking", [False, True])
@pytest.mark.parametrize(
    ("sizes", "error"),
    [
        ([256 * KiB] * 4, mpool.LimitError),
        ([2 * MiB], mpool.LimitError),
        ([1, 0], ValueError),
        ([1, True], TypeError),
    ],
)
def test_alloc_many_is_all_or_nothing(start, sim, checking, sizes, error):
    runtime = start(sim, pool_max_bytes=MiB, checking=checking)
    with runtime.alloc(256 * KiB):
        with pytest.raises(error):
            runtime.alloc_many(sizes)
        blocks = runtime.alloc_many(numpy.full(3, 256 * KiB))
        assert runtime.stats().blocks == 4 and runtime.alloc_many([]) == []
        runtime.free_many(block for block in blocks)
    assert runtime.finalize().ok


def test_alloc_many_holds_nothing_while_it_waits(start, sim):
    pool = start(sim, pool_max_bytes=MiB).pool()
    pool.reserve(MiB)

    def work():
        for _ in range(20):
            pool.free_many(pool.alloc_many([256 * KiB] * 3, timeout=20))

    threads = [threading.Thread(target=work) for _ in range(3)]
    with pool.alloc(512 * KiB):
        for thread in threads:
            thread.start()
        pool.alloc(512 * KiB, timeout=20).free()
    for thread in threads:
        thread.join()
    assert pool.stats().blocks == 0


@pytest.mark.parametrize("bad", ["twice", "twice by address", "freed", "foreign", "interior", "no block"])
def test_free_many_is_all_or_nothing(start, sim, bad):
    runtime = start(sim)
    pool = runtime.pool()
    blocks, foreign = pool.alloc_many([100, 200, MiB]), runtime.alloc(1)
    with pool.alloc(1) as freed:
        address = blocks[0].address
    extra = {"twice": blocks[0], "twice by address": address, "freed": freed, "foreign": foreign}
    with pytest.raises(TypeError if bad == "no block" else mpool.InvalidFreeError):
        pool.free_many([*blocks, {**extra, "interior": address + 1}.get(bad)])
    assert pool.stats().blocks == 3
    runtime.free_many([foreign, address, *blocks[1:]])
    report = runtime.finalize()
    assert (len(report.errors), len(report.leaks)) == (bad != "no block", 0)


@pytest.mark.parametrize(
    "options", [{"alignment": 8192}, {"permanent": True}, {"timeout": 0.5}, {"label": "kv", "timeout": None}]
)
def test_options_stay_on_the_compiled_path(start, sim, options):
    runtime = start(sim)
    blocks = [runtime.alloc(100)]
    work = lambda: blocks.append(runtime.alloc(100, **options))  # noqa: E731
    assert min(python_calls(work) for _ in range(3)) == 0
    assert all(block._address % options.get("alignment", 64) == 0 for block in blocks[1:])
    assert sum(leak.blocks for leak in runtime.finalize().leaks) == (1 if "permanent" in options else 4)


@pytest.mark.parametrize(
    "options",
    [
        {"alignment": 96},
        {"timeout": float("nan")},
        {"label": 3},
        {"label": "a\nb"},
        {"label": "x" * 81},
        {"dtype": 1},
    ],
)
def test_the_compiled_path_refuses_bad_options_too(start, sim, options):
    runtime = start(sim)
    with runtime.alloc(1), pytest.raises((TypeError, ValueError), match=next(iter(options))):
        runtime.alloc(1, **options)


def test_a_report_shows_labels(start, sim):
    runtime = start(sim)
    for label in ("keys", "keys", "<values>", None):
        runtime.pool().alloc(10, label=label)
    runtime.alloc_many([1, 2], label="pair")
    report = runtime.finalize()
    assert [set(leak.origins) for leak in report.leaks] == [
        {'block (the runtime) labelled "pair"'},
        {'block (sim:0) labelled "keys"', 'block (sim:0) labelled "<values>"', "block (sim:0)"},
    ]
    assert 'labelled "keys"' in str(report)


@pytest.mark.parametrize(
    "options",
    [{"access": btl.Access.REMOTE_READ}, {"cache": "manual"}, {"permanent": True}, {"access": None}],
)
def test_a_hit_with_an_option_stays_on_the_compiled_path(start, sim, options):
    runtime = start(sim)
    pool, array, held = runtime.pool(), runtime.empty(100, "uint8"), []
    address = array.ctypes.data
    for work in (
        lambda: held.append(pool.register(array, **options)),
        lambda: held.append(pool.register_range(address, 8, **options)),
    ):
        assert min(python_calls(work) for _ in range(2)) == 0
    assert sum(leak.blocks for leak in runtime.finalize().leaks) == (0 if "permanent" in options else 4)


def test_an_option_that_forbids_a_hit_gets_none(start, sim):
    pool, data = start(sim).pool(), bytes(100)
    with (
        pool.register(data),
        pool.register(array := numpy.ones(PAGE), access=btl.Access.REMOTE_READ) as reading,
    ):
        with pool.register(array, access=btl.Access.ALL) as writing, pool.register(array, cache="off") as own:
            assert len({reading.key, writing.key, own.key}) == 3
        with pytest.raises(mpool.RegistrationError, match="read-only"):
            pool.register(data, access=btl.Access.REMOTE_WRITE)
        with pytest.raises(ValueError, match="cache"):
            pool.register(array, cache="chunk")
