"""A deregister that fails with EAGAIN or EINTR is tried again, a bounded number of times."""

import errno
import weakref

import numpy
import pytest

import btl
from memory import FAKE, map_pages, touch, wait_until
from support import PAGE


class Flaky:
    def __init__(self, failures, number=errno.EAGAIN, **traits):
        self.failures, self.number, self.calls, self.done = failures, number, 0, 0
        self.component = btl.from_functions("flaky", lambda request: 1, self.deregister, **traits)

    def deregister(self, key):
        self.calls += 1
        if self.calls <= self.failures:
            raise OSError(self.number, "injected")
        self.done += 1


@pytest.mark.parametrize("number", [errno.EAGAIN, errno.EINTR])
def test_it_is_tried_at_later_calls_and_its_memory_is_kept_meanwhile(start, number):
    device, told = Flaky(3, number), []
    runtime, array = start(device.component, cache="held"), numpy.ones(5000)
    pool, alive = runtime.pool(), weakref.ref(array)
    pool.on_deregister(told.append)
    held = pool.register_range(FAKE, PAGE)
    pool.register(array).release()
    del array
    assert (device.done, pool.stats().regions, alive() is not None) == (0, 2, True)
    for _ in range(3):
        assert touch(pool, FAKE, PAGE)
    assert (device.calls, device.done, len(told), alive(), pool.stats().deregister_failures) == (
        4,
        1,
        1,
        None,
        0,
    )
    held.release()
    assert runtime.finalize().ok


def test_cache_off_tries_again_before_release_returns(start):
    device = Flaky(2)
    start(device.component, cache="off").pool().register_range(FAKE, 1).release()
    assert (device.calls, device.done) == (3, 1)


@pytest.mark.parametrize(("failures", "is_clean"), [(11, True), (1000, False)])
def test_teardown_tries_again_and_then_gives_up(start, failures, is_clean):
    device = Flaky(failures)
    runtime = start(device.component, cache="held")
    runtime.pool().register_range(FAKE, 1).release()
    for _ in range(50):
        runtime.pool().progress()
    assert device.calls == 9
    report = runtime.finalize()
    assert (report.ok, device.done, device.calls) == ((True, 1, 12) if is_clean else (False, 0, 14))
    assert is_clean or "could not deregister" in str(report)


def test_the_reaper_does_not_use_up_the_tries(start, pages, monitor):
    device = Flaky(1000, threading="serialized")
    pool, address = start(device.component).pool(), pages(2)
    touch(pool, address, PAGE)
    map_pages(1, at=address)
    wait_until(lambda: device.calls and pool._cache.tables.header.watches_need_tidying == 0)
    assert device.calls == 1
    device.failures = 0


def test_any_other_failure_is_final(start):
    device = Flaky(1, errno.EIO)
    runtime = start(device.component, cache="held")
    runtime.pool().register_range(FAKE, 1).release()
    runtime.pool().progress()
    assert (runtime.finalize().ok, device.calls) == (False, 1)
