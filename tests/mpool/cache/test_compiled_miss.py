"""The ordinary miss and eviction on a native transport, which run without Python."""

import ctypes
import errno
import gc
import logging
import signal
import sys
import threading
import time
import tracemalloc
import weakref
from functools import partial
from unittest import mock

import numpy
import pytest

import leakcheck
import mpool
from books import THREADING, Books, python_calls_to_the_device
from memory import FAKE, CApi, touch
from support import PAGE, TESTS, compile_c

NO_GIL = 1 << 17


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    output = tmp_path_factory.mktemp("books") / "libbooks.so"
    return compile_c(TESTS / "mpool/cache/books.c", output, "-shared", "-fPIC", "-Wall", "-Werror")


@pytest.fixture(scope="module")
def threads(tmp_path_factory):
    output = tmp_path_factory.mktemp("threads") / "libthreads.so"
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{mpool.get_include()}"]
    return compile_c(TESTS / "mpool/cache/progress_threads.c", output, *flags)


@pytest.fixture
def opened(start, library):
    """A pool whose first miss is behind it, and its books."""

    def opened(level="caller", **settings):
        books = Books(library, level)
        pool = start(books.transport, **{"cache": "manual", **settings}).pool()
        assert pool.c_api
        return pool, books

    return opened


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def in_the_device(books, call):
    """Starts a thread, and returns it once its call is stalled in the device."""
    books.is_stalled = 1
    (caller := threading.Thread(target=call)).start()
    until(lambda: books.inside)
    return caller


@pytest.mark.parametrize("level", THREADING)
@pytest.mark.parametrize("limit", [{"max_regions": 2}, {"max_bytes": 2 * PAGE}, {"max_idle_bytes": 2 * PAGE}])
def test_the_least_recently_used_goes_and_python_calls_nothing(opened, level, limit):
    pool, books = opened(level, **limit)
    with python_calls_to_the_device() as calls:
        for page in (0, 2, 0, 4):
            touch(pool, FAKE + page * PAGE + 1, 10)
    assert calls == [] and [call for call in books.calls if call[1] < 0] == [(FAKE + 2 * PAGE, -PAGE)]
    stats = pool.stats()
    assert (stats.misses, stats.hits, stats.evictions, stats.regions) == (3, 1, 1, 2)


@pytest.mark.parametrize("way", ["compiled", "python"])
def test_seeded_runs_make_the_calls_that_were_recorded(program, library, way):
    expected = (TESTS / "mpool/cache/seeded_calls.txt").read_text()
    assert program("calls_of_a_seeded_run", library, way).stdout == expected


def test_a_refusal_is_raised_after_one_call_and_leaves_nothing(opened):
    pool, books = opened()
    touch(pool, FAKE + 2 * PAGE, 1)
    for ask in (lambda: CApi(pool).acquire(FAKE, 1), lambda: CApi(pool).acquire(FAKE, 1, NO_GIL)):
        books.register_errno = errno.EPERM
        assert ask() == -errno.EPERM
    books.register_errno = errno.EFAULT
    with pytest.raises(mpool.RegistrationError, match="books:0 could not register 4 KiB") as raised:
        pool.register_range(FAKE, 1)
    assert (raised.value.status, books.attempts, pool.stats().regions) == (errno.EFAULT, 4, 1)


def test_an_exhausted_device_gets_idle_regions_back(opened):
    pool, books = opened()
    books.most_live, api = 1, CApi(pool)
    touch(pool, FAKE, 1)
    assert api.acquire(FAKE + 2 * PAGE, 1, NO_GIL) == -errno.EWOULDBLOCK
    assert api.release(api.acquire(FAKE + 2 * PAGE, 1)) == 0
    with pool.register_range(FAKE + 4 * PAGE, 1), pytest.raises(mpool.LimitError):
        pool.register_range(FAKE, 1)
    assert pool.stats().evictions == 2


def test_a_deregister_that_fails_in_passing_is_tried_again(opened):
    pool, books = opened(cache="held")
    books.deregister_errno = errno.EAGAIN
    touch(pool, FAKE, 1)
    pool.progress()
    assert (books.attempts, books.faults, pool.stats().deregister_failures) == (3, {}, 0)


def test_a_deregister_that_fails_for_good_is_reported_and_never_repeated(start, library):
    books = Books(library)
    runtime = start(books.transport, cache="held")
    assert runtime.pool().c_api
    books.deregister_errno = errno.EIO
    touch(runtime.pool(), FAKE, 1)
    assert "could not deregister 4 KiB" in str(runtime.finalize())
    assert (books.attempts, books.is_open) == (2, True)


