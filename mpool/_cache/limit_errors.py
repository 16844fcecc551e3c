"""Saying what is in the way when no room can be made: the limit, who holds the memory, and what to change."""

import errno
from collections import Counter

from leakcheck._spi import counted, format_size
from mpool._base.errors import LimitError
from mpool._cache.cache import Cache
from mpool._native.layout import TABLE_FULL
from mpool._transport.failures import describe, status_of


def _who_holds(cache: Cache) -> str:
    records = cache.holders()
    by_site = Counter[int]()
    for record in records:
        by_site[record.site] += record.nbytes
    parts = []
    if records:
        site, nbytes = by_site.most_common(1)[0]
        parts.append(
            f"{format_size(by_site.total())} is held by {counted(len(records), 'registration')} "
            f"(largest: {format_size(nbytes)} at {cache.context.sites.describe(site)})"
        )
    parts += filter(None, (heap.who_holds() for heap in cache.heaps[:]))
    if others := sum(other.table.nbytes for other in cache.peers if other is not cache):
        parts.append(f"{format_size(others)} is registered with other pools")
    return ", and ".join(parts) or "nothing is held in this process"


def limit_error(
    cache: Cache, nbytes: int, limit: str, remedy: str, status: int | None = errno.ENOSPC
) -> LimitError:
    advice = f"Release some{remedy and ', or '}{remedy}."
    return LimitError(
        f"{cache.name} cannot pin {format_size(nbytes)} more: {limit}, and {_who_holds(cache)}. {advice}",
        status=status,
    )


def over_limit(cache: Cache, nbytes: int, why: int) -> LimitError:
    table = cache.table
    if why == TABLE_FULL:
        return limit_error(
            cache, nbytes, f"a process can have {cache.tables.header.region_limit:,} regions", ""
        )
    if nbytes > table.max_bytes - table.nbytes:
        limit = f"max_bytes is {format_size(table.max_bytes)}, {format_size(table.nbytes)} is registered"
        return limit_error(cache, nbytes, limit, "raise max_bytes")
    if table.max_regions == cache.context.settings.max_regions:
        return limit_error(
            cache, nbytes, f"max_regions is {table.max_regions}, {table.regions} in use", "raise max_regions"
        )
    return limit_error(
        cache, nbytes, f"the device allows {counted(table.max_regions, 'region')}, {table.regions} in use", ""
    )


def exhausted(cache: Cache, nbytes: int, error: Exception) -> LimitError:
    limit, status = cache.context.memlock_limit, status_of(error)
    if (
        limit is not None
        and status == errno.ENOMEM
        and cache.tables.records.header.pinned_bytes + nbytes > limit // 2
    ):
        return limit_error(
            cache,
            nbytes,
            f"RLIMIT_MEMLOCK is {format_size(limit)}",
            "raise the limit with `ulimit -l`",
            status,
        )
    return limit_error(cache, nbytes, f"the device is exhausted ({describe(error)})", "", status)
