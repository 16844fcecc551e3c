"""Finding what can vouch for a new region's memory, where the kernel `choose_kind` leaves that open."""

from mpool._cache.cache import Cache
from mpool._cache.index import MODE_NUMBERS
from mpool._cache.reaper import reaper
from mpool._freshness.hooks import hooks_monitor, is_private
from mpool._freshness.monitors import WITH_HOOKS, WITH_USERFAULTFD
from mpool._freshness.owners import RAW
from mpool._freshness.userfaultfd import userfaultfd_monitor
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
    watched_as = _watch(cache, start, end, owner)
    if watched_as == SHARED and cache.keeps_idle_for_owners:
        _count_unwatched(cache, start, owner)
    return SHARED if watched_as is None else watched_as


def prepare_for_c(cache: Cache) -> None:
    """Hooks need no watch, so with them alone even a C caller's first miss can be ordinary."""
    if cache.defaults.cache == "auto" and cache.context.settings.monitor == "hooks" and cache.keeps_idle:
        _choose_monitor(cache, RAW)
    cache.review()


def _choose_monitor(cache: Cache, owner: Owner) -> int:
    """Starts what this request needs. Returns the kind of the regions that rely on that, or else SHARED."""
    context, table = cache.context, cache.table
    choice, kind = context.settings.monitor, SHARED
    if choice in WITH_HOOKS and hooks_monitor().enlist(context, table):
        table.is_hooked, kind = True, HOOKED
    # A bare address may come from code that makes its own system calls, which only userfaultfd sees.
    if owner is RAW or kind != HOOKED:
        if choice in WITH_USERFAULTFD and userfaultfd_monitor().enlist(context, table):
            kind = WATCHED
        table.monitor_kind = AS_MONITORED if kind == SHARED else kind
    if kind == WATCHED or (kind == HOOKED and cache.gate.allows_any_thread):
        reaper().enlist(cache)
    return kind


def _watch(cache: Cache, start: int, end: int, owner: Owner) -> int | None:
    """Returns the kind, or None if the monitor is too busy to tell just now."""
    kind = _choose_monitor(cache, owner) if start < HOST_LIMIT and cache.keeps_idle else SHARED
    if kind == WATCHED:
        is_watched = userfaultfd_monitor().watch(cache.context, start, end)
        return WATCHED if is_watched else None if is_watched is None else SHARED
    return HOOKED if kind == HOOKED and is_private(start, end) else SHARED


def _why_unwatched(cache: Cache, start: int) -> tuple[str, list[str]]:
    """The reason, and the remedies that need no owner."""
    manual = ['cache="manual" with pool.invalidate']
    if start >= HOST_LIMIT:
        return "no CUDA driver vouches for this device memory", manual
    if not cache.keeps_idle:
        return "its registrations do not outlast changes to a mapping", []
    if cache.table.monitor_kind == WATCHED:
        return "it is shared or file-backed, or max_watched_mappings is used up", manual
    if cache.table.is_hooked and native.check_hooks():
        return "it is shared or file-backed", manual
    return "no monitor runs here (`mpool info` says why)", manual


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