def test_a_signal_during_the_call_undoes_the_registration(opened):
    pool, books = opened(cache="held")
    books.signal = signal.SIGUSR1
    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            pool.register_range(FAKE, 1)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert books.calls == [(FAKE, PAGE), (FAKE, -PAGE)]


def test_whatever_watches_from_python_still_sees_every_call(opened, caplog):
    pool, books = opened(cache="held")
    with caplog.at_level(logging.DEBUG, "mpool"):
        touch(pool, FAKE, 1)
    assert [record.message.split()[1] for record in caplog.records] == ["registered", "deregisters"]
    held = pool.register_range(FAKE, 1)
    with mock.patch.object(pool.device, "deregister", wraps=pool.device.deregister) as spy:
        held.release()
    assert spy.call_count == 1
    tracemalloc.start()
    try:
        with pool.register_range(FAKE, 1):
            traces = tracemalloc.take_snapshot().traces
    finally:
        tracemalloc.stop()
    assert [trace.size for trace in traces if trace.domain] == [PAGE]
    api, seen = CApi(pool), []
    api.release(api.acquire(FAKE, 1))
    pool.on_deregister(seen.append)
    api.release(api.acquire(FAKE, 1))
    assert (len(seen), books.faults) == (1, {})


def test_a_transport_that_the_program_unloaded_itself_is_not_called(program, library):
    assert "books:0 is closed" in program("unloaded_by_the_program", library).stdout


@pytest.mark.parametrize("level", THREADING)
def test_unload_waits_for_a_c_thread_in_the_device(start, library, level):
    books = Books(library, level)
    runtime, results = start(books.transport, cache="manual"), []
    api, unloader = CApi(runtime.pool()), threading.Thread(target=runtime.unload, args=["books"])
    try:
        caller = in_the_device(books, lambda: results.append(api.acquire(FAKE, 1, NO_GIL)))
        unloader.start()
        unloader.join(0.2)
        assert books.is_open
    finally:
        books.is_stalled = 0
    caller.join(60)
    unloader.join(60)
    assert (results, books.faults, books.is_open, books.registers) == ([-errno.ENODEV], {}, False, 1)


def test_a_call_that_outlasts_teardown_is_undone_when_it_returns(start, library):
    books = Books(library)
    runtime = start(books.transport, cache="manual", finalize_timeout=0.05)
    try:
        caller = in_the_device(books, partial(CApi(runtime.pool()).acquire, FAKE, 1))
        assert "books stays loaded: a call into it is still in flight" in str(runtime.finalize())
    finally:
        books.is_stalled = 0
    caller.join(60)
    assert books.calls == [(FAKE, PAGE), (FAKE, -PAGE)]


def test_ctrl_c_ends_the_wait_for_a_device_that_a_c_thread_keeps_busy(program, library):
    assert program("ctrl_c_at_a_busy_device", library).stdout == "1 {}\n"


def test_arrays_that_only_share_a_page_are_ordinary_misses(opened):
    pool, books = opened()
    with python_calls_to_the_device() as calls:
        for number in range(3):
            touch(pool, FAKE + 64 + number * 8 * PAGE, 8 * PAGE)
    assert (calls, books.registers) == ([], 3)


@pytest.mark.parametrize(
    ("transport", "monitor_name", "cache", "regions"),
    [
        ("library", "off", "manual", 4),
        ("library", "off", "held", 0),
        ("library", "hooks", "auto", 4),
        ("uring", "userfaultfd", "auto", 4),
        ("uring", "off", "off", 0),
    ],
)
def test_a_c_thread_misses_while_the_main_thread_holds_the_gil(
    program, request, threads, transport, monitor_name, cache, regions
):
    if monitor_name == "userfaultfd":
        request.getfixturevalue("monitor")
    if monitor_name == "hooks" and (reason := mpool._freshness.hooks.why_unavailable()):
        pytest.skip(reason)
    result = program("miss_without_the_gil", request.getfixturevalue(transport), threads, monitor_name, cache)
    assert result.stdout == f"24 24 {regions}\n"


