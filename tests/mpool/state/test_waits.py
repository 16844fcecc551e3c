"""`after=`, and the other reasons for which memory outlasts its handle."""

import asyncio
import gc
import itertools
import threading
import weakref
from concurrent.futures import Future

import numpy
import pytest

import btl
import mpool
from interrupting import interrupted
from memory import check_inventory, is_mapped, simulated
from support import KiB, MiB


class Event:
    def __init__(self):
        self.is_set = False

    def query(self):
        return self.is_set


class Transfer:
    """It is done as soon as it times out, while the peer may still write."""

    done = uses_buffer = True


def a_future():
    future = Future()
    return future, lambda: future.set_result(None)


def an_event():
    event = Event()
    return event, lambda: setattr(event, "is_set", True)


def a_transfer():
    transfer = Transfer()
    return transfer, lambda: setattr(transfer, "uses_buffer", False)


def a_function():
    event = threading.Event()
    return event.is_set, event.set


every_condition = pytest.mark.parametrize("make", [a_future, an_event, a_transfer, a_function])
FREES = {
    "block": lambda runtime, block, after: block.free(after=after),
    "address": lambda runtime, block, after: runtime.free(block.address, after=after),
    "many": lambda runtime, block, after: runtime.free_many([block], after=after),
}


@every_condition
@pytest.mark.parametrize("free", FREES)
def test_a_block_is_reused_only_after_its_condition(start, sim, make, free):
    runtime, (after, finish) = start(sim, pool_max_bytes=MiB, checking=True), make()
    block = runtime.alloc(MiB)
    block.array()[:] = 1
    memory = numpy.ctypeslib.as_array((numpy.ctypeslib.ctypes.c_ubyte * MiB).from_address(block.address))
    FREES[free](runtime, block, after)
    assert runtime.try_alloc(MiB) is None and runtime.try_alloc(MiB) is None and (memory == 1).all()
    assert runtime.stats().set_aside_bytes == MiB == check_inventory(runtime, [sim])["set-aside", ""][1]
    with pytest.raises(mpool.InvalidFreeError):
        block.view()
    finish()
    runtime.alloc(MiB).free()
    assert runtime.stats().set_aside_bytes == 0 and runtime.finalize().ok


@every_condition
@pytest.mark.parametrize("is_batch", [False, True])
def test_a_region_is_deregistered_only_after_its_condition(start, sim, make, is_batch):
    runtime, (after, finish) = start(sim, max_regions=1, cache="manual"), make()
    pool, array = runtime.pool(), numpy.ones(MiB, "uint8")
    alive, handle = weakref.ref(array), pool.register_many([array]) if is_batch else pool.register(array)
    handle.release(after=after)
    del array
    with pytest.raises(mpool.InvalidReleaseError):
        _ = handle.segments
    pool.flush()
    with pytest.raises(mpool.LimitError):
        pool.register(numpy.ones(MiB, "uint8"))
    assert alive() is not None and sim.deregisters == 0 and ("held", "") in check_inventory(runtime, [sim])
    finish()
    pool.register(numpy.ones(MiB, "uint8")).release()
    assert alive() is None and sim.deregisters == 1 and runtime.finalize().ok


def test_a_limit_looks_at_conditions_however_rarely_they_are_polled(start, sim):
    runtime, (after, finish) = start(sim, max_regions=2, cache="held"), a_future()
    pool, kept = runtime.pool(), numpy.ones(MiB)
    pool.register(numpy.ones(MiB)).release(after=after)
    with pool.register(kept):
        for _ in range(300):
            pool.register(kept).release()
        finish()
        pool.register(numpy.ones(MiB)).release()


@pytest.mark.parametrize("is_own_memory", [False, True])
def test_a_full_heap_looks_at_the_registrations_that_keep_its_blocks(start, sim, is_own_memory):
    pool, (after, finish) = start(sim, pool_max_bytes=MiB).pool(), a_future()
    source = pool.heap(numpy.empty(MiB + 64, "uint8"), permanent=True) if is_own_memory else pool
    registration = pool.register(source.empty(MiB, "uint8"))
    assert source.try_alloc(MiB) is None
    registration.release(after=after)
    for _ in range(300):
        assert source.try_alloc(MiB) is None
    finish()
    source.try_alloc(MiB).free()


