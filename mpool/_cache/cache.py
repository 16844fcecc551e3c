"""A pool's registration cache: its index, its deregistration queue, and the operations that run on it."""

from _thread import get_ident
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from btl._spi import charges_the_user
from leakcheck._spi import Opaque, format_size
from mpool._base.alignment import PAGE
from mpool._base.errors import MpoolError
from mpool._cache.deregister_queue import DeregisterQueue
from mpool._cache.idle_budget import IdleBudget
from mpool._cache.index import RegionIndex
from mpool._cache.memlock import HugePageMeter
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
        self.table.callbacks = id(self.queue.callbacks)
        self.peers = caches().open  # Every open cache of the process, this one too.
        self.sharers: list[Cache] = gate.sharers
        self.c_table: layout.CacheTable | None = None
        self.waits = Waits(context, self.name)
        self.uncacheable = 0  # Misses whose region goes at its last release, though the mode would keep it.
        self.unwatched_misses = 0  # Those under "auto" whose memory no monitor could watch.
        self.charges_the_user = charges_the_user(gate.device)
        self.meter = HugePageMeter() if self.charges_the_user and context.idle_limit_is_memlocks else None
        self.plans: dict[int, list[int]] = {}  # By thread, the holds that it has yet to record.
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
            # Python counts the regions of another runtime, and limits the cover of a hold to whole pages.
            shares_a_limit = bool(self.gate.device.max_regions and self.sharers[1:])
            sharer.table.needs_plans = shares_a_limit or self.alignment > PAGE or not sharer.table.fast_path
        native.choose_route(self.address)

    def refuse(self, thread: int) -> NoReturn:
        """The kernels call this where the cache is closed, or with a thread that keeps the device for too long."""
        raise self.gate.stall_error(thread) if thread else self.refusal()

    def after_register(self, index: int) -> None:
        if self.log.wants(DEBUG):
            address, nbytes, *_ = self.request_for(index)
            self.log.note(DEBUG, f"{self.name} registered {format_size(nbytes)} at {address:#x}")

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
            "uncacheable": self.uncacheable + table.shared_misses,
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
        for heap in self.heaps[:]:
            heap.report_losses()
        while self.c_table is not None and not native.record_lockfree_refs(self.address):
            self.tables.grow_records()

    def operate(self, holds: list[int], work: Callable[..., Result], *arguments: Any) -> Result:
        """Runs `work` as one operation: teardown waits for it, and if it fails, `holds` are undone."""
        thread = get_ident()
        outer = self.plans.get(thread)
        try:
            self.plans[thread] = holds
            result: Result = native.operate(self.address, holds, partial(work, *arguments), 0)
            return result
        finally:
            if outer is None:
                self.plans.pop(thread, None)
            else:
                self.plans[thread] = outer


class _Caches(Opaque):
    def __init__(self) -> None:
        self.open: list[Cache] = []


caches = PerProcess(_Caches)
