"""The teardown rules, in order."""

import gc
import signal
import subprocess
import sys
import threading
import weakref

import numpy
import pytest

import btl
import mpool
from memory import FAKE, calls_of, counting, is_mapped, simulated, wait_until
from support import PAGE, TESTS, MiB


def failures(report):
    return [error.message for error in report.errors if error.kind == "teardown-failure"]


def test_a_detached_pool_keeps_none_of_the_transports_functions(start):
    class Transport:
        def register(self, request):
            return 1

        def deregister(self, key):
            pass

    transport = Transport()
    component = btl.from_functions("t", transport.register, transport.deregister)
    runtime = start(component)
    pool, block = runtime.pool(), runtime.alloc(64)
    runtime.unload("t")
    del component.register, component.deregister
    gone = weakref.ref(transport)
    del transport
    assert gone() is None and pool.state == "detached"
    block.free()


def test_unload_deregisters_everything_newest_first_and_then_closes(start):
    sim = btl.Simulated("ib", devices={"owned": 1, "orphan": 0})
    runtime = start(sim, cache="manual")
    owned, orphan = runtime.pools.values()
    sim.on_close(lambda: order.append(len(sim.calls)))
    order = []
    owned.register_range(FAKE, PAGE).release()
    held = orphan.register_range(FAKE + PAGE, PAGE)
    stale = owned.register_range(FAKE + 2 * PAGE, PAGE)
    owned.invalidate(stale.address, 1)
    block = runtime.alloc(64)
    registered = [(call.device, call.address) for call in calls_of(sim, "register")]
    runtime.unload("ib")
    assert [(call.device, call.address) for call in calls_of(sim, "deregister")] == registered[::-1]
    assert [(call.name, call.device) for call in sim.calls[order[0] :]] == [
        ("close", "orphan"),
        ("close", "owned"),
        ("close", None),
        ("unload", None),
    ]
    for handle in (held.release, stale.release, block.free):
        handle()
    assert runtime.finalize().ok and len(order) == 1


def test_the_last_runtime_closes_a_shared_component(start, sim):
    first, second = start(sim, cache="manual"), start(sim, cache="manual")
    first.pool().register_range(FAKE, PAGE).release()
    with second.pool().register_range(FAKE, PAGE) as registration:
        first.finalize()
        assert [region.key for region in sim.live] == [registration.key] and sim.loaded
    second.finalize()
    assert len(calls_of(sim, "open")) == len(calls_of(sim, "unload")) == 1


def test_unload_waits_for_a_call_in_flight(start, sim):
    runtime, entered, may_return, outcome = start(sim), threading.Event(), threading.Event(), []
    pool = runtime.pool()
    sim.before_call = lambda call: call.name == "register" and (entered.set(), may_return.wait(20))

    def register():
        with pytest.raises(mpool.TransportGoneError):
            pool.register(bytearray(64))
        outcome.append("refused")

    threads = [threading.Thread(target=register), threading.Thread(target=runtime.unload, args=["sim"])]
    threads[0].start()
    entered.wait(20)
    threads[1].start()
    wait_until(lambda: pool.state == "detached")
    threads[1].join(0.1)
    assert sim.loaded
    may_return.set()
    for thread in threads:
        thread.join()
    assert (outcome, sim.registers, sim.deregisters, sim.loaded) == (["refused"], 1, 1, False)


@pytest.mark.parametrize("end", ["unload", "finalize"])
def test_handles_after_the_transport_is_gone(start, sim, end):
    runtime = start(sim)
    pool = runtime.pool()
    block, by_address, registration = runtime.alloc(64), pool.alloc(64), pool.register(bytearray(64))
    batch = pool.register_many([FAKE], [PAGE])
    block.view()[:2] = b"ok"
    runtime.unload("sim") if end == "unload" else runtime.finalize()
    assert pool.state == ("detached" if end == "unload" else "closed")
    for read_key in (
        lambda: block.keys,
        lambda: registration.key,
        lambda: registration.segments,
        lambda: batch.keys,
    ):
        with pytest.raises(mpool.TransportGoneError):
            read_key()
    for begin in (lambda: pool.register(b"x"), lambda: pool.register_range(FAKE, 1), lambda: pool.alloc(1)):
        with pytest.raises(mpool.TransportGoneError if end == "unload" else mpool.FinalizedError):
            begin()
    assert block.view()[:2] == b"ok"
    address = by_address.address
    with block, by_address, registration, batch:
        for finish in (block.free, lambda: runtime.free(address), registration.release, batch.release):
            finish()
            with pytest.raises((mpool.InvalidFreeError, mpool.InvalidReleaseError)):
                finish()


def test_one_unloaded_transport_leaves_the_others_keys(start):
    runtime = start(simulated("a"), simulated("b"))
    with runtime.alloc(64) as old:
        runtime.unload("a")
        assert isinstance(old.keys["b:0"], btl.Key)
        with pytest.raises(mpool.TransportGoneError):
            old.keys["a:0"]
        with runtime.alloc(64) as new:
            assert list(new.keys) == ["b:0"]


