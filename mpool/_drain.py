"""A cache's deferred work: deregistering doomed regions, and recording what the monitor saw.

Every deregister goes through `Drain._deregister`, after the region is claimed natively, so each gets exactly one.
"""

from _thread import get_ident
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpool import _limits
from mpool._gate import describe
from mpool._locking import run_locked
from mpool._native.layout import EVERYTHING
from mpool._native.loader import immortal, native
from mpool._segments import Segment, segment_at
from mpool._sizes import format_size

if TYPE_CHECKING:
    from mpool._cache import Cache

# A release waits this long for a device that another thread is using, and then leaves its work to that thread.
# The wait is bounded because the other thread may be waiting for this one.
_PATIENCE_SECONDS = 1.0


class Drain:
    def __init__(self, cache: "Cache") -> None:
        self.callbacks: list[Callable[[Segment], object]] = []
        self.failures = 0
        self._cache = cache
        self._is_stuck = self._is_working = False
        self._parting: list[object] = []  # Memory that must outlive the deregisters still to come.

    def catch_up(self, kept: object, patient: bool) -> None:
        """Does the work now, or queues it if this thread is in the middle of an operation."""
        cache, process = self._cache, self._cache.process
        if process.inherited:
            return
        if kept is not None:
            self.keep(kept)
        if process.operations and process.is_in_operation():
            return self.queue()
        if cache.table.pending or self._parting or patient:
            self.run_alone(-1 if patient else _PATIENCE_SECONDS)
        process.run_queued()

    def queue(self) -> None:
        self._cache.process.queued[self] = self.run_alone

    def keep(self, kept: object) -> None:
        """Until the deregisters that are due have been made; for ever, where one may have failed."""
        if self._is_stuck:
            immortal(kept)
        elif self._cache in self._cache.gate.caches:
            self._parting.append(kept)

    def run_alone(self, timeout: float = _PATIENCE_SECONDS) -> None:
        """As an operation of its own, unless the device stays busy for `timeout`."""
        cache = self._cache
        may_call = cache.gate.allows_any_thread or get_ident() not in cache.process.own_threads
        if cache.table.open and not (may_call and self._operate(timeout, self._work)):
            self.queue()

    def _operate(self, timeout: float, work: Callable[[], object]) -> bool:
        cache, token = self._cache, object()
        try:
            cache.process.operations[token] = cache, get_ident()
            return run_locked(cache.gate.turn, timeout, work)
        finally:
            cache.process.operations.pop(token, None)

    def run(self) -> None:
        """Within an operation."""
        with self._cache.gate.turn:
            self._work()

    def _work(self) -> None:
        cache, table = self._cache, self._cache.table
        if cache.gate.is_calling():
            return self.queue()
        is_outermost = not self._is_working  # A callback may bring us back here, with a region still claimed.
        try:
            self._is_working = True
            while table.open:
                table.pending = 0
                parting = len(self._parting) * is_outermost
                if cache.process.world.unreported:
                    self.report_unmapped()
                if table.budget:
                    _limits.keep_idle_budget(cache)
                while table.open and table.doomed.head:
                    self._deregister(0)
                if table.open:
                    del self._parting[:parting]
                if not (table.pending or (self._parting and is_outermost)):
                    break
        except BaseException:
            table.pending = 1
            raise
        finally:
            self._is_working = not is_outermost
        if cache.process.world.monitor_errno:
            cache.process.monitor.warn_of_failure()

    def deregister_now(self, indexes: list[int]) -> None:
        """Held or not."""
        with self._cache.gate.turn:
            for index in indexes:
                self._deregister(index)

    def deregister_within(self, timeout: float, index: int) -> bool:
        return self._operate(timeout, lambda: self._deregister(index))

    def _deregister(self, index: int) -> None:
        cache = self._cache
        claimed: list[int] = []
        done: list[Any] = []
        key = None
        try:
            if not native.claim_region(cache.address, index, claimed):
                return
            if self.callbacks:
                self._call_back(claimed[0])
            key = iter([native.key_of(claimed[0])])
            cache.gate.call("deregister", key, done)
            native.remove_region(cache.address, claimed)
        except BaseException as error:
            was_entered = key is not None and not any(True for _ in key)
            if claimed and was_entered and not done and not isinstance(error, Exception):
                cache.gate.finish_interrupted_deregister(native.key_of(claimed[0]), done)
            if claimed and done:
                native.remove_region(cache.address, claimed)
            elif claimed and not was_entered:
                native.unclaim_region(cache.address, claimed)
                raise
            elif claimed:
                self._give_up(claimed[0], error)
            if not isinstance(error, Exception):
                raise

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
        """The device may still reach the memory, so the region stays in the books, claimed for ever."""
        cache = self._cache
        cache.gate.component.stay_loaded()
        self.failures += 1
        address, nbytes, _ = segment_at(cache, index)
        self.keep_for_ever(cache.process.region(index).start, cache.process.region(index).end)
        cache.context.scope.failure(
            f"{cache.name} could not deregister {format_size(nbytes)} at {address:#x} ({describe(error)}). "
            f"The memory stays mapped, and {cache.gate.component.name} stays loaded."
        )

    def keep_for_ever(self, start: int = 0, end: int = EVERYTHING) -> None:
        """Whatever memory of ours or of a holder's lies in the range is never let go."""
        cache, found = self._cache, list[int]()
        native.list_holders(cache.table.number, start, end, found)
        handles = [cache.process.book.handles[index] for index in found]
        chunks = [chunk for chunk in cache.process.chunks_touching(start, end) if cache in chunk.holds]
        immortal(
            [
                *self._parting,
                *(getattr(handle, "_kept", None) for handle in handles),
                *(chunk.mapping for chunk in chunks),
            ]
        )

    def abandon(self) -> None:
        """Teardown has given up, with regions still registered."""
        self._is_stuck = True
        self.keep_for_ever()

    def finish(self) -> None:
        """Teardown has dealt with every region."""
        if self._cache in self._cache.gate.caches:
            self._cache.gate.caches.remove(self._cache)
        self._cache.process.queued.pop(self, None)
        self._parting.clear()
        self.callbacks.clear()

    def report_unmapped(self) -> None:
        cache, found = self._cache, list[int]()
        native.take_unreported(cache.table.owner, found)
        for address, nbytes, site in zip(found[::3], found[1::3], found[2::3], strict=True):
            cache.context.scope.error(
                "unmapped-while-held",
                "Registered memory was unmapped, moved or discarded while it was held",
                site=site,
                detail=f"Address {address:#x} starts {nbytes:,} bytes registered with {cache.name}, at the stack above",
            )