@pytest.mark.parametrize("level", THREADING)
@pytest.mark.parametrize("rounds", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_unloading_under_c_threads(program, library, threads, level, rounds):
    result = program("unload_under_c_threads", library, threads, level, rounds, timeout=600)
    assert result.stdout.startswith(f"{rounds} unloads")


@pytest.mark.parametrize("is_batch", [False, True])
def test_memory_outlives_a_failed_deregister_that_another_thread_reports(start, library, is_batch):
    books = Books(library, "serialized")
    runtime, array = start(books.transport, cache="held"), numpy.ones(PAGE)
    pool, alive = runtime.pool(), weakref.ref(array)
    assert pool.c_api
    held, is_reported = pool.register_many([array]) if is_batch else pool.register(array), threading.Event()
    del array

    def let_the_other_thread_report(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "catch_up" and not is_reported.is_set():
            (other := threading.Thread(target=pool.progress)).start()
            other.join(60)
            is_reported.set()

    books.deregister_errno = errno.EIO
    sys.setprofile(let_the_other_thread_report)
    try:
        held.release()
    finally:
        sys.setprofile(None)
    assert is_reported.is_set() and "could not deregister" in str(runtime.finalize())
    del held
    gc.collect()
    assert alive() is not None


def test_room_that_another_thread_made_after_a_refusal_is_used(opened):
    pool, books = opened()
    touch(pool, FAKE, 1)
    pool.flush()
    books.register_errno = errno.ENOMEM  # Nothing is left to evict, and the next call succeeds.
    touch(pool, FAKE, 1)
    assert books.registers == 2


def test_a_miss_that_waited_for_the_device_evicts_nothing_behind_a_new_callback(opened):
    pool, books = opened("serialized", max_regions=2)
    api, seen = CApi(pool), []
    touch(pool, FAKE, 1)
    callers = [in_the_device(books, lambda: api.release(api.acquire(FAKE + 2 * PAGE, 1)))]
    try:
        callers.append(threading.Thread(target=lambda: api.release(api.acquire(FAKE + 4 * PAGE, 1))))
        callers[1].start()
        callers[1].join(0.2)
        pool.on_deregister(seen.append)
    finally:
        books.is_stalled = 0
    for caller in callers:
        caller.join(60)
    assert len(seen) == books.deregisters == 1


def test_calls_that_outlast_teardown_side_by_side_are_all_undone(start, library):
    books = Books(library, "concurrent")
    runtime = start(books.transport, cache="manual", finalize_timeout=0.05)
    api = CApi(runtime.pool())
    callers = [in_the_device(books, partial(api.acquire, FAKE + page * PAGE, 1)) for page in (0, 2)]
    try:
        until(lambda: books.inside == 2)
        assert "books stays loaded" in str(runtime.finalize())
        books.deregister_microseconds = 50_000
    finally:
        books.is_stalled = 0
    for caller in callers:
        caller.join(60)
    assert (books.registers, books.faults) == (2, {})


def test_a_check_beside_misses_on_another_thread_finds_no_leak(opened):
    pool, books = opened("serialized", cache="held")
    touch(pool, FAKE, 1)
    handles = []
    spin = ctypes.PyDLL(None).usleep  # It keeps the GIL, so the miss cannot give its record a handle.
    caller = in_the_device(books, lambda: handles.append(pool.register_range(FAKE, 1)))
    earlier = sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        books.is_stalled = 0
        spin(200_000)
        report = leakcheck.snapshot()
    finally:
        sys.setswitchinterval(earlier)
    caller.join(60)
    assert [leak.kind for leak in report.leaks if leak.kind != "reachable"] == []
    assert [leak.kind for leak in leakcheck.snapshot().leaks] == ["reachable"]
    handles[0].release()


def test_a_pool_that_other_threads_refill_during_an_eviction_is_not_full(opened):
    pool, _ = opened("concurrent", max_regions=2)
    api = CApi(pool)
    tickets = [api.acquire(FAKE + page * PAGE, 1) for page in (0, 2)]

    def other_threads():
        for ticket in tickets:
            api.release(ticket)
        tickets.clear()
        assert api.release(api.acquire(FAKE + 4 * PAGE, 1, NO_GIL)) == 0

    def once_nothing_was_found_to_evict(frame, event, argument):
        if event == "return" and frame.f_code.co_name == "_give_back_chunks" and tickets:
            (other := threading.Thread(target=other_threads)).start()
            other.join(60)

    sys.setprofile(once_nothing_was_found_to_evict)
    try:
        touch(pool, FAKE + 6 * PAGE, 1)
    finally:
        sys.setprofile(None)
    assert (tickets, pool.stats().misses) == ([], 4)
