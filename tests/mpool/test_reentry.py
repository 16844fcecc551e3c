"""Finalizers, signal handlers, forks and other threads that arrive at the worst moment."""

import os
import threading

import pytest

import mpool
from memory import FAKE, calls_of, map_pages, simulated, touch, wait_until
from support import PAGE, MiB

HOLDER = """
import gc, os, threading, warnings, mpool
from memory import *
class Holder:
    def __init__(self, runtime):
        self.cycle, self.runtime = self, runtime
        self.block, self.registration = runtime.alloc(64), runtime.pool().register(b"x")
        self.block.view()[0] = 5
        with runtime.alloc(64) as freed:
            self.view = freed.view()
    def __del__(self):
        print(self.block.view()[0], self.view[0], flush=True)
        self.block.free(), self.registration.release()
"""


def test_a_finalizer_may_use_and_free_blocks_after_finalize(child):
    program = """
with mpool.Runtime([counting()], report=None) as runtime:
    Holder(runtime).cycle.keep = gc.disable()
del runtime
gc.collect()
"""
    assert child(HOLDER + program).stdout == "5 0\n"


def test_another_threads_objects_are_finalized_safely_in_a_forked_child(child):
    program = """
warnings.simplefilter("ignore", DeprecationWarning)
local, ready, done = threading.local(), threading.Event(), threading.Event()
def hold():
    local.holder = Holder(runtime)
    local.holder.cycle = None
    ready.set(), done.wait()
with mpool.Runtime([counting()]) as runtime:
    thread = threading.Thread(target=hold)
    thread.start(), ready.wait()
    if os.fork() == 0:
        os._exit(0)
    assert os.wait()[1] == 0
    done.set(), thread.join()
"""
    child(HOLDER + program)


def test_a_child_needs_no_lock_that_a_thread_of_its_parent_held(child):
    child("""
        import os, threading, warnings, mpool
        from llvmlite.binding import ffi
        warnings.simplefilter("ignore", DeprecationWarning)
        mpool.Runtime([]).finalize()
        thread = threading.Thread(target=ffi.lib._lock.__enter__)  # As a thread in Numba's compiler does.
        thread.start(), thread.join()
        if os.fork() == 0:
            __import__("signal").alarm(20)
            os._exit(not mpool.Runtime([]).alloc(1))
        os._exit(os.wait()[1] != 0)
    """)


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


def test_a_release_for_another_runtime_inside_teardown(child):
    child("""
        import mpool
        from memory import *
        sim = simulated()
        first, second = (mpool.Runtime([sim], cache="held") for _ in range(2))
        first.alloc(1, permanent=True)
        others = [second.pool().register_range(FAKE, 1)]
        sim.before_call = lambda call: others and others.pop().release()
        assert first.finalize().ok and sim.live == [] and not sim.violations
    """)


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
        if held and event == "c_call" and function is os.eventfd_read:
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
    with runtime.pool()._cache.gate.call_lock:
        map_pages(1, at=address)
        threading.Event().wait(0.2)
    wait_until(lambda: not sim.live)
    runtime.alloc(MiB).free()


def test_releasing_a_region_of_its_own_always_revokes_it_first(child):
    child("""
        import sys, threading, btl, mpool
        from memory import *
        sys.setswitchinterval(1e-5)
        live, late = set(), []
        component = btl.from_functions("t", lambda request: live.add(request) or request, live.remove)
        def work(pool, address):
            for _ in range(3000):
                with pool.register_range(address, 1) as registration:
                    key = registration.key
                late.extend({key} & live.copy())
        with mpool.Runtime([component], cache="off") as runtime:
            threads = [threading.Thread(target=work, args=[runtime.pool(), FAKE * n]) for n in (1, 2, 3)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert not late and not live
    """)
