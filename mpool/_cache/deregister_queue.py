"""A cache's deferred work: deregistering the regions that are on their way out, and recording what the monitor saw.

A region is deregistered by the one thread that has claimed it, so no call is repeated unless it failed in passing.
Kernels make that call on a native device, where it is all that there is to do. Every other goes through
`DeregisterQueue._deregister`.
"""

import errno
import time
from _thread import get_ident
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import btl
from btl._spi import NativeCalls
from leakcheck._spi import format_size
from mpool._base.interrupts import call_once_into, run_locked, was_consumed
from mpool._cache.idle_budget import IdleBudget
from mpool._cache.index import RegionIndex
from mpool._cache.segments import Segment, segment_at
from mpool._freshness.buffers import extent_kept_by
from mpool._freshness.userfaultfd import userfaultfd_monitor
from mpool._native import layout
from mpool._native.cpython import immortal
from mpool._native.layout import EVERYTHING, WORK_AT_NEXT_CALL, WORK_NOW
from mpool._native.loader import native
from mpool._state.log import DEBUG
from mpool._transport.failures import describe, status_of

# A release waits this long for a device that another thread is using, and then leaves its work to that thread.
# The wait is bounded because the other thread may be waiting for this one.
_PATIENCE_SECONDS = 1.0
_NEXT_IN_QUEUE = 0
# A deregister that fails with one of these did nothing, and may succeed later.
_PASSING_FAILURES = (errno.EAGAIN, errno.EINTR)
_RETRIES_AT_CALLS = 8
_RETRY_PAUSES = (0.0, 0.001, 0.01, 0.05)  # In seconds, where the caller waits for the region to be gone.
_REASONS = {
    layout.POOL_FULL: "evicted to stay within the pool's most regions or bytes",
    layout.OVER_IDLE_BUDGET: "evicted to stay within max_idle_bytes",
    layout.DEVICE_FULL: "evicted because a device is full",
    layout.FLUSHED: "flushed",
    layout.FORKING: "given up so that a fork need not copy it",
    layout.UNMAPPED: "invalidated because its memory was unmapped, moved or discarded",
    layout.INVALIDATED: "invalidated by the program",
    layout.OWNER_ENDED: "invalidated because its owner ended or moved",
    layout.UNWATCHED: "its memory is no longer watched",
    layout.REPLACED: "replaced by a region that overlaps it",
}

# The registrations and batches whose release is waiting for a deregister. They have no record any more, and another
# thread may be the one to learn that the deregister failed. It finds their memory here.
releasing: set[Any] = set()


class _Retry(NamedTuple):
    """A region that stays claimed, since its deregister is to be tried again."""

    failures: int
    error: Exception
    kept: object  # The memory that the device may still reach.


def _finish(calls: NativeCalls, failure: int, key: btl.Key) -> None:
    calls.finish_deregister(key, failure)


def _flattened(kept: object) -> list[object]:
    return [each for part in kept for each in _flattened(part)] if isinstance(kept, list) else [kept]


