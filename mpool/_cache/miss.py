"""The one miss path: serving a request that the compiled hit path could not. Call it inside `Cache.operate`."""

from collections.abc import Iterable

from mpool._base.alignment import PAGE, aligned_range
from mpool._base.request import Options
from mpool._cache import segments
from mpool._cache.cache import Cache
from mpool._cache.index import HIT_KINDS, kind_mask
from mpool._cache.no_overlap import hold_without_overlap
from mpool._cache.overlap import hold_among
from mpool._cache.reaper import reaper
from mpool._cache.registering import call_until_registered, register
from mpool._freshness.userfaultfd import monitor
from mpool._native.handles import Handle
from mpool._native.layout import CHUNK, HOST_LIMIT, MANUAL, PRIVATE, SHARED, WATCHED
from mpool._native.loader import native

_UNWATCHED_KIND = {"auto": SHARED, "held": SHARED, "manual": MANUAL, "off": PRIVATE, "chunk": CHUNK}


def hold(cache: Cache, holds: list[int], start: int, end: int, options: Options) -> None:
    """Adds holds that cover a range to the list, in order of address."""
    kinds, registered = HIT_KINDS[options.cache], False
    if end - start + 2 * cache.alignment <= cache.cap:
        pieces: Iterable[tuple[int, int]] = ((start, end),)
    else:
        pieces = segments.split(cache, start, end, options.granule)
    for low, high in pieces:
        misses = cache.misses
        if kinds and native.hold_hit(cache.address, low, high, options.access, kinds, holds):
            continue
        with cache.gate.miss_lock():
            if not cache.table.open:
                raise cache.refusal()
            # Another thread may have registered this very range while we waited for the lock.
            if misses == cache.misses or not native.hold_hit(
                cache.address, low, high, options.access, kinds, holds
            ):
                registered |= _miss(cache, holds, low, high, options, start)
    if registered and cache.alignment > PAGE:
        native.limit_cover(cache.address, holds, start, end)
    if options.cache != "chunk":
        cache.misses += registered
        cache.hits += not registered


def hold_plainly(cache: Cache, holds: list[int], registration: Handle) -> bool:
    """A shortcut for the usual miss: default options, and no policy to apply. Returns whether it was one."""
    if cache.plain_kind is None or cache.queue.callbacks or len(cache.sharers) > 1:
        return False
    with cache.gate.miss_lock():
        request = native.begin_plain_miss(
            registration, cache.plain_kind, cache.gate.device.access, "host", holds
        )
        if request is None:
            return False
        call_until_registered(cache, holds, request)
        cache.misses += 1
    return True


def _best_kind(cache: Cache, start: int, mode: str) -> int:
    """What a new region would be, if its memory can be watched."""
    if start >= HOST_LIMIT:
        return _UNWATCHED_KIND[mode]
    if not cache.keeps_idle:
        return SHARED if mode == "manual" else _UNWATCHED_KIND[mode]
    if mode == "auto" and not cache.is_monitored and monitor().enlist(cache.context, cache.table):
        if cache.gate.allows_any_thread:
            reaper().enlist(cache)
        cache.is_monitored = True
    return WATCHED if mode == "auto" and cache.is_monitored else _UNWATCHED_KIND[mode]


def _miss(cache: Cache, holds: list[int], start: int, end: int, options: Options, origin: int) -> bool:
    """Holds one piece of a request that starts at `origin`. Returns whether anything had to be registered."""
    low, high = aligned_range(start, end, cache.alignment)
    kind = _best_kind(cache, low, options.cache)
    if options.cache == cache.context.settings.cache and low < HOST_LIMIT and cache.alignment <= PAGE:
        cache.plain_kind = kind
    if kind == WATCHED and not monitor().watch(low, high):
        kind = SHARED
    if cache.table.has_work or cache.queue.callbacks:
        cache.queue.run()
    if not cache.overlap:
        return hold_without_overlap(cache, holds, start, end, options, kind, origin)
    neighbours: list[int] = []
    if kind not in (PRIVATE, CHUNK):
        native.list_regions(cache.address, low, high, kind_mask(kind), neighbours)
    if neighbours:
        return hold_among(cache, holds, start, end, options.access, kind, neighbours)
    register(cache, holds, low, high, options.access, kind)
    return True
