"""Saying what is in the way when no room can be made: the limit, who holds the memory, and what to change."""

import errno

from leakcheck._spi import counted, format_size
from mpool._base.errors import LimitError
from mpool._cache.cache import Cache
from mpool._cache.memlock import charged_bytes
from mpool._native.layout import HUGE_PAGE, TABLE_FULL
from mpool._native.loader import native
from mpool._transport.failures import describe, status_of


def _who_holds(cache: Cache) -> str:
    native.update_holder_totals()
    table, parts = cache.table, []
    if table.holders:
        largest = cache.context.sites.describe_largest(cache.tallies, table.untallied > 0, "registration")
        parts.append(
            f"{format_size(table.holder_bytes)} is held by {counted(table.holders, 'registration')}{largest}"
        )
    parts += filter(None, (heap.who_holds() for heap in cache.heaps[:]))
    if others := sum(other.table.nbytes for other in cache.peers if other is not cache):
        parts.append(f"{format_size(others)} is registered with other pools")
    return ", and ".join(parts) or "nothing is held in this process"


def limit_error(
    cache: Cache,
    nbytes: int,
    limit: str,
    remedy: str,
    status: int | None = errno.ENOSPC,
    most: int | None = None,
) -> LimitError:
    """`most` is the limit in bytes, if it is one of bytes."""
    first = "Register it in smaller parts" if most is not None and nbytes > most else "Release some"
    advice = f"{first}{remedy and ', or '}{remedy}."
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
        return limit_error(cache, nbytes, limit, "raise max_bytes", most=table.max_bytes)
    if table.max_regions == cache.context.settings.max_regions:
        return limit_error(
            cache, nbytes, f"max_regions is {table.max_regions}, {table.regions} in use", "raise max_regions"
        )
    return limit_error(
        cache, nbytes, f"the device allows {counted(table.max_regions, 'region')}, {table.regions} in use", ""
    )


def _over_memlock(cache: Cache, nbytes: int, limit: int, status: int) -> LimitError:
    words, remedy = f"RLIMIT_MEMLOCK is {format_size(limit)}", "raise the limit with `ulimit -l`"
    if not cache.charges_the_user or (charged := charged_bytes()) is None:
        return limit_error(cache, nbytes, words, remedy, status, limit)
    registered = sum(peer.table.nbytes for peer in cache.peers if peer.charges_the_user)
    if charged + nbytes + 2 * HUGE_PAGE <= limit:  # It would fit even with a whole huge page at each end.
        return LimitError(
            f"{cache.name} cannot pin {format_size(nbytes)} more: {words} for all of this user's processes together, "
            f"and other processes hold it, since this one has only {format_size(charged)}. Set LOCAL_WORLD_SIZE to "
            f"their number so that each keeps less idle, or {remedy}.",
            status=status,
        )
    if charged > registered:
        words += f", Linux charges this process {format_size(charged)} (by the whole huge page)"
    elif charged + nbytes <= limit:
        words += " (other processes of this user count against it, and so does the whole of each huge page)"
    return limit_error(cache, nbytes, words, remedy, status, limit)


def exhausted(cache: Cache, nbytes: int, error: Exception) -> LimitError:
    limit, status = cache.context.memlock_limit, status_of(error)
    pinned = cache.tables.records.header.pinned_bytes
    if (
        limit is not None
        and status == errno.ENOMEM
        and (cache.charges_the_user or pinned + nbytes > limit // 2)
    ):
        return _over_memlock(cache, nbytes, limit, status)
    return limit_error(cache, nbytes, f"the device is exhausted ({describe(error)})", "", status)