def test_a_component_can_be_loaded_again(start, sim):
    runtime = start(sim)
    old = runtime.pool().alloc(64)
    with pytest.raises(ValueError, match="named 'sim' already"):
        runtime.load(sim)
    runtime.unload("sim")
    runtime.unload("sim")
    runtime.load(sim)
    with runtime.alloc(64) as block:
        assert [region.key for region in sim.live] == [block.keys["sim:0"]]
    runtime.free(old)
    assert runtime.finalize().ok


def test_closing_the_last_module_orphans_a_pool_that_still_works(start):
    runtime = start(btl.Simulated("ib", devices={"a": 2, "b": 1}))
    runtime.close_module("ib:a:1")
    assert runtime.pool().name == "ib:a"
    runtime.close_module("ib:a:2")
    assert (runtime.pool("ib:a").state, runtime.pool().name) == ("orphaned", "ib:b")
    with runtime.pool("ib:a").register(b"bytes") as registration:
        assert registration.key
    with pytest.raises(mpool.UnknownNameError, match="There are: ib:b:1"):
        runtime.close_module("ib:a:2")


def test_a_component_with_no_module_is_unloaded_with_one_warning(start):
    sim = btl.Simulated("ib", devices={"a": 0, "b": 0})
    with pytest.warns(RuntimeWarning, match="ib has no active port") as warned:
        runtime = start(sim)
    assert len(warned) == 1 and not sim.loaded
    with runtime.alloc(64) as block:
        assert block.keys == {}
    with pytest.raises(mpool.TransportGoneError, match="no usable pool"):
        runtime.pool()


def test_finalize_twice_deregisters_in_reverse_and_closes_once(start, sim):
    runtime = start(sim, cache="manual")
    held = [runtime.pool().register_range(FAKE + index * PAGE, PAGE, permanent=True) for index in (0, 1)]
    report = runtime.finalize()
    calls = sim.calls
    assert [call.address for call in calls_of(sim, "deregister")] == [held[1].address, held[0].address]
    assert runtime.finalize() is report and report.ok and sim.calls == calls


