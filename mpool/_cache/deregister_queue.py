"""What the kernels leave to Python when regions go: who is told, what a failure means, and work that has to wait."""

import errno
import os
import time
from _thread import get_ident
from collections.abc import Callable
from functools import partial
from typing import cast

import btl
from leakcheck._spi import format_size
from mpool._cache.idle_budget import IdleBudget
from mpool._cache.index import RegionIndex
from mpool._cache.segments import Segment, segment_at
from mpool._freshness.buffers import extents_kept_by
from mpool._freshness.userfaultfd import userfaultfd_monitor
from mpool._native import layout
from mpool._native.cpython import immortal
from mpool._native.layout import EVERYTHING, FOR_EVER, WORK_AT_NEXT_CALL, WORK_NOW
from mpool._native.loader import native
from mpool._state import operations
from mpool._state.context import Context
from mpool._state.log import DEBUG
from mpool._transport.failures import describe, status_of

_PATIENCE_SECONDS = 1.0  # For a device that another thread is using. That thread may be waiting for this one.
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
    layout.FILE_CHANGED: "invalidated because its file has changed",
    layout.AT_RISK: "invalidated because its pages may have changed, or lost their access",
    layout.REPLACED: "replaced by a region that overlaps it",
}


def _nanoseconds(seconds: float | None) -> int:
    return FOR_EVER if seconds is None else int(seconds * 1e9)