@pytest.mark.parametrize("kind", ["block", "region"])
def test_a_limit_looks_at_a_condition_that_another_thread_is_asking(start, sim, kind):
    pool = start(sim, cache="held", max_bytes=MiB).pool()
    is_asking, may_answer = threading.Event(), threading.Event()
    other = threading.Thread(target=pool.progress)

    def is_done():
        if threading.current_thread() is other:
            is_asking.set()
            may_answer.wait(30)
        return is_asking.is_set()

    def take():
        return (
            pool.alloc(MiB).free if kind == "block" else pool.register(numpy.ones(MiB // 2 + 1, "u1")).release
        )

    take()(after=is_done)
    other.start()
    try:
        assert is_asking.wait(30)
        take()()
    finally:
        may_answer.set()
        other.join()


def test_a_finished_transfer_is_not_in_the_way_on_a_device_without_overlap(start, pages):
    runtime, (after, finish) = start(simulated(overlap=False)), a_future()
    pool, array, other = runtime.pool(), numpy.ones(MiB), pages(1)
    pool.register(array, cache="off").release(after=after)
    for _ in range(300):
        pool.register_range(other, 1).release()
    finish()
    pool.register(array).release()


def test_waits_end_with_no_call_to_progress_and_cost_few_polls(start, sim):
    pool, polls, kept = start(sim, cache="held").pool(), [], numpy.ones(KiB)
    pool.register(numpy.ones(MiB)).release(after=lambda: polls.append(0) or len(polls) > 26)
    with pool.register(kept):
        for _ in range(1000):
            pool.register(kept).release()
        assert len(polls) <= 26 and pool.stats().regions == 2
        for _ in range(2000):
            pool.register(kept).release()
        assert pool.stats().regions == 1


def test_a_second_release_or_free_is_still_an_error(start, sim):
    runtime, (after, finish) = start(sim), a_future()
    registration, block = runtime.pool().register(numpy.ones(KiB)), runtime.alloc(KiB)
    registration.release(after=after), block.free(after=after)
    with pytest.raises(mpool.InvalidReleaseError):
        registration.release(after=after)
    with pytest.raises(mpool.InvalidFreeError):
        block.free(after=after)
    finish()
    assert not runtime.finalize().leaks


async def is_done():
    return False


@pytest.mark.parametrize("after", [3, "soon", asyncio.Event(), is_done])
def test_what_is_no_condition_is_refused_and_nothing_is_lost(start, sim, after):
    runtime = start(sim)
    with runtime.pool().register(numpy.ones(KiB)) as registration, runtime.alloc(KiB) as block:
        for end in (registration.release, block.free):
            with pytest.raises(TypeError, match="after="):
                end(after=after)
        assert registration.key and block.key
    assert runtime.finalize().ok


def test_a_condition_that_raises_is_reported_once_and_its_memory_is_kept(start, sim):
    runtime, calls = start(sim, pool_max_bytes=MiB, finalize_timeout=0.01), itertools.count()
    runtime.alloc(MiB).free(after=lambda: {0: False}[next(calls)])
    assert runtime.try_alloc(MiB) is None and runtime.try_alloc(MiB) is None
    (error,) = runtime.finalize().errors
    assert "KeyError" in error.message


def test_a_condition_may_call_mpool(start, sim):
    runtime, calls = start(sim), []

    def is_done():
        calls.append(runtime.pool().progress())
        return len(calls) > 1

    runtime.pool().alloc(MiB).free(after=is_done)
    runtime.pool().progress()
    assert len(calls) == 2 and runtime.stats().set_aside_bytes == 0 and runtime.finalize().ok


def test_no_condition_is_asked_from_inside_a_transport(start):
    pools, asked, (after, finish) = [], [], a_future()

    def register(request):
        before = len(asked)
        for pool in pools:
            pool.register(kept).release()
        return len(asked) - before

    transport = btl.from_functions("nested", register, lambda key: None, threading="concurrent")
    pool, kept = start(transport, cache="held").pool(), numpy.ones(MiB)
    with pool.register(kept):
        pool.register(kept).release(after=lambda: asked.append(0) or after.done())
        pools.append(pool)
        with pool.register(numpy.ones(MiB)) as registration:
            finish()
            assert registration.key == 0


@pytest.mark.parametrize("ending", ["finalize", "unload"])
def test_teardown_waits_for_a_transfer(start, sim, ending):
    runtime, polls = start(sim), []
    runtime.pool().register(numpy.ones(MiB)).release(
        after=lambda: polls.append(sim.deregisters) or len(polls) > 5
    )
    runtime.unload("sim") if ending == "unload" else None
    assert runtime.finalize().ok and polls == [0] * 6 and not runtime.finalize().notes


def test_teardown_gives_up_on_a_transfer_and_keeps_its_memory(sim):
    runtime, array = mpool.Runtime([sim], report=None, finalize_timeout=0.05), numpy.ones(MiB)
    alive, block = weakref.ref(array), runtime.alloc(MiB)
    address = block.address
    runtime.pool().register(array).release(after=Future())
    block.free(after=Future())
    report = runtime.finalize()
    del array, block, runtime
    gc.collect()
    assert not report.leaks and "2 transfers given as after= (9 MiB) had not finished" in report.notes[0]
    assert not sim.loaded and alive() is not None and is_mapped(address)


def test_a_transfer_that_is_named_after_teardown_keeps_its_memory(sim):
    runtime, array = mpool.Runtime([sim], report=None), numpy.ones(MiB)
    alive, block, registration = weakref.ref(array), runtime.alloc(MiB), runtime.pool().register(array)
    view = block.array()
    runtime.finalize()
    address = view.ctypes.data
    registration.release(after=Future()), block.free(after=Future())
    del array, block, registration, runtime, view
    gc.collect()
    assert alive() is not None and is_mapped(address)


def test_an_array_that_numpy_made_over_a_block_keeps_its_bytes(start, sim):
    runtime = start(sim, pool_max_bytes=MiB, checking=True)
    with runtime.alloc(MiB) as block:
        array = numpy.ndarray(MiB, "uint8", buffer=block)
        array[:] = 1
    del block
    assert runtime.try_alloc(MiB) is None and (array == 1).all()
    del array
    with runtime.alloc(MiB) as block:
        array = numpy.ndarray(MiB, "uint8", buffer=block)
    del block
    assert not runtime.finalize().errors
    gc.collect()
    array[:] = 2


@pytest.mark.parametrize("next_call", ["alloc", "register"])
def test_a_closed_heap_goes_at_the_next_call(start, sim, next_call):
    pool, other = start(sim, cache="held").pool(), numpy.ones(8)
    with pool.heap(numpy.empty(MiB, "uint8")) as heap:
        array = heap.empty(1000, "float32")
    del array
    pool.alloc(64).free() if next_call == "alloc" else pool.register(other).release()
    assert pool.stats().registered_bytes < MiB


def test_a_closed_heap_goes_even_if_ctrl_c_cuts_that_call_short(start, sim):
    pool = start(sim, cache="held").pool()
    kept = pool.register(other := numpy.ones(8), permanent=True)
    for point in itertools.count():
        with pool.heap(numpy.empty(MiB, "uint8")) as heap:
            array = heap.empty(1000, "float32")
        del array
        was_reached = interrupted(point, lambda: pool.register(other).release(), ["/mpool/_"])
        pool.register(other).release()
        assert pool.stats().registered_bytes < MiB, point
        if not was_reached:
            break
    assert point > 20 and kept.key


def test_a_closed_heap_goes_before_a_refusal(start):
    arrays = []

    def register(request):
        if arrays:  # It is dropped in the middle of the call, so no later call begins before the refusal.
            arrays.clear()
        if pool.stats().regions > 1:
            raise btl.ExhaustedError("full")
        return 1

    pool = start(btl.from_functions("small", register, lambda key: None), cache="held").pool()
    with pool.heap(numpy.empty(MiB, "uint8")) as heap:
        arrays.append(heap.empty(1000, "float32"))
    pool.register(numpy.ones(MiB)).release()


@pytest.mark.parametrize("is_batch", [False, True])
def test_ctrl_c_in_a_release_with_a_condition_leaves_nothing_pinned(start, is_batch):
    pool, array = start(simulated(), cache="held").pool(), numpy.ones(1000)
    for point in range(1000):
        event = Event()
        handle = pool.register_many([array]) if is_batch else pool.register(array)
        was_reached = interrupted(point, lambda: handle.release(after=event))  # noqa: B023
        if "held" in repr(handle):
            handle.release(after=event)
        pool.progress()
        assert pool.stats().regions == 1, point
        event.is_set = True
        pool.progress()
        assert pool.stats().regions == 0, point
        if not was_reached:
            break
    assert point > 10
