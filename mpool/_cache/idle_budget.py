"""The eviction rule for `max_idle_bytes`, which is one budget for all the pools of a runtime."""

import ctypes
from collections.abc import Callable

from mpool._cache.index import RegionIndex
from mpool._native import layout
from mpool._native.loader import native
from mpool._state.context import Context


class IdleBudget:
    """The kernels keep its count of idle bytes, and flag work for Python when the count passes the limit."""

    def __init__(self, context: Context) -> None:
        limit = context.settings.max_idle_bytes
        # The automatic limit comes from RLIMIT_MEMLOCK, which device memory does not count against.
        counts_below = layout.HOST_LIMIT if context.idle_limit_is_automatic else layout.EVERYTHING
        self.table = layout.IdleBudget(0, limit or 0, counts_below)
        self._address = 0 if limit is None else ctypes.addressof(self.table)
        self._members: dict[RegionIndex, Callable[[], None]] = {}
        self._calls_when_last_seen: dict[RegionIndex, int] = {}

    def add(self, cache: RegionIndex, defer_deregisters: Callable[[], None]) -> None:
        cache.table.budget = self._address
        self._members[cache] = defer_deregisters

    def remove(self, cache: RegionIndex) -> None:
        self._members.pop(cache, None)
        self._calls_when_last_seen.pop(cache, None)

    def _is_exceeded(self) -> bool:
        return self.table.idle_bytes > self.table.limit

    def _was_used_lately(self, cache: RegionIndex) -> bool:
        calls = cache.hits + cache.table.hits + cache.misses
        before, self._calls_when_last_seen[cache] = self._calls_when_last_seen.get(cache, calls), calls
        return calls != before

    def enforce(self, cache: RegionIndex) -> None:
        """Evicts until the budget holds: first from pools that were not used since it was last exceeded, then from
        the calling one, and then from the rest. The caller deregisters its own, and the others' work is deferred."""
        if not self._is_exceeded():
            return
        members = self._members.copy()
        others = [other for other in members if other is not cache]
        used = [other for other in others if self._was_used_lately(other)]
        for victim in (*(other for other in others if other not in used), cache, *used):
            while self._is_exceeded() and native.evict_one(victim.address, True):
                if victim is not cache:
                    members[victim]()
