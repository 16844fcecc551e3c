"""The eviction rule for `max_idle_bytes`, which is one budget for all the pools of a runtime.

Where it comes from RLIMIT_MEMLOCK, the spare chunks of the runtime's heaps count against it too. Either side may use
what the other does not, and each can claim half. Such a budget is only for the devices that Linux charges. Most do not
say whether it does, so they count until the budget first matters, and Linux's own count then decides.
"""

import ctypes
from collections.abc import Callable

from btl._spi import items_of
from leakcheck._spi import format_size
from mpool._cache.index import ChunkHeap, RegionIndex
from mpool._cache.memlock import locked_and_pinned_bytes
from mpool._native import layout
from mpool._native.loader import native
from mpool._state import operations
from mpool._state.context import Context
from mpool._state.log import WARNING, log
from mpool._state.waits import due

_EVICTIONS_BEFORE_ADVICE = 32


def _host_bytes(cache: RegionIndex) -> int:
    regions = map(cache.tables.region, cache.regions(0, layout.HOST_LIMIT))
    return sum(region.end - region.start for region in regions if region.state & layout.PHASE)


class IdleBudget:
    """The kernels keep its count of idle bytes, and flag work when the count passes the limit."""

    def __init__(self, context: Context) -> None:
        limit = context.settings.max_idle_bytes
        # The automatic limit comes from RLIMIT_MEMLOCK, which device memory does not count against.
        counts_below = layout.HOST_LIMIT if context.idle_limit_is_automatic else layout.EVERYTHING
        self.table = layout.IdleBudget(0, limit or 0, counts_below, whole=limit or 0)
        self._address = 0 if limit is None else ctypes.addressof(self.table)
        self._most_for_a_heap: int = context.settings.pool_spare_bytes
        self._context = context
        self._charged_at_start = locked_and_pinned_bytes() if context.idle_limit_is_memlocks else 0
        self._members: dict[RegionIndex, Callable[[], None]] = {}
        self._calls_when_last_seen: dict[RegionIndex, int] = {}

    def add(self, cache: RegionIndex, defer_deregisters: Callable[[], None]) -> None:
        if not self._context.idle_limit_is_memlocks:
            cache.is_charged = True
        elif cache.is_charged is False:
            return
        elif not self._members:
            self.table.evictions_until_advice = _EVICTIONS_BEFORE_ADVICE
            due.add(self)
        cache.table.budget = self._address
        self._members[cache] = defer_deregisters
        self._count_members()

    def remove(self, cache: RegionIndex) -> None:
        self._members.pop(cache, None)
        self._count_members()
        self._calls_when_last_seen.pop(cache, None)
        if not self._members:
            due.discard(self)

    def _count_members(self) -> None:
        members = list(self._members)
        self.table.caches = len(members) if all(cache.is_charged for cache in members) else 0

    def _ask_who_is_charged(self) -> None:
        if self.table.caches or not self._members:
            return
        sizes = {cache: _host_bytes(cache) for cache in list(self._members)}
        now, known = locked_and_pinned_bytes(), sum(sizes[cache] for cache in sizes if cache.is_charged)
        for cache, nbytes in sizes.items():
            if cache.is_charged is None and nbytes:
                # Half is enough, since regions may overlap. Where the count cannot be read, it may be so.
                cache.is_charged = now is None or 2 * (now - (self._charged_at_start or 0) - known) >= nbytes
                if not cache.is_charged:
                    native.leave_budget(cache.address)
                    self.remove(cache)
        self._count_members()

    def poll(self, is_at_limit: bool) -> int | None:
        if self.table.evictions_until_advice != 1:
            return 0
        self.table.evictions_until_advice = 0
        limit, budget = format_size(self._context.memlock_limit or 0), format_size(self.table.whole)
        log().note(
            WARNING,
            f"mpool: the cache keeps evicting idle regions, because RLIMIT_MEMLOCK is {limit}, which leaves {budget} "
            "for them. Raise the limit with `ulimit -l`, or with `docker run --ulimit memlock=-1`.",
        )
        operations.run_deferred()
        return None

    def _is_exceeded(self) -> bool:
        return self.table.idle_bytes > self.table.limit

    def _heaps(self) -> set[ChunkHeap]:
        return {heap for cache in list(self._members) for heap in cache.heaps[:] if heap.spare_share}

    def _set_share(self, heap: ChunkHeap, nbytes: int) -> None:
        heap.table.spare_limit += nbytes - heap.spare_share  # No other thread runs between these two lines.
        heap.spare_share = nbytes
        self.table.limit = self.table.whole - sum(each.spare_share for each in self._heaps())

    def _take_back_unused_shares(self) -> None:
        """A share outlives its spare chunk, so that a block that comes and goes need not ask each time."""
        self.table.limit = self.table.whole
        for heap in self._heaps():
            unused = max(heap.table.spare_limit - heap.table.spare_bytes, 0)
            self._set_share(heap, max(heap.spare_share - unused, 0))

    def share_with(self, heap: ChunkHeap) -> None:
        """Raises a heap's limit as far towards its spare bytes as the budget allows."""
        self._ask_who_is_charged()
        if all(cache.is_charged is False for cache in heap.caches):
            return heap.leave_budget()
        self._take_back_unused_shares()
        others = self.table.whole - self.table.limit - heap.spare_share
        room = max(self.table.whole // 2, self.table.whole - self.table.idle_bytes) - others
        wanted = heap.spare_share + heap.table.spare_bytes - heap.table.spare_limit
        self._set_share(heap, max(min(wanted, room, self._most_for_a_heap), 0))
        if self._is_exceeded():
            for defer_deregisters in list(self._members.values()):
                defer_deregisters()
            operations.run_deferred()

    def _cut_shares(self) -> None:
        self._take_back_unused_shares()
        for heap in self._heaps():
            if (wanted := min(self.table.idle_bytes, self.table.whole // 2) - self.table.limit) > 0:
                self._set_share(heap, max(heap.spare_share - wanted, 0))
                heap.table.has_work = 1
                operations.deferred[heap] = heap.do_deferred_work

    def _was_used_lately(self, cache: RegionIndex) -> bool:
        calls = cache.hits + cache.table.hits + cache.misses + cache.table.misses
        before, self._calls_when_last_seen[cache] = self._calls_when_last_seen.get(cache, calls), calls
        return calls != before

    def enforce(self, cache: RegionIndex) -> None:
        """Evicts until the budget holds: first from pools that were not used since it was last exceeded, then from
        the calling one, and then from the rest. The caller deregisters its own, and the others' work is deferred."""
        if not self._is_exceeded():
            return
        self._ask_who_is_charged()
        if self.table.limit < self.table.whole:
            self._cut_shares()
        members = dict(items_of(self._members))
        others = [other for other in members if other is not cache]
        used = [other for other in others if self._was_used_lately(other)]
        for victim in (*(other for other in others if other not in used), cache, *used):
            while victim in members and self._is_exceeded() and victim.evict(1, layout.OVER_IDLE_BUDGET):
                if victim is not cache:
                    members[victim]()
