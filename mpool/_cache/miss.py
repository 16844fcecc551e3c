"""Serving any request that the kernels could not: on a transport written in Python, or with a policy to apply.

Call it inside `Cache.operate`. The ordinary miss on a native transport is in `_kernels.cache.compiled_miss`.
"""

from collections.abc import Iterable

from mpool._base.alignment import PAGE, aligned_range
from mpool._base.request import Options
from mpool._cache import device_memory, segments
from mpool._cache.cache import Cache
from mpool._cache.index import HIT_KINDS, KEEPING_MODES, kind_mask, region_of
from mpool._cache.no_overlap import hold_without_overlap
from mpool._cache.overlap import hold_among
from mpool._cache.region_kinds import kind_for, prepare_compiled_miss
from mpool._cache.registering import Wanted, register
from mpool._freshness.owners import RAW, is_known
from mpool._native.handles import Owner
from mpool._native.layout import CHUNK, FRESH, HOST_LIMIT, KIND_BITS, KIND_SHIFT, OWNED, PRIVATE, SHARED
from mpool._native.loader import native

_UNWATCHED_KINDS = kind_mask(SHARED, OWNED)  # Either may be merged with the other.


def hold(cache: Cache, holds: list[int], start: int, end: int, options: Options, owner: Owner = RAW) -> None:
    """Adds holds that cover a range to the list, in order of address."""
    if cache.by_address and is_known(owner) and (owned := cache.range_of(owner)):
        start, end = min(start, owned[0]), max(end, owned[1])
    kinds, registered, first = cache.hit_kinds(options), False, len(holds)
    if end - start + 2 * cache.alignment <= cache.cap:
        pieces: Iterable[tuple[int, int]] = ((start, end),)
    else:
        pieces = segments.split(cache, start, end, options.granule)
    for low, high in pieces:
        misses = cache.misses + cache.table.misses
        if kinds and native.hold_hit(cache.address, low, high, options.access, kinds, owner, holds):
            continue
        with cache.gate.miss_lock():
            if not cache.table.open:
                raise cache.refusal()
            # Another thread may have registered this very range while we waited for the lock.
            if misses == cache.misses + cache.table.misses or not native.hold_hit(
                cache.address, low, high, options.access, kinds, owner, holds
            ):
                registered |= _miss(cache, holds, low, high, options, owner, start)
    if registered and cache.alignment > PAGE:
        native.limit_cover(cache.address, holds, start, end)
    if options.cache != "chunk":
        cache.misses += registered
        cache.hits += not registered
        if registered and options.cache in KEEPING_MODES:
            cache.uncacheable += _has_new_region_that_is_not_kept(cache, holds[first:])


def _has_new_region_that_is_not_kept(cache: Cache, holds: list[int]) -> bool:
    for hold in holds:
        if (
            hold & FRESH
            and ((cache.tables.region(region_of(hold)).state >> KIND_SHIFT) & KIND_BITS) == SHARED
        ):
            return True
    return False


def _miss(
    cache: Cache, holds: list[int], start: int, end: int, options: Options, owner: Owner, origin: int
) -> bool:
    """Holds one piece of a request that starts at `origin`. Returns whether anything had to be registered."""
    low, high = aligned_range(start, end, cache.alignment)
    allocations = None
    if start >= HOST_LIMIT and HIT_KINDS[options.cache]:
        allocations = device_memory.allocations_under(cache, start, end)
    if allocations and device_memory.hold_if_unchanged(cache, holds, start, end, options, owner, allocations):
        return False
    kind = kind_for(cache, low, high, options.cache, owner, bool(allocations))
    if kind == OWNED and not (allocations or cache.hit_kinds(options)):
        kind = SHARED  # CUDA no longer vouches for this memory, so nothing would hit the region.
    wanted, first, registered = Wanted(options.access, kind, owner), len(holds), True
    if cache.gate.native:
        prepare_compiled_miss(cache)
    if cache.table.has_work or cache.queue.callbacks or cache.tables.header.monitor_errno:
        cache.queue.run()
    neighbours: list[int] = []
    if cache.overlap and kind not in (PRIVATE, CHUNK):
        native.list_regions(
            cache.address, low, high, _UNWATCHED_KINDS if kind in (SHARED, OWNED) else 1 << kind, neighbours
        )
    if not cache.overlap:
        registered = hold_without_overlap(cache, holds, start, end, options, wanted, origin)
    elif neighbours:
        registered = hold_among(cache, holds, start, end, wanted, neighbours)
    else:
        register(cache, holds, low, high, wanted)
    if allocations:
        device_memory.record_allocations(cache, holds[first:], allocations)
    return registered
