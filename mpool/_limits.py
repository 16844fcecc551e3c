"""Making room, by eviction, and saying what is in the way when there is none to make."""

import errno
from collections import Counter
from typing import TYPE_CHECKING

from mpool._errors import LimitError
from mpool._gate import describe, status_of
from mpool._native.layout import EVERYTHING, TABLE_FULL
from mpool._native.loader import native
from mpool._sizes import counted, format_size

if TYPE_CHECKING:
    from mpool._cache import Cache

# Another pool's device may be busy, with a thread that is waiting for ours.
_OTHER_DEVICE_SECONDS = 0.2


def device_regions(cache: "Cache") -> int:
    return sum(sharer.table.regions for sharer in cache.gate.caches)


def _give_back(cache: "Cache", other: "Cache", wanted: int) -> int:
    """Deregisters what is stale in `other`, or else about `wanted` idle bytes. Returns how many went."""
    before, freed = other.table.nbytes, 0

    def drain() -> None:
        if other is cache:
            other.drain.run()
        else:
            other.drain.run_alone(_OTHER_DEVICE_SECONDS)

    drain()
    if other.table.nbytes < before:
        return before - other.table.nbytes
    while freed < wanted and (nbytes := native.evict_one(other.address, True)):
        freed += nbytes
    drain()
    return freed


def _give_back_chunks(cache: "Cache", caches: "list[Cache]") -> bool:
    arenas = {
        chunk.arena for chunk in cache.process.chunks[:] if any(other in chunk.holds for other in caches)
    }
    if not sum(arena.give_back_spare() for arena in arenas):
        return False
    for other in caches:
        _give_back(cache, other, 0)
    return True


def keep_idle_budget(cache: "Cache") -> None:
    """The budget is the runtime's. Pools that were not used since it was last exceeded give way first."""
    budget = cache.context.idle_budget
    if budget.idle_bytes <= budget.limit:
        return
    unused: list[Cache] = []
    used: list[Cache] = []
    for other in cache.process.caches[:]:
        if other.context is cache.context and other is not cache:
            calls = other.hits + other.table.hits + other.misses
            (unused if other.calls_when_last_seen in (calls, -1) else used).append(other)
            other.calls_when_last_seen = calls
    for other in (*unused, cache, *used):
        while budget.idle_bytes > budget.limit and native.evict_one(other.address, True):
            if other is not cache:
                other.drain.queue()


def make_room(
    cache: "Cache", holds: list[int], index: int, start: int, end: int, access: int, kind: int
) -> None:
    """Evicts until a region can be reserved, unless `index` is one, and the device's count allows it."""
    table, most = cache.table, cache.gate.device.max_regions or EVERYTHING
    if index <= 0:  # Stale regions go first, and the reaper may have made room since.
        cache.drain.run()
        index = native.reserve_region(cache.address, start, end, access, kind, holds)
    while index <= 0:
        if not cache.table.open:
            raise cache.refusal()
        can_fit = end - start <= table.max_bytes and table.max_regions > 0
        made_room = can_fit and (_give_back(cache, cache, 1) or _give_back_chunks(cache, [cache]))
        index = native.reserve_region(cache.address, start, end, access, kind, holds)
        if index <= 0 and not made_room:
            raise _over_limit(cache, end - start, index)
    while device_regions(cache) > most:
        sharers = sorted(
            (other for other in cache.gate.caches if other.table.open), key=lambda other: other is not cache
        )
        if not (any(_give_back(cache, other, 1) for other in sharers) or _give_back_chunks(cache, sharers)):
            raise _error(cache, end - start, f"the device allows {counted(most, 'region')}", "")


def relieve(cache: "Cache", wanted: int) -> bool:
    """A device is exhausted, perhaps of something that all pools share. Returns whether a retry may succeed."""
    caches = sorted(
        cache.process.caches, key=lambda other: (other is not cache, other.gate is not cache.gate)
    )
    return any(_give_back(cache, other, wanted) for other in caches) or _give_back_chunks(cache, caches)


def _who_holds(cache: "Cache") -> str:
    records = cache.holders()
    by_site = Counter[int]()
    for record in records:
        by_site[record.site] += record.nbytes
    parts = []
    if records:
        site, nbytes = by_site.most_common(1)[0]
        parts.append(
            f"{format_size(by_site.total())} is held by {counted(len(records), 'registration')} "
            f"(largest: {format_size(nbytes)} at {cache.process.describe_site(site)})"
        )
    for arena in {
        chunk.arena for chunk in cache.process.chunks[:] if chunk.table.added and cache in chunk.holds
    }:
        parts.append(arena.who_holds())
    if others := sum(other.table.nbytes for other in cache.process.caches if other is not cache):
        parts.append(f"{format_size(others)} is registered with other pools")
    return ", and ".join(parts) or "nothing is held in this process"


def _error(
    cache: "Cache", nbytes: int, limit: str, remedy: str, status: int | None = errno.ENOSPC
) -> LimitError:
    advice = f"Release some{remedy and ', or '}{remedy}."
    return LimitError(
        f"{cache.name} cannot pin {format_size(nbytes)} more: {limit}, and {_who_holds(cache)}. {advice}",
        status=status,
    )


def _over_limit(cache: "Cache", nbytes: int, why: int) -> LimitError:
    table = cache.table
    if why == TABLE_FULL:
        return _error(cache, nbytes, f"a process can have {cache.process.world.region_limit:,} regions", "")
    if nbytes > table.max_bytes - table.nbytes:
        limit = f"max_bytes is {format_size(table.max_bytes)}, {format_size(table.nbytes)} is registered"
        return _error(cache, nbytes, limit, "raise max_bytes")
    if table.max_regions == cache.context.settings.max_regions:
        return _error(
            cache, nbytes, f"max_regions is {table.max_regions}, {table.regions} in use", "raise max_regions"
        )
    return _error(
        cache, nbytes, f"the device allows {counted(table.max_regions, 'region')}, {table.regions} in use", ""
    )


def exhausted(cache: "Cache", nbytes: int, error: Exception) -> LimitError:
    limit, status = cache.context.memlock_limit, status_of(error)
    if (
        limit is not None
        and status == errno.ENOMEM
        and cache.process.book.header.pinned_bytes + nbytes > limit // 2
    ):
        return _error(
            cache,
            nbytes,
            f"RLIMIT_MEMLOCK is {format_size(limit)}",
            "raise the limit with `ulimit -l`",
            status,
        )
    return _error(cache, nbytes, f"the device is exhausted ({describe(error)})", "", status)