class DeregisterQueue:
    def __init__(self, cache: RegionIndex, budget: IdleBudget) -> None:
        self.callbacks: list[Callable[[Segment], object]] = []
        self._given_up: dict[int, int] = {}  # By a region's serial, the thread that reports it.
        self._cache, self._budget = cache, budget
        self._is_stuck = self._is_finished = False
        self._kept: list[object] = []  # Memory that was released during teardown.

    @property
    def failures(self) -> int:
        return len(self._given_up)

    def catch_up(self, patient: int = False) -> None:
        """Does the waiting work now, or defers it if this thread is in the middle of an operation.

        A patient call waits for a busy device however long it takes, and tries again after a failure that may pass.
        """
        cache = self._cache
        if cache.tables.inherited:
            return
        if operations.includes_this_thread():
            return self.defer()
        if cache.table.has_work or patient:
            self.run(None if patient else _PATIENCE_SECONDS)
        if patient and cache.table.failed.head:
            self._retry_patiently(None)
            self.run()
        operations.run_deferred()

    def defer(self) -> None:
        operations.deferred[self] = self.run

    def run(self, timeout: float | None = _PATIENCE_SECONDS) -> bool:
        """Does the waiting work. If the device cannot be called from here, or stays busy, it defers that instead."""
        cache, table, is_ours = self._cache, self._cache.table, get_ident() in operations.own_threads
        is_done = cache.gate.allows_any_thread or not is_ours
        try:
            if is_done and table.failed.head and not is_ours:
                self._retry_due(timeout)
            while is_done and table.open:
                native.take_work(cache.address)
                if cache.tables.header.unreported:
                    self.report_unmapped()
                if table.budget:
                    self._budget.enforce(cache)
                if table.has_work:
                    is_done = bool(native.deregister_queued(cache.address, _nanoseconds(timeout)))
                self._settle()
                if table.failed.head and not (is_ours or cache.overlap):
                    self._retry_patiently(timeout)  # It is in the way of the next request for its addresses.
                if not table.has_work & ~WORK_AT_NEXT_CALL:
                    break
        except BaseException:
            native.flag_work(cache.address, WORK_NOW)
            raise
        if table.open and not is_done:
            self.defer()
        if table.failed.head and self._due_for_retry():
            native.flag_work(cache.address, WORK_AT_NEXT_CALL)
        if cache.tables.header.monitor_errno and not is_ours:
            userfaultfd_monitor().warn_of_failure()
        return is_done

    def await_others(self, timeout: float | None) -> None:
        """On a concurrent device, other threads may still be deregistering what this one found queued."""
        if self._cache.table.deregistering and not native.is_in_device(self._cache.address):
            native.await_deregisters(self._cache.address, 0, EVERYTHING, _nanoseconds(timeout))

    def _failed(self) -> list[tuple[int, int]]:
        """The slot and serial of each region whose failure is not final yet."""
        found: list[int] = []
        native.list_failed(self._cache.address, found)
        return list(zip(found[::2], found[1::2], strict=True))

    def _due_for_retry(self) -> list[tuple[int, int]]:
        return [
            each for each in self._failed() if self._cache.tables.note(each[0]).failures <= _RETRIES_AT_CALLS
        ]

    def _retry_due(self, timeout: float | None) -> None:
        self._settle()
        for index, serial in self._due_for_retry():
            if self._cache.table.open and not self._cache.gate.is_calling():
                native.deregister_now(self._cache.address, index, serial, _nanoseconds(timeout))
        self._settle()

    def _retry_patiently(self, timeout: float | None) -> None:
        for pause in _RETRY_PAUSES:
            if self._due_for_retry():
                time.sleep(pause)
                self._retry_due(timeout)

    def deregister_now(self, index: int, serial: int, timeout: float | None = None) -> bool:
        """Even if a caller still holds it. A failure is tried again here, and then given up.

        Returns False if the device stays busy.
        """
        self._settle()
        for pause in (None, *_RETRY_PAUSES):
            if pause is not None:
                time.sleep(pause)
            if not native.deregister_now(self._cache.address, index, serial, _nanoseconds(timeout)):
                return False
            self._settle()
            if not (self._cache.table.failed.head and (index, serial) in self._failed()):
                return True
        self._settle(index)
        return True

    def _settle(self, hopeless: int = 0) -> None:
        """Gives up each failed deregister that will not pass. It is safe to repeat."""
        cache = self._cache
        for index, serial in self._failed() if cache.table.failed.head else ():
            failure, error = cache.tables.note(index).failure, native.noted_objects(index)[2]
            key = native.key_of(index)
            if (index, serial) not in self._failed() or not failure:
                continue  # Another thread has tried again.
            if failure != layout.RAISED:
                error = self._error_for(key, failure)
            elif not isinstance(error, Exception):
                finish = partial(cache.gate.finish_interrupted_deregister, key)
                error = None if native.operate(cache.address, [], finish, layout.EVEN_IF_CLOSED) else error
            if error is None:
                native.settle_failure(cache.address, index, serial, True)
            elif (
                index == hopeless
                or not isinstance(error, Exception)
                or status_of(error) not in _PASSING_FAILURES
            ):
                self._give_up(index, serial, error)
            else:
                error.with_traceback(None)

    def _error_for(self, key: object, failure: int) -> Exception | None:
        """A native device's errno may mean that the region is gone all the same."""
        try:
            if calls := self._cache.gate.native:
                calls.finish_deregister(cast(btl.Key, key), failure)
                return None
        except Exception as error:
            return error
        return OSError(failure, os.strerror(failure))

    def before_deregister(self, index: int) -> None:
        cache, note = self._cache, self._cache.tables.note(index)
        segment = segment_at(cache, index)
        for callback in [] if note.failures else list(self.callbacks):
            try:
                callback(segment)
            except Exception as error:
                cache.context.scope.failure(
                    f"An on_deregister callback of {cache.name} failed ({describe(error)})"
                )
        # An open heap gives back a chunk only after each of its blocks has been behind a fence.
        is_given_back = self._is_chunk(index) and not cache.tables.region(index).state & layout.STALE
        if cache.gate.fences and not (is_given_back and cache.table.open):
            cache.gate.fences.drain()
        if cache.log.wants(DEBUG):
            otherwise = (
                "released, and not kept idle" if cache.table.open else "its transport is being unloaded"
            )
            where = f"{format_size(segment.nbytes)} at {segment.address:#x}"
            cache.log.note(DEBUG, f"{cache.name} deregisters {where}: {_REASONS.get(note.reason, otherwise)}")

    def _is_chunk(self, index: int) -> bool:
        return self._cache.tables.region(index).state >> layout.KIND_SHIFT & layout.KIND_BITS == layout.CHUNK

    def _give_up(self, index: int, serial: int, error: BaseException) -> None:
        """The device may still reach the memory, so the region stays in the index, claimed for ever."""
        cache, region = self._cache, self._cache.tables.region(index)
        cache.gate.component.stay_loaded()
        address, nbytes, *_ = segment_at(cache, index)
        immortal(kept := [*native.noted_objects(index)[:2], *self._memory_in(region.start, region.end)])
        extents = extents_kept_by(kept)
        fate = (
            "The memory stays mapped"
            if self._is_chunk(index)
            or any(start < address + nbytes and address < end for start, end in extents)
            else "The memory is the program's, so the device may still reach it after it is freed"
        )
        # After Ctrl-C, twice is better than never.
        if self._given_up.setdefault(serial, get_ident()) == get_ident():
            cache.context.scope.failure(
                f"{cache.name} could not deregister {format_size(nbytes)} at {address:#x} ({describe(error)}). "
                f"{fate}, and {cache.gate.component.name} stays loaded."
            )
        native.settle_failure(cache.address, index, serial, False)

    def _memory_in(self, start: int, end: int) -> list[object]:
        """The objects that keep the memory in this range in place, whether a heap's or a holder's."""
        chunks = [heap.mappings_touching(start, end) for heap in self._cache.heaps[:]]
        handles = self._cache.holder_handles(start, end)
        return [*[getattr(handle, "_kept", None) for handle in handles], *self._kept, *chunks]

    def keep_for_teardown(self, kept: object) -> None:
        """A closed cache does not count holds, so this keeps released memory until every region has gone."""
        if self._is_stuck:
            immortal(kept)
        elif not self._is_finished:
            self._kept.append(kept)

    def abandon(self) -> None:
        """Teardown calls this when it gives up, with regions still registered."""
        self._is_stuck = True
        immortal(self._memory_in(0, EVERYTHING))

    def finish(self) -> None:
        """Teardown calls this once it has dealt with every region."""
        self._is_finished = True
        operations.deferred.pop(self, None)
        native.drop_objects(self._cache.address)
        self._kept.clear()
        self.callbacks.clear()

    def report_unmapped(self) -> None:
        """Records an error for each registration whose bytes the monitor saw unmapped."""
        cache, found = self._cache, list[int]()
        native.take_unreported(cache.table.ledger_owner, found)
        report_each_unmapped(
            cache.context, found, lambda nbytes: f"{nbytes:,} bytes registered with {cache.name}"
        )


def report_each_unmapped(context: Context, found: list[int], what: Callable[[int], str]) -> None:
    """`found` has an address, a size and a call site for each. `what` words the memory of that size."""
    for address, nbytes, site in zip(found[::3], found[1::3], found[2::3], strict=True):
        context.scope.error(
            "unmapped-while-held",
            "Registered memory was unmapped, moved or discarded while it was held",
            site=site,
            detail=f"Address {address:#x} starts {what(nbytes)}, at the stack above",
        )
