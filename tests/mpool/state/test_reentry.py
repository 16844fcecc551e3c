"""Finalizers, signal handlers, forks and other threads that arrive at the worst moment."""

import threading
from concurrent.futures import Future

import pytest

import mpool
from memory import FAKE, calls_of, map_pages, simulated, touch, wait_until
from mpool._native.loader import native
from mpool._state import operations
from support import PAGE, MiB


def test_a_finalizer_may_use_and_free_blocks_after_finalize(program):
    assert program("finalizer_after_finalize").stdout == "5 0\n"


@pytest.mark.parametrize("action", ["load", "fork"])
def test_a_collection_may_start_at_any_allocation(program, action):
    assert program("collections_at_any_point", action).stdout == "done\n"


def test_another_threads_objects_are_finalized_safely_in_a_forked_child(program):
    program("finalizer_in_forked_child")


@pytest.mark.parametrize("whose", ["the same runtime", "another runtime"])
def test_a_finalize_inside_an_operation_takes_effect_when_it_ends(start, sim, whose):
    runtime = start(sim, cache="manual")
    caller = runtime if whose == "the same runtime" else start(sim, cache="manual")
    touch(runtime.pool(), FAKE, 1)
    pool = caller.pool()
    sim.before_call = lambda call: call.name == "register" and runtime.finalize()
    try:
        touch(pool, FAKE + PAGE, 1)
    except mpool.FinalizedError:
        assert caller is runtime
    assert FAKE not in [region.address for region in sim.live] and runtime.finalize().ok


def test_a_release_for_another_runtime_inside_teardown(program):
    program("release_inside_teardown")


def test_exit_does_not_wait_for_another_threads_stuck_unload(child):
    result = child("""
        import threading, btl, mpool
        entered = threading.Event()
        component = btl.from_functions("t", id, lambda key: (entered.set(), threading.Event().wait()))
        runtime = mpool.Runtime([component], finalize_timeout=0.1)
        runtime.alloc(1, permanent=True)
        threading.Thread(target=runtime.unload, args=["t"], daemon=True).start()
        entered.wait()
    """)
    assert "t stays loaded" in result.stderr


def test_the_reaper_leaves_a_caller_device_alone(start, pages, monitor):
    shared, own = simulated("shared", threading="serialized"), simulated("own")
    runtime, address = start(shared, own), pages(1)
    held = runtime.pool("own:0").register_range(FAKE, 1, cache="held")
    touch(runtime.pool("shared:0"), address, 1)
    shared.before_call = lambda call: call.name == "deregister" and held.release()
    map_pages(1, at=address)
    wait_until(lambda: not shared.live)
    threading.Event().wait(0.05)
    runtime.pool("own:0").progress()
    assert [call.thread for call in calls_of(own, "deregister")] == [threading.get_ident()]


def test_a_finalizer_on_the_reaper_leaves_a_caller_device_alone(start, pages, monitor):
    shared, own = simulated("shared", threading="serialized"), simulated("own")
    runtime, released = start(shared, own), threading.Event()
    held = [runtime.pool("own:0").register_range(FAKE, 1, cache="held")]

    def release_once_as_a_finalizer_might(frame, event, function):
        if held and event == "c_call" and function is native.rearm_reaper:
            held.pop().release()
            released.set()

    threading.setprofile(release_once_as_a_finalizer_might)
    try:
        touch(runtime.pool("shared:0"), pages(1), 1)
        assert released.wait(20)
    finally:
        threading.setprofile(None)
    runtime.pool("own:0").progress()
    assert [call.thread for call in calls_of(own, "deregister")] == [threading.get_ident()]


def test_the_reaper_comes_back_to_a_device_that_was_busy(start, pages, monitor):
    sim = simulated(threading="serialized")
    runtime, address = start(sim), pages(1)
    touch(runtime.pool(), address, 1)
    runtime.pool()._cache.operate([], lambda: (map_pages(1, at=address), threading.Event().wait(0.2)))
    wait_until(lambda: not sim.live)
    runtime.alloc(MiB).free()


def test_releasing_a_region_of_its_own_always_revokes_it_first(program):
    program("release_revokes_first")


def test_a_nested_register_does_not_deregister_from_inside_the_device(start):
    sim = simulated(overlap=False, threading="serialized")
    pool = start(sim, cache="manual").pool()

    def register_again(call):
        sim.before_call = None
        with pytest.raises(mpool.RegistrationError, match="from inside another"):
            pool.register_range(FAKE, PAGE)

    with pool.register_range(FAKE, PAGE):
        pool.invalidate(FAKE, PAGE)
        sim.before_call = register_again
        touch(pool, 2 * FAKE, PAGE)
        assert (sim.before_call, sim.deregisters) == (None, 0)


def test_a_call_on_one_of_our_own_threads_leaves_the_poll_to_the_next_call(start, sim, monkeypatch):
    """An on_deregister callback may register, and the reaper may be the one that runs it."""
    pool, future = start(sim, cache="held").pool(), Future()
    pool.register_range(FAKE, PAGE).release(after=future)
    future.set_result(None)
    with monkeypatch.context() as patch:
        patch.setattr(operations, "own_threads", {threading.get_ident()})
        touch(pool, 2 * FAKE, PAGE)
    assert sim.live
    touch(pool, 2 * FAKE, PAGE)
    assert not sim.live
