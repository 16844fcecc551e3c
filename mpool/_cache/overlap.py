"""A miss that touches other regions, on a device that allows overlap: merging with them, and growing ahead."""

from mpool._base.alignment import align_down, align_up, aligned_range
from mpool._cache.cache import Cache
from mpool._cache.eviction import device_regions
from mpool._cache.neighbours import Seen, is_kept_mapped, look
from mpool._cache.registering import Wanted, register, try_to_register
from mpool._freshness.owners import is_known
from mpool._freshness.userfaultfd import userfaultfd_monitor
from mpool._native import layout
from mpool._native.layout import HOOKED, IDENTIFIED, OWNED, SHARED, WATCHED
from mpool._native.loader import native

# The share of an idle region that a new one may pin again. A higher one pins more, and a lower one costs hits.
# It cannot be lower than this, since a compiled miss passes over any smaller share.
_MOST_OVERLAP = 1 / layout.NEGLIGIBLE_SHARE


def _hold_part_in_use(
    cache: Cache, holds: list[int], start: int, end: int, access: int, seen: list[Seen]
) -> bool:
    """Shares an unwatched region, if its holders keep the pages of this range mapped."""
    return any(
        region.is_held
        and region.start <= start
        and region.end >= end
        and region.allows(access)
        and is_kept_mapped(cache, region, start, end)
        and native.hold_region(cache.address, region.slot, region.serial, start, end, holds)
        for region in seen
    )


def _room_to_grow(cache: Cache, low: int, high: int, wanted: Wanted) -> tuple[int, int]:
    """How far beyond the request a region would stay fresh."""
    extent = None
    if wanted.kind == WATCHED:
        extent = userfaultfd_monitor().covered_extent(low, high)
    elif (
        wanted.kind in (OWNED, HOOKED) and is_known(wanted.owner) and (owned := cache.range_of(wanted.owner))
    ):
        extent = aligned_range(*owned, cache.table.grain)
    floor, ceiling = extent or (low, high)
    return align_up(floor, cache.alignment), align_down(ceiling, cache.alignment)


def _widen(
    cache: Cache, low: int, high: int, wanted: Wanted, seen: list[Seen]
) -> tuple[int, int, list[Seen]]:
    """Chooses the range to register, and the idle regions that it takes in.

    It is at most three times the request, so that a miss costs a bounded multiple of what was asked for.
    """
    size = high - low
    start, end, merged = low, high, []
    for region in seen:
        shared = min(high, region.end) - max(low, region.start)
        if region.access != wanted.access or layout.NEGLIGIBLE_SHARE * shared < size:
            continue
        if not region.is_held:
            if max(end, region.end) - min(start, region.start) <= 2 * size:
                start, end = min(start, region.start), max(end, region.end)
                merged.append(region)
        elif 2 * shared >= size:
            # A held region cannot be replaced. Growing ahead of a growing request keeps the total linear.
            floor, ceiling = _room_to_grow(cache, low, high, wanted)
            if region.end < high:
                end = max(end, min(high + size, ceiling))
            elif region.start > low:
                start = min(start, max(low - size, floor))
    return (start, end, merged) if end - start <= min(cache.cap, 3 * size) else (low, high, [])


def _replace(cache: Cache, seen: list[Seen], start: int, end: int, access: int) -> None:
    """Retires the regions that a new one makes needless.

    One that lies within it goes now if idle, else at its last release. An idle one also goes if much of it lies
    within, or else idle regions would come to pin the same pages many times over. A pin keeps its region.
    """
    for region in seen:
        shared, size = min(end, region.end) - max(start, region.start), region.end - region.start
        if shared >= _MOST_OVERLAP * size and (region.access & access) == region.access:
            native.retire_region(cache.address, region.slot, region.serial, shared < size, layout.REPLACED)


def _is_still_vouched_for(cache: Cache, index: int, kind: int, vouched: list[Seen]) -> bool:
    """From its reservation on, an event reaches a new region. This rules out one that came just before."""
    (reserved,) = look(cache, [index])
    if reserved.kind != kind:
        return False
    extent = reserved.start, reserved.end
    if kind == WATCHED and (
        not userfaultfd_monitor().covered_extent(*extent) or native.was_discarded_lately(*extent)
    ):
        return False
    now = {region.serial for region in look(cache, [region.slot for region in vouched]) if region.is_valid}
    return all(region.serial in now for region in vouched)


def _try_wider(
    cache: Cache,
    holds: list[int],
    start: int,
    end: int,
    wanted: Wanted,
    vouched: list[Seen],
    seen: list[Seen],
) -> bool:
    """Registers more than was asked for, if that needs no eviction. `vouched` are the regions that show the extra
    pages to be in place. On any failure it returns False, and the caller asks for the plain range."""
    if device_regions(cache) >= (cache.gate.device.max_regions or layout.EVERYTHING):
        return False

    def check(index: int) -> bool:
        is_vouched_for = _is_still_vouched_for(cache, index, wanted.kind, vouched)
        if (
            is_vouched_for and cache.queue.callbacks
        ):  # They are promised a call before anything takes a region's place.
            _replace(cache, seen, start, end, wanted.access)
            cache.queue.run(None)
        return is_vouched_for

    outcome = try_to_register(cache, holds, start, end, wanted, check, may_evict=False)
    return isinstance(outcome, int) and outcome > 0


def hold_among(
    cache: Cache, holds: list[int], start: int, end: int, wanted: Wanted, found: list[int], *, is_pin: bool
) -> bool:
    """Holds a range that the regions in `found` touch. Returns whether anything had to be registered."""
    low, high = aligned_range(start, end, cache.alignment)
    seen = look(cache, found)
    if wanted.kind in (SHARED, OWNED):
        fitting = [region for region in seen if not is_pin or (low <= region.start and region.end <= high)]
        if _hold_part_in_use(cache, holds, start, end, wanted.access, fitting):
            return False
        # Only the same owner's regions say anything about the pages beyond the request.
        seen = [
            region
            for region in seen
            if wanted.kind == region.kind == OWNED and region.owner == wanted.owner._number
        ]
    # The ids of device memory, and a file's change time, vouch for the request alone.
    wide_start, wide_end, merged = (
        (low, high, []) if is_pin or wanted.kind == IDENTIFIED else _widen(cache, low, high, wanted, seen)
    )
    wide = wanted
    if (wide_start, wide_end) == (low, high):
        # An upgrade keeps what the same pages had, so that two kinds of request do not take turns missing.
        merged = [region for region in seen if (region.start, region.end) == (low, high)]
        for region in merged:
            wide = wide._replace(access=wide.access | region.access)
    is_wider = (wide_start, wide_end, wide) != (low, high, wanted)
    if is_wider and _try_wider(cache, holds, wide_start, wide_end, wide, merged, seen):
        _replace(cache, seen, wide_start, wide_end, wide.access)
        return True
    table = cache.table
    if (
        cache.queue.callbacks
        or table.regions >= table.max_regions
        or table.nbytes + high - low > table.max_bytes
    ):
        _replace(cache, seen, low, high, wanted.access)
        cache.queue.run(None)
    register(cache, holds, low, high, wanted)
    _replace(cache, seen, low, high, wanted.access)
    return True