class DeregisterQueue:
    def __init__(self, cache: RegionIndex, budget: IdleBudget) -> None:
        self.callbacks: list[Callable[[Segment], object]] = []
        self.failures = 0
        self._cache, self._budget = cache, budget
        self._operations = cache.context.operations
        self._is_stuck = self._is_working = self._is_finished = False
        self._kept: list[object] = []  # Memory that must outlive the deregisters still to come.
        # Such memory once they are made. It is dropped after the operation.
        self._free_to_go: list[object] = []
        self._retries: dict[int, _Retry] = {}  # By the region's slot.

    def catch_up(self, kept: object = None, *, patient: bool = False) -> None:
        """Does the waiting work now, or defers it if this thread is in the middle of an operation.

        `kept` stays alive until that work is done. A patient call waits for a busy device however long it takes.
        """
        cache, operations = self._cache, self._operations
        if cache.tables.inherited:
            return
        if kept is not None:
            self.keep(kept)
        if (operations.in_flight and operations.includes_this_thread()) or cache.gate.is_calling():
            return self.defer()
        if cache.table.has_work or self._kept or patient:
            self.run_alone(-1 if patient else _PATIENCE_SECONDS)
        if patient and self._retries:
            self._operate(-1, self._retry_patiently)
            self.run_alone()
        operations.run_deferred()

    def run_for_ending_owner(self) -> None:
        """Like `catch_up`, but it calls no other pool's device.

        A by_address device cannot wait until an operation that the collector interrupted has ended, since the memory
        is gone by then. Only a call into the device itself makes it wait.
        """
        if self._operations.includes_this_thread() and not self._cache.by_address:
            return self.defer()
        while not self.run_alone() and self._cache.gate.drainers:
            pass  # The thread that has the device is waiting for the GPU, and not for us.

    def defer(self) -> None:
        self._operations.deferred[self] = self.run_alone

    def keep(self, kept: object) -> None:
        """Keeps an object alive until the deregisters that are due have been made; for ever, if teardown gave up."""
        if self._is_stuck:
            immortal(kept)
        elif not self._is_finished:
            self._kept.append(kept)
            self._flag_work_for_python()

    def _flag_work_for_python(self) -> None:
        if not self._cache.tables.inherited:
            native.flag_work(self._cache.address, WORK_NOW)

    def run_alone(self, timeout: float = _PATIENCE_SECONDS) -> bool:
        """Empties the queue as an operation of its own. If the device stays busy, it defers that and returns False."""
        cache = self._cache
        may_call = cache.gate.allows_any_thread or get_ident() not in self._operations.own_threads
        if is_deferred := cache.table.open and not (may_call and self._operate(timeout, self._work)):
            self.defer()
        # Outside the operation, so that an owner which ends here has its own regions deregistered before it is freed.
        self._free_to_go = []
        return not is_deferred

    def _operate(self, timeout: float, work: Callable[[], object]) -> bool:
        in_flight, token = self._operations.in_flight, object()
        try:
            in_flight[token] = self._cache, get_ident()
            return run_locked(self._cache.gate.call_lock, timeout, work)
        finally:
            in_flight.pop(token, None)

    def run(self) -> None:
        """Empties the queue. Call it inside `Cache.operate`, so that teardown waits for it."""
        with self._cache.gate.call_lock:
            self._work()
        if self._free_to_go:
            self.defer()

    def _work(self) -> None:
        cache, table = self._cache, self._cache.table
        if cache.gate.is_calling():
            return self.defer()
        is_outermost = not self._is_working  # A callback may bring us back here, with a region still claimed.
        try:
            self._is_working = True
            may_retry = is_outermost and get_ident() not in self._operations.own_threads
            if self._retries and may_retry:
                self._retry_due()
            while table.open:
                native.clear_work(cache.address)
                free_to_go = len(self._kept) if is_outermost else 0
                if cache.tables.header.unreported:
                    self.report_unmapped()
                if table.budget:
                    self._budget.enforce(cache)
                while table.open and table.pending_deregister.head:
                    self._deregister(_NEXT_IN_QUEUE)
                if self._retries and may_retry and not cache.overlap:
                    self._retry_patiently()  # The region is in the way of the next request for its addresses.
                if table.open:
                    self._free_to_go += self._kept[:free_to_go]
                    del self._kept[:free_to_go]
                if not (table.has_work or (self._kept and is_outermost)):
                    break
        except BaseException:
            table.has_work = WORK_NOW
            raise
        finally:
            self._is_working = not is_outermost
        if self._retries and self._has_retries_due():
            native.flag_work(cache.address, WORK_AT_NEXT_CALL)
        if cache.tables.header.monitor_errno and get_ident() not in self._operations.own_threads:
            userfaultfd_monitor().warn_of_failure()

    def _has_retries_due(self) -> bool:
        return any(retry.failures <= _RETRIES_AT_CALLS for retry in list(self._retries.values()))

    def _retry_due(self) -> None:
        for index, retry in list(self._retries.items()):
            if retry.failures <= _RETRIES_AT_CALLS and self._cache.table.open:
                self._deregister(index)

    def _retry_patiently(self) -> None:
        for pause in _RETRY_PAUSES:
            if self._has_retries_due():
                time.sleep(pause)
                self._retry_due()

    def _deregister_finally(self, index: int) -> None:
        """Nothing comes after this, so a passing failure is tried again here, and then given up."""
        self._deregister(index)
        for pause in _RETRY_PAUSES:
            if index in self._retries:
                time.sleep(pause)
                self._deregister(index)
        if retry := self._retries.get(index):
            immortal(retry.kept)
            self._give_up(index, retry.error)
            del self._retries[index]

    def deregister_now(self, indexes: list[int]) -> None:
        """Deregisters these regions now, even if a caller still holds them."""
        with self._cache.gate.call_lock:
            for index in indexes:
                self._deregister_finally(index)

    def deregister_within(self, timeout: float, index: int) -> bool:
        """The same for one region, as an operation of its own. Returns False if the device stays busy."""
        return self._operate(timeout, lambda: self._deregister_finally(index))

    def _deregister(self, index: int) -> None:
        cache, retry = self._cache, self._retries.get(index)
        claimed: list[int] = []
        done: list[Any] = []
        key = failure = status = None
        try:
            try:
                if retry:
                    cache.tables.note(index).failure = 0
                    claimed += [index]  # No signal is looked for between these two lines.
                    del self._retries[index]
                elif not native.claim_region(cache.address, index, claimed):
                    return
                elif self.callbacks:
                    self._call_back(claimed[0])
                if cache.gate.fences and not self._has_cooled(claimed[0]):
                    cache.gate.drain()
                if cache.log.wants(DEBUG):
                    self._log_deregister(claimed[0])
                key = iter([native.key_of(claimed[0])])
                # A kernel has made the call already. Its errno stays until a retry, so no Ctrl-C can repeat the call.
                if cache.gate.native and (status := cache.tables.note(claimed[0]).failure):
                    call_once_into(done, partial(_finish, cache.gate.native, status), key)
                else:
                    cache.gate.call("deregister", key, done)
                if retry or cache.loans:
                    self._free_to_go.append((retry, cache.loans.pop(claimed[0], None)))
                native.remove_region(cache.address, claimed)
            except Exception as error:
                failure = error
                if done or not (key and was_consumed(key)):
                    raise  # It did not come from the device.
                self._settle(claimed, done, retry, error)
        except BaseException as error:
            # The two lists and the iterator say how far it got. If Ctrl-C came while a failure was being
            # settled, the failure still decides what becomes of the region.
            is_answer_unread = status and not (done or failure)  # The next pass reads the errno again.
            if claimed and key and was_consumed(key) and not is_answer_unread:
                if not (done or failure):
                    cache.gate.finish_interrupted_deregister(native.key_of(claimed[0]), done)
                self._settle(claimed, done, retry, failure or error)
            elif claimed:
                self._kept.append(retry)
                native.unclaim_region(cache.address, claimed)
            raise
        finally:
            failure = None  # Its traceback refers to this frame.

    def _has_cooled(self, index: int) -> bool:
        """An open heap gives back a chunk only after each of its blocks has been behind a fence."""
        kind = (self._cache.tables.region(index).state >> layout.KIND_SHIFT) & layout.KIND_BITS
        return kind == layout.CHUNK and bool(self._cache.table.open)

    def _settle(
        self, claimed: list[int], done: list[Any], retry: _Retry | None, error: BaseException
    ) -> None:
        """Deals with a region after an error, once its device has been called. It is safe to repeat."""
        index = claimed[0]
        if done:
            self._cache.loans.pop(index, None)
            native.remove_region(self._cache.address, claimed)
        elif isinstance(error, Exception) and status_of(error) in _PASSING_FAILURES:
            failures, kept = (retry.failures, retry.kept) if retry else (0, self._memory_under(index))
            self._retries[index] = _Retry(failures + 1, error.with_traceback(None), kept)
        else:
            immortal(retry)
            self._give_up(index, error)

    def _log_deregister(self, index: int) -> None:
        cache, region = self._cache, self._cache.tables.region(index)
        where = f"{format_size(region.end - region.start)} at {cache.from_index(region.start)[0]:#x}"
        otherwise = "released, and not kept idle" if cache.table.open else "its transport is being unloaded"
        cache.log.note(
            DEBUG,
            f"{cache.name} deregisters {where}: {_REASONS.get(cache.tables.note(index).reason, otherwise)}",
        )

    def _call_back(self, index: int) -> None:
        segment = segment_at(self._cache, index)
        for callback in list(self.callbacks):
            try:
                callback(segment)
            except Exception as error:
                self._cache.context.scope.failure(
                    f"An on_deregister callback of {self._cache.name} failed ({describe(error)})"
                )

    def _give_up(self, index: int, error: BaseException) -> None:
        """The device may still reach the memory, so the region stays in the index, claimed for ever."""
        cache = self._cache
        cache.gate.component.stay_loaded()
        address, nbytes, _ = segment_at(cache, index)
        immortal(kept := self._memory_under(index))
        is_chunk = (cache.tables.region(index).state >> layout.KIND_SHIFT) & layout.KIND_BITS == layout.CHUNK
        extents = filter(None, map(extent_kept_by, _flattened(kept)))
        fate = (
            "The memory stays mapped"
            if is_chunk or any(start < address + nbytes and address < end for start, end in extents)
            else "The memory is the program's, so the device may still reach it after it is freed"
        )
        cache.context.scope.failure(
            f"{cache.name} could not deregister {format_size(nbytes)} at {address:#x} ({describe(error)}). "
            f"{fate}, and {cache.gate.component.name} stays loaded."
        )
        self.failures += 1

    def _memory_under(self, index: int) -> list[object]:
        region = self._cache.tables.region(index)
        return [self._cache.loans.get(index), *self._memory_in(region.start, region.end)]

    def _memory_in(self, start: int, end: int) -> list[object]:
        """The objects that keep the memory in this range in place, whether a heap's or a holder's."""
        chunks = [heap.mappings_touching(start, end) for heap in self._cache.heaps[:]]
        handles = self._cache.holder_handles(start, end) + self._releasing()
        return [*[getattr(handle, "_kept", None) for handle in handles], *self._kept, *chunks]

    def _releasing(self) -> list[object]:
        return [handle for handle in list(releasing) if handle._parent is self._cache]

    def abandon(self) -> None:
        """Teardown calls this when it gives up, with regions still registered."""
        self._is_stuck = True
        immortal([self._retries, self._cache.loans, *self._memory_in(0, EVERYTHING)])

    def finish(self) -> None:
        """Teardown calls this once it has dealt with every region."""
        self._is_finished = True
        self._operations.deferred.pop(self, None)
        releasing.difference_update(self._releasing())  # Ctrl-C can leave one there.
        self._kept.clear()
        self._free_to_go.clear()
        self.callbacks.clear()

    def report_unmapped(self) -> None:
        """Records an error for each registration whose bytes the monitor saw unmapped."""
        cache, found = self._cache, list[int]()
        native.take_unreported(cache.table.ledger_owner, found)
        for address, nbytes, site in zip(found[::3], found[1::3], found[2::3], strict=True):
            cache.context.scope.error(
                "unmapped-while-held",
                "Registered memory was unmapped, moved or discarded while it was held",
                site=site,
                detail=f"Address {address:#x} starts {nbytes:,} bytes registered with {cache.name}, at the stack above",
            )
