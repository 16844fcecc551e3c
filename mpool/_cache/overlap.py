"""A miss that touches other regions, on a device that allows overlap: merging with them, and growing ahead."""

from mpool._base.alignment import align_down, align_up, aligned_range
from mpool._cache.cache import Cache
from mpool._cache.eviction import device_regions
from mpool._cache.neighbours import Seen, is_kept_mapped, look
from mpool._cache.registering import call_register, register
from mpool._freshness.userfaultfd import monitor
from mpool._native import layout
from mpool._native.layout import SHARED, WATCHED
from mpool._native.loader import native


def _hold_part_in_use(
    cache: Cache, holds: list[int], start: int, end: int, access: int, seen: list[Seen]
) -> bool:
    return any(
        region.start <= start
        and region.end >= end
        and region.allows(access)
        and is_kept_mapped(cache, region, start, end)
        and native.hold_region(cache.address, region.slot, region.serial, start, end, holds)
        for region in seen
    )


def _widen(
    cache: Cache, low: int, high: int, access: int, kind: int, seen: list[Seen]
) -> tuple[int, int, list[Seen]]:
    """Chooses the range to register, and the idle regions that it takes in.

    It is at most three times the request, so that a miss costs a bounded multiple of what was asked for.
    """
    size = high - low
    start, end, merged = low, high, []
    for region in seen:
        shared = min(high, region.end) - max(low, region.start)
        if region.access != access or 4 * shared < size:
            continue
        if not region.is_held:
            if max(end, region.end) - min(start, region.start) <= 2 * size:
                start, end = min(start, region.start), max(end, region.end)
                merged.append(region)
        elif kind == WATCHED and 2 * shared >= size:
            # A held region cannot be replaced. Growing ahead of a growing request keeps the total linear.
            floor, ceiling = monitor().watched_extent(low, high)
            if region.end < high:
                end = max(end, min(high + size, align_down(ceiling, cache.alignment)))
            elif region.start > low:
                start = min(start, max(low - size, align_up(floor, cache.alignment)))
    return (start, end, merged) if end - start <= min(cache.cap, 3 * size) else (low, high, [])


def _replace(cache: Cache, seen: list[Seen], start: int, end: int, access: int) -> None:
    """Regions that the new one makes needless go: now if idle, else at their last release."""
    for region in seen:
        if start <= region.start and region.end <= end and not region.access & ~access:
            native.retire_region(cache.address, region.slot, region.serial, False)


def _try_wider(
    cache: Cache,
    holds: list[int],
    wide: tuple[int, int, int],
    kind: int,
    vouched: list[Seen],
    seen: list[Seen],
) -> bool:
    """Registers more than was asked for, if that needs no eviction. `vouched` are the regions that show the extra
    pages to be in place. On any failure it returns False, and the caller asks for the plain range."""
    start, end, access = wide
    if device_regions(cache) >= (cache.gate.device.max_regions or layout.EVERYTHING):
        return False
    index = native.reserve_region(cache.address, start, end, access, kind, holds)
    if index <= 0:
        return False
    try:
        # From here on an event reaches the new region. This rules out one that came just before.
        if kind != WATCHED or (
            monitor().is_watched(start, end) and not native.was_discarded_lately(start, end)
        ):
            now = {
                region.serial
                for region in look(cache, [region.slot for region in vouched])
                if region.is_valid
            }
            if all(region.serial in now for region in vouched):
                if cache.queue.callbacks:  # They are promised a call before anything takes a region's place.
                    _replace(cache, seen, *wide)
                    cache.queue.run()
                call_register(cache, holds, cache.request(*wide))
                return True
    except Exception:
        if not cache.table.open:
            raise
    native.drop_holds(cache.address, holds, len(holds) - 1, True)
    return False


def hold_among(
    cache: Cache, holds: list[int], start: int, end: int, access: int, kind: int, found: list[int]
) -> bool:
    """Holds a range that the regions in `found` touch. Returns whether anything had to be registered."""
    low, high = aligned_range(start, end, cache.alignment)
    seen = look(cache, found)
    if kind == SHARED:
        if _hold_part_in_use(cache, holds, start, end, access, seen):
            return False
        register(cache, holds, low, high, access, kind)
        return True
    wide_start, wide_end, merged = _widen(cache, low, high, access, kind, seen)
    wide_access = access
    if (wide_start, wide_end) == (low, high):
        # An upgrade keeps what the same pages had, so that two kinds of request do not take turns missing.
        merged = [region for region in seen if (region.start, region.end) == (low, high)]
        for region in merged:
            wide_access |= region.access
    wide = wide_start, wide_end, wide_access
    if wide != (low, high, access) and _try_wider(cache, holds, wide, kind, merged, seen):
        _replace(cache, seen, *wide)
        return True
    table = cache.table
    if (
        cache.queue.callbacks
        or table.regions >= table.max_regions
        or table.nbytes + high - low > table.max_bytes
    ):
        _replace(cache, seen, low, high, access)
        cache.queue.run()
    register(cache, holds, low, high, access, kind)
    _replace(cache, seen, low, high, access)
    return True
