"""A pool's registration cache: its index, its deregistration queue, and the operations that run on it."""

from _thread import get_ident
from _tracemalloc import is_tracing
from collections.abc import Callable
from typing import Any, TypeVar

from btl._spi import charges_the_user
from leakcheck._spi import Opaque
from mpool._base.errors import MpoolError
from mpool._cache.deregister_queue import DeregisterQueue
from mpool._cache.idle_budget import IdleBudget
from mpool._cache.index import KEEPING_MODES, RegionIndex, region_of
from mpool._cache.memlock import HugePageMeter
from mpool._freshness.monitors import Monitor
from mpool._native import layout
from mpool._native.loader import native
from mpool._state.context import Context
from mpool._state.fork import PerProcess
from mpool._state.log import DEBUG
from mpool._state.waits import Waits
from mpool._transport.gate import DeviceGate

Result = TypeVar("Result")


class Cache(RegionIndex):
    def __init__(self, context: Context, gate: DeviceGate, budget: IdleBudget) -> None:
        super().__init__(context, gate)
        self.budget = budget
        self.queue = DeregisterQueue(self, budget)
        self.peers = caches().open  # Every open cache of the process, this one too.
        self.sharers: list[Cache] = gate.sharers
        self.c_table: layout.CacheTable | None = None
        self.waits = Waits(context, self.name)
        self.monitor: Monitor | None = None  # Found at the first miss that needs one.
        self.uncacheable = 0  # Misses whose region goes at its last release, though the mode would keep it.
        self.unwatched_misses = 0  # Those under "auto" whose memory no monitor could watch.
        self.charges_the_user = charges_the_user(gate.device)
        self.meter = HugePageMeter() if self.charges_the_user and context.idle_limit_is_memlocks else None
        self._suits_native_calls = self.overlap and bool(self.table.fast_path)
        if self.meter:
            self.table.small_stretches = self.meter.address

    def open(self) -> None:
        self.sharers.append(self)
        if not self.overlap and len(self.sharers) > 1:
            self.sharers.remove(self)
            raise MpoolError(
                f"{self.name} forbids overlap, so it belongs to one runtime at a time, and another has it"
            )
        self.peers.append(self)
        self.budget.add(self, self.queue.defer)
        native.open_cache(self.address)
        for sharer in self.sharers[:]:
            sharer.review_native_calls()

    def review_native_calls(self) -> bool:
        """Decides whether kernels may call the device by themselves. Returns whether they may on this thread, now.

        They may not while anything in Python is to hear of each call, or must count another runtime's regions too. A
        C thread cannot ask, so it goes by the last answer.
        """
        gate, operations = self.gate, self.context.operations
        is_native = (
            self._suits_native_calls and gate.native is not None and gate.native.stand_for(gate.device)
        )
        is_fit, has_limit = is_native and not (is_tracing() or self.log.wants(DEBUG)), gate.device.max_regions
        # There is no call in this statement, so no other thread can add a callback or a sharer halfway through it.
        is_allowed = self.table.may_call_device = is_fit and not (
            self.queue.callbacks or (has_limit and self.sharers[1:])
        )
        if operations.in_flight and operations.includes_this_thread():
            return False
        return is_allowed and (gate.allows_any_thread or get_ident() not in operations.own_threads)

    def close(self) -> None:
        """Refuses new work. The regions stay until teardown deregisters them."""
        native.close_cache(self.address)
        self.budget.remove(self)
        if self in self.peers:
            self.peers.remove(self)

    def finish(self) -> None:
        """Teardown calls this once it has dealt with every region."""
        if self in self.sharers:
            self.sharers.remove(self)
        self.queue.finish()

    def figures(self) -> dict[str, int]:
        table = self.table
        if table.open and table.regions:
            native.sync_unmap_events()  # So that an unmap that has returned is counted.
        hits = self.hits + table.hits
        if table.hit_counters:
            counters = (layout.HitCounter * layout.HIT_COUNTERS).from_address(table.hit_counters)
            hits += sum(counter.hits + counter.guest_hits for counter in counters)
        return {
            "hits": hits,
            "misses": self.misses + table.misses,
            "uncacheable": self.uncacheable + table.shared_misses * (self.defaults.cache in KEEPING_MODES),
            "evictions": table.evictions,
            "invalidations": table.invalidations,
            "deregister_failures": self.queue.failures,
            "regions": table.regions,
            "registered_bytes": table.nbytes,
            "peak_registered_bytes": table.peak_bytes,
            "total_registered_bytes": table.total_bytes,
        }

    def bring_ledger_up_to_date(self) -> None:
        """Adds what native code could not write down at the time."""
        if self.tables.header.unreported:
            self.queue.report_unmapped()
        while self.c_table is not None and not native.record_lockfree_refs(self.address):
            self.tables.grow_records()

    def operate(self, holds: list[int], work: Callable[..., Result], *arguments: Any) -> Result:
        """Runs `work` as one operation: teardown waits for it, and if it fails, `holds` are undone.

        The kernels add each hold that `work` takes to that list themselves. So however it ends, even by
        KeyboardInterrupt, the list says what to undo.
        """
        in_flight, token = self.context.operations.in_flight, object()
        try:
            try:
                in_flight[token] = self, get_ident()
                if not self.table.open:
                    raise self.refusal()
                if self.overlap:
                    return work(*arguments)
                # A miss here reads the ledger to learn who holds a neighbouring region. So no other thread may be
                # between taking a hold and recording it.
                with self.gate.call_lock:
                    return work(*arguments)
            except BaseException:
                try:
                    self._undo(holds)
                finally:
                    if holds:  # Ctrl-C came while a failure was being undone.
                        self._undo(holds)
                raise
        finally:
            in_flight.pop(token, None)

    def _undo(self, holds: list[int]) -> None:
        if not holds or self.tables.inherited:
            return
        if not self.table.open:  # Teardown may have stopped waiting for us, and would not see these.
            self.queue.deregister_now([region_of(hold) for hold in reversed(holds) if hold & layout.FRESH])
        native.drop_holds(self.address, holds, 0, True)
        self.queue.defer()


class _Caches(Opaque):
    def __init__(self) -> None:
        self.open: list[Cache] = []


caches = PerProcess(_Caches)
