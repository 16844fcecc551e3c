"""The cache against a model that knows only pages and when each was last replaced."""

import errno
from concurrent.futures import Future

import pytest
from churn import malloc_churn
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import btl
import mpool
from memory import CApi, libc, map_pages
from support import PAGE

PAGES = 12
ranges = st.tuples(st.integers(0, PAGES * 2 - 1), st.integers(1, 10)).map(
    lambda pair: (pair[0] * PAGE // 2, min(pair[1], PAGES * 2 - pair[0]) * PAGE // 2)
)
accesses = st.sampled_from([btl.Access.REMOTE_READ, btl.Access.REMOTE_WRITE, btl.Access.ALL])


class Device:
    """Remembers which version of each page a key pinned."""

    def __init__(self, model):
        self.model, self.live, self.stuck, self.keys = model, {}, set(), 0
        self.retried = set()  # The keys whose deregister failed in passing, and has yet to succeed.
        self.failures = {"register": [], "deregister": []}

    def register(self, request):
        if self.failures["register"] and (number := self.failures["register"].pop()):
            raise OSError(number, "injected")
        pages = self.model.pages(request.address - self.model.base, request.nbytes)
        if not self.model.overlap:
            assert not any(set(pages) & set(pinned) for pinned, _ in self.live.values())
        self.keys += 1
        self.live[self.keys] = {page: self.model.versions[page] for page in pages}, request.access
        return self.keys

    def deregister(self, key):
        self.model.check(key in self.live and key not in self.stuck, "deregistered twice")
        if self.failures["deregister"] and (number := self.failures["deregister"].pop()):
            (self.retried if number == errno.EAGAIN else self.stuck).add(key)
            raise OSError(number, "injected")
        self.retried.discard(key)
        del self.live[key]


class Waiting:
    """Stands for a registration that was released with `after=`. Its regions must stay as if it were still held."""

    def __init__(self, pool, registration):
        self.pool, self.segments, self.transfer = pool, registration.segments, Future()
        registration.release(after=self.transfer)

    def release(self):
        self.transfer.set_result(None)
        self.pool.progress()


class CacheModel(RuleBasedStateMachine):
    def __init__(self, monitor):
        super().__init__()
        self.monitor = monitor

    @initialize(overlap=st.booleans(), cap=st.sampled_from([None, 3 * PAGE]), most=st.sampled_from([None, 4]))
    def start(self, overlap, cap, most):
        # Inaccessible pages on both sides keep the mapping apart from its neighbours.
        self.mapping = map_pages(PAGES + 2)
        self.base = self.mapping + PAGE
        for guard in (self.mapping, self.base + PAGES * PAGE):
            libc.mprotect(guard, PAGE, 0)
        self.overlap, self.most, self.versions = overlap, most, [0] * PAGES
        self.device, self.held, self.faults, self.last = Device(self), [], [], None
        component = btl.from_functions(
            "t", self.device.register, self.device.deregister, overlap=overlap, max_region_bytes=cap
        )
        self.runtime = mpool.Runtime(
            [component], report=None, max_regions=most, max_idle_bytes=8 * PAGE, monitor=self.monitor
        )
        self.pool = self.runtime.pool()

    def check(self, condition, fault):
        if not condition:
            self.faults.append(fault)

    def pages(self, offset, nbytes):
        return range(offset // PAGE, -(-(offset + nbytes) // PAGE))

    def assert_served(self, keys, offset, nbytes, access):
        for page in self.pages(offset, nbytes):
            pinned = [self.device.live[key] for key in keys]
            assert any(
                pages.get(page) == self.versions[page] and not access & ~allowed for pages, allowed in pinned
            )

    @rule(
        where=ranges,
        access=accesses,
        mode=st.sampled_from(["auto", "auto", "held", "off"]),
        keep=st.booleans(),
    )
    def register(self, where, access, mode, keep):
        before, registers = set(self.device.live), self.device.keys
        may_fail = (
            any(self.device.failures["register"])
            or self.device.stuck
            or self.device.retried
            or any(self.device.failures["deregister"])
        )
        try:
            registration = self.pool.register_range(self.base + where[0], where[1], access=access, cache=mode)
        except mpool.RegistrationError as error:
            assert not isinstance(error.__cause__, AssertionError)
            assert may_fail or self.most or (self.held and not self.overlap)
            assert set(self.device.live) - self.device.stuck - self.device.retried <= before
            return
        keys = [segment.key for segment in registration.segments]
        self.assert_served(keys, *where, access)
        if mode != "off" and any(held[2:] == (where, access, mode) for held in self.held) and self.overlap:
            assert self.device.keys == registers or self.last != (where, access, mode), (
                "held regions are shared"
            )
        self.last = where, access, mode
        self.held.append((registration, keys, where, access, mode))
        if not keep:
            self.release(-1)

    @rule(where=ranges, access=accesses)
    def acquire_from_c(self, where, access):
        api = CApi(self.pool)
        if (ticket := api.acquire(self.base + where[0], where[1], access)) >= 0:
            self.assert_served([api.region[2]], *where, access)
            assert api.release(ticket) == 0
        self.last = None

    @precondition(lambda self: self.held)
    @rule(index=st.integers(0, 9))
    def release(self, index):
        registration, keys, _, _, mode = self.held.pop(index % len(self.held))
        registration.release()
        assert mode != "off" or not set(keys) & set(self.device.live) - self.device.stuck
        self.last = None

    @precondition(lambda self: self.held)
    @rule(index=st.integers(0, 9))
    def release_after_a_transfer(self, index):
        registration, *rest = self.held[index := index % len(self.held)]
        if not isinstance(registration, Waiting):
            self.held[index] = Waiting(self.pool, registration), *rest

    @rule(page=st.integers(0, PAGES - 1))
    def remap(self, page):
        # A correct program leaves held bytes alone. Unwatched regions around them are the hard case.
        is_unwatched_in_the_way = not self.overlap and any(mode != "auto" for *_, mode in self.held)
        if (
            not any(page in self.pages(*where) for _, _, where, _, _ in self.held)
            and not is_unwatched_in_the_way
        ):
            self.versions[page] += 1
            map_pages(1, at=self.base + page * PAGE)
            self.last = None

    @rule(
        call=st.sampled_from(["register", "register", "deregister"]),
        number=st.sampled_from([errno.EIO, errno.ENOMEM, errno.EAGAIN]),
        after=st.integers(0, 2),
    )
    def inject(self, call, number, after):
        self.device.failures[call] = [number] + [0] * after

    @rule()
    def flush(self):
        self.pool.flush()
        assert set(self.device.live) == {key for _, keys, *_ in self.held for key in keys} | self.device.stuck

    @invariant()
    def books_agree(self):
        stats, live = self.pool.stats(), self.device.live
        assert (stats.regions, stats.registered_bytes) == (
            len(live),
            PAGE * sum(len(pages) for pages, _ in live.values()),
        )
        assert not self.faults and len(live) <= (self.most or len(live))
        for registration, keys, where, access, _ in self.held:
            assert [segment.key for segment in registration.segments] == keys
            self.assert_served(keys, *where, access)
        busy = {key for _, keys, *_ in self.held for key in keys} | self.device.stuck | self.device.retried
        assert sum(len(live[key][0]) for key in set(live) - busy) <= 8

    def teardown(self):
        if hasattr(self, "runtime"):
            waiting = [each for each, *_ in self.held if isinstance(each, Waiting)]
            for each in waiting:
                each.transfer.set_result(None)
            report = self.runtime.finalize()
            libc.munmap(self.mapping, (PAGES + 2) * PAGE)
            assert set(self.device.live) == self.device.stuck and not self.faults
            assert sum(leak.blocks for leak in report.leaks) == len(self.held) - len(waiting)
            assert sum(error.count for error in report.errors) == len(self.device.stuck)


def compare_with_the_model(monitor, examples):
    options = settings(
        max_examples=examples,
        stateful_step_count=40,
        deadline=None,
        derandomize=True,
        suppress_health_check=list(HealthCheck),
    )
    with malloc_churn():
        run_state_machine_as_test(lambda: CacheModel(monitor), settings=options)


@pytest.mark.parametrize("examples", [50, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("choice", ["auto", "hooks", "userfaultfd"])
def test_the_cache_agrees_with_the_model(monitor, choice, examples):
    compare_with_the_model(choice, examples)
