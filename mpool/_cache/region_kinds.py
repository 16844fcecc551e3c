"""Finding what can vouch for a new region's memory, where the kernel `choose_kind` leaves that open."""

from mpool._base.alignment import PAGE
from mpool._cache.cache import Cache
from mpool._cache.index import MODE_NUMBERS
from mpool._cache.reaper import reaper
from mpool._freshness import monitors
from mpool._freshness.monitors import Monitor
from mpool._freshness.owners import RAW
from mpool._native.handles import Owner
from mpool._native.layout import (
    AS_MONITORED,
    HOOKED,
    HOST_LIMIT,
    IDENTIFIED,
    SHARED,
    WATCHED,
)
from mpool._native.loader import native
from mpool._state.log import WARNING

_MISSES_BEFORE_ADVICE = 32


def kind_for(cache: Cache, start: int, end: int, mode: str, owner: Owner, has_buffer_ids: bool) -> int:
    """The kind of a new region over this aligned range. A monitor is watching it, if the kind says so."""
    if (kind := native.choose_kind(cache.address, MODE_NUMBERS[mode], start, end, owner)) != AS_MONITORED:
        return kind
    if has_buffer_ids:
        return IDENTIFIED
    is_watched = _watch(cache, start, end)
    if is_watched and cache.monitor:
        return cache.monitor.kind
    if is_watched is False and cache.keeps_idle_for_owners:
        _count_unwatched(cache, start, owner)
    return SHARED


def prepare_for_c(cache: Cache) -> None:
    """Hooks need no watch, so with them even a C caller's first miss can be ordinary."""
    if cache.defaults.cache == "auto" and cache.context.settings.monitor == "hooks" and cache.keeps_idle:
        _find_monitor(cache)
    cache.review()


def _find_monitor(cache: Cache) -> Monitor | None:
    if cache.monitor is None and (monitor := monitors.enlist(cache.context, cache.table)):
        if monitor.kind == WATCHED or cache.gate.allows_any_thread:
            reaper().enlist(cache)
        cache.monitor, cache.table.monitor_kind = monitor, monitor.kind
    return cache.monitor


def _watch(cache: Cache, start: int, end: int) -> bool | None:
    if start >= HOST_LIMIT or not cache.keeps_idle or (monitor := _find_monitor(cache)) is None:
        return False
    if monitor.kind == HOOKED and cache.alignment > PAGE:
        return False  # The region would reach pages beyond the request, whose event may have come already.
    return monitor.watch(cache.context, start, end)


def _why_unwatched(cache: Cache, start: int) -> tuple[str, list[str]]:
    """The reason, and the remedies that need no owner."""
    hooks, manual = (
        'monitor="hooks" to watch any host memory through UCX',
        'cache="manual" with pool.invalidate',
    )
    if start >= HOST_LIMIT:
        return "no CUDA driver vouches for this device memory", [manual]
    if not cache.keeps_idle:
        return "its registrations do not outlast changes to a mapping", []
    if cache.monitor is None:
        return "userfaultfd is blocked or turned off here, as in most containers", [hooks, manual]
    if cache.monitor.kind == HOOKED:
        return "UCX's hooks cannot be relied on for it", [manual]
    return "it is shared or file-backed, or max_watched_mappings is used up", [hooks, manual]


def _count_unwatched(cache: Cache, start: int, owner: Owner) -> None:
    cache.unwatched_misses += 1
    if cache.unwatched_misses >= _MISSES_BEFORE_ADVICE and not cache.context.has_advised:
        cache.context.has_advised = True
        reason, remedies = _why_unwatched(cache, start)
        by_owner = 'cache="owner" to keep a region for as long as its array or tensor lives'
        if owner is RAW:
            by_owner += " (a request by address must then name it with owner=, which C cannot do)"
        cache.log.note(
            WARNING,
            f"mpool: {cache.name} has registered memory {cache.unwatched_misses} times that it could not keep in its "
            f"cache: {reason}. Use {', or '.join([by_owner, *remedies])}.",
        )
