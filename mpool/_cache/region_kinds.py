"""Choosing what will keep a new region fresh, and so whether it is kept while idle. `layout` describes each kind."""

from mpool._base.alignment import PAGE
from mpool._cache.cache import Cache
from mpool._cache.reaper import reaper
from mpool._freshness import monitors
from mpool._freshness.monitors import Monitor
from mpool._freshness.owners import RAW, ends_before_its_memory, is_known
from mpool._native.handles import Owner
from mpool._native.layout import (
    CHUNK,
    HOOKED,
    HOST_LIMIT,
    IDENTIFIED,
    MANUAL,
    OWNED,
    PRIVATE,
    PYTHON_DECIDES,
    SHARED,
    WATCHED,
)
from mpool._state.log import WARNING

_FIXED_KINDS = {"held": SHARED, "off": PRIVATE, "chunk": CHUNK}
_MISSES_BEFORE_ADVICE = 32


def kind_for(cache: Cache, start: int, end: int, mode: str, owner: Owner, has_buffer_ids: bool) -> int:
    """The kind of a new region over this aligned range. A monitor is watching it, if the kind says so."""
    if mode in _FIXED_KINDS:
        return _FIXED_KINDS[mode]
    if mode == "manual":
        return MANUAL if cache.keeps_idle or start >= HOST_LIMIT else SHARED
    if cache.by_address and not ends_before_its_memory(owner):
        return SHARED  # The device would use an idle region for whatever is allocated there next.
    if mode == "owner":
        return OWNED if _can_keep_for(cache, start, end, owner) else SHARED
    if has_buffer_ids:
        return IDENTIFIED
    is_watched = _watch(cache, start, end)
    if is_watched and cache.monitor:
        return cache.monitor.kind
    if is_watched is False and cache.keeps_idle_for_owners:
        _count_unwatched(cache, start, owner)
    return SHARED


def _ordinary_kind(cache: Cache) -> int:
    """The kind for a miss in the pool's default mode, where the kernels can check all that it depends on."""
    mode = cache.defaults.cache
    if cache.alignment > PAGE or not cache.overlap:
        return PYTHON_DECIDES
    if mode in _FIXED_KINDS:
        return _FIXED_KINDS[mode]
    if mode == "auto":
        return cache.monitor.kind if cache.monitor else PYTHON_DECIDES
    if mode == "manual":
        return MANUAL if cache.keeps_idle else SHARED
    return OWNED if cache.keeps_idle else PYTHON_DECIDES


def prepare_compiled_miss(cache: Cache) -> None:
    """Tells the kernels what they need to serve the next miss by themselves.

    userfaultfd is left to the first miss, which needs Python anyway, to watch its mapping.
    """
    if cache.defaults.cache == "auto" and cache.context.settings.monitor == "hooks" and cache.keeps_idle:
        _find_monitor(cache)
    cache.table.miss_kind = _ordinary_kind(cache)
    cache.review_native_calls()


def _can_keep_for(cache: Cache, start: int, end: int, owner: Owner) -> bool:
    if not (is_known(owner) and cache.keeps_idle_for_owners):
        return False
    # A lock on a part of an mmap would split it, and so make its `resize` fail.
    return cache.keeps_idle or ends_before_its_memory(owner) or (start <= owner._start and owner._end <= end)


def _find_monitor(cache: Cache) -> Monitor | None:
    if cache.monitor is None and (monitor := monitors.enlist(cache.context, cache.table)):
        if monitor.kind == WATCHED or cache.gate.allows_any_thread:
            reaper().enlist(cache)
        cache.monitor = monitor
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