def test_finalize_from_many_threads_gives_one_report(start, sim):
    printed, reports, barrier = [], [], threading.Barrier(5)
    runtime = start(sim, report=printed.append)
    runtime.alloc(64)
    threads = [
        threading.Thread(target=lambda: (barrier.wait(), reports.append(runtime.finalize())))
        for _ in range(5)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(printed) == 1 and all(report is printed[0] for report in reports) and len(reports) == 5


@pytest.mark.parametrize("threading_level", ["caller", "serialized"])
def test_a_nested_finalize_returns_at_once(start, threading_level):
    sim, nested = simulated(threading=threading_level), []
    runtime = start(sim)
    block = runtime.alloc(64)
    sim.before_call = lambda call: nested.append(runtime.finalize())
    sim.on_close(block.free)
    assert runtime.finalize().ok and len(nested) == 4


def test_a_half_failed_start_closes_what_it_opened(sim):
    broken = simulated("broken")
    broken.fail(None, "open", "EIO")
    with pytest.raises(btl.TransportError):
        mpool.Runtime([sim, broken])
    assert not sim.loaded and sim.violations == broken.violations == []


def test_a_component_that_opens_no_list_of_devices_is_named_and_closed():
    closed = []

    class Careless(btl.Component):
        name = "careless"

        def open(self):
            return None

        def close(self):
            closed.append(self)

    with pytest.raises(ValueError, match=r"careless: open\(\) must return a list"):
        mpool.Runtime([Careless()])
    assert len(closed) == 1


def test_helper_threads_are_gone_before_the_component_closes(program, monitor):
    program("threads_at_close")


def test_a_failing_step_does_not_stop_the_rest(start):
    first, second, ran = simulated("first"), simulated("second"), []
    runtime = start(first, second)
    second.on_close(lambda: ran.append("earlier callback"))
    second.on_close(lambda: 1 / 0)
    second.fail("0", "close", "EIO")
    messages = failures(runtime.finalize())
    assert ran and not first.loaded and calls_of(second, "close")[-1].device is None
    assert len(messages) == 2 and any("ZeroDivisionError" in message for message in messages)
    assert second.loaded, "code whose cleanup failed may still be running"


@pytest.mark.parametrize("when", ["release", "finalize"])
def test_memory_stays_when_its_deregister_fails(start, when):
    sim = simulated()
    runtime = start(sim, cache="held")
    array = numpy.ones(MiB, "uint8")
    alive, registration = weakref.ref(array), runtime.pool().register(array)
    other = runtime.pool().register(bytearray(1), permanent=True)
    sim.fail("0", "deregister", "EIO", nth=1 if when == "release" else 2)
    if when == "finalize":
        runtime.finalize()
    registration.release()
    [message] = failures(runtime.finalize())
    del array, registration, other
    gc.collect()
    assert "The memory stays mapped, and sim stays loaded" in message
    assert alive() is not None and sim.loaded and len(calls_of(sim, "deregister")) == 2


def test_a_report_does_not_promise_memory_that_is_the_programs(start, pages):
    sim = simulated()
    runtime = start(sim, cache="held")
    sim.fail("0", "deregister", "EIO")
    runtime.pool().register_range(pages(1), 64).release()
    [message] = failures(runtime.finalize())
    assert "stays mapped" not in message and "The memory is the program's" in message


def test_a_chunk_stays_mapped_when_its_deregister_fails():
    sim = simulated()
    sim.fail("0", "deregister", "EIO")
    with mpool.Runtime([sim], report=None) as runtime, runtime.alloc(MiB) as block:
        address = block.address
    del runtime, block
    gc.collect()
    assert is_mapped(address)


def test_a_call_that_stays_in_flight_keeps_the_component_loaded(start, sim):
    runtime, entered, may_return = start(sim, finalize_timeout=0.1), threading.Event(), threading.Event()
    block, pool = runtime.alloc(64, permanent=True), runtime.pool()
    sim.before_call = lambda call: call.name == "register" and (entered.set(), may_return.wait(20))

    def register():
        with pytest.raises(mpool.FinalizedError):
            pool.register(bytearray(MiB))

    thread = threading.Thread(target=register)
    thread.start()
    entered.wait(20)
    [message] = failures(runtime.finalize())
    may_return.set()
    thread.join()
    assert "sim stays loaded: a call into it is still in flight" in message and sim.loaded
    assert [region.address for region in sim.live] == [block.address], (
        "the late region went, the chunk stayed"
    )


@pytest.mark.parametrize("hang", ["deregister", "close"])
def test_exit_does_not_hang_on_a_transport(child, hang):
    program = """
        import ctypes, sys, btl, mpool
        hang = lambda *_: ctypes.CDLL(None).pause()
        functions = {"deregister": lambda key: None, "close": None, sys.argv[1]: hang}
        mpool.Runtime([btl.from_functions("t", lambda request: 1, **functions)], finalize_timeout=0.2).alloc(64)
    """
    assert "t stays loaded: a call into it did not return within 0.2 s" in child(program, hang).stderr


def test_ctrl_c_while_a_transport_call_holds_its_lock():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, TESTS / "mpool/programs/stuck_with_its_lock.py"], **pipes
    ) as process:
        try:
            assert process.stdout.readline() == "locked\n"
            process.send_signal(signal.SIGINT)
            assert "t stays loaded" in process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT


def test_after_ctrl_c_finalize_waits_for_the_call_that_it_had_started(program):
    assert program("finalize_after_ctrl_c").stdout == "0 True\nTrue 1 False []\n"


def test_a_second_ctrl_c_during_the_cleanup_does_not_let_the_transport_go(start, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    sim = simulated()
    runtime = start(sim)
    registration = runtime.pool().register(bytearray(64), cache="off")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sim, "before_call", interrupt)
        patch.setattr(runtime.pool()._cache.queue, "_settle", interrupt)
        registration.release()
    [message] = failures(runtime.finalize())
    assert (
        "could not deregister" in message
        and "sim stays loaded" in message
        and sim.loaded
        and len(sim.live) == 1
    )


def test_a_runtime_that_is_never_finalized_is_finalized_at_exit(child):
    result = child("""
        import btl, mpool
        component = btl.from_functions("t", id, lambda key: print("deregister"), close=lambda: print("close"))
        mpool.Runtime([component]).alloc(100)
    """)
    assert result.stdout == "deregister\nclose\n"
    assert "100 bytes in 1 blocks are definitely lost" in result.stderr


def test_a_forked_child_starts_afresh(program, uring, monitor):
    result = program("forked_child")
    assert result.stdout.count("in loss record") == 1 and "222 bytes in 1 blocks" in result.stdout


@pytest.mark.parametrize("threading_level", ["caller", "concurrent"])
def test_unloading_while_other_threads_register(program, threading_level):
    program("unload_under_threads", threading_level)


def test_a_runtime_leaves_nothing_behind():
    def cycle():
        with mpool.Runtime([counting()], report=None) as runtime:
            runtime.alloc(64)
            runtime.pool().register(bytearray(64))
        return weakref.ref(runtime)

    gone = cycle()
    gc.collect()
    assert gone() is None


def test_unload_from_inside_a_call_is_refused(start, sim):
    runtime = start(sim)
    sim.before_call = lambda call: call.name == "register" and runtime.unload("sim")
    with pytest.raises(mpool.RegistrationError, match="cannot be unloaded from inside a call"):
        runtime.pool().register(b"x")
    assert runtime.pool().state == "owned"
