"""Misses that touch other regions: widening where a device allows overlap, and going around where it does not."""

import errno
from typing import TYPE_CHECKING, NamedTuple

from mpool import _limits
from mpool._errors import RegistrationError
from mpool._native import layout
from mpool._native.layout import HOLD, HOLDERS, PRIVATE, SHARED, STALE, VALID, WATCHED
from mpool._native.loader import native
from mpool._request import Options
from mpool._sizes import format_size

if TYPE_CHECKING:
    from mpool._cache import Cache


class _Seen(NamedTuple):
    """A region at one moment."""

    slot: int
    serial: int
    start: int
    end: int
    state: int

    @property
    def access(self) -> int:
        return self.state >> layout.ACCESS_SHIFT & layout.ACCESS_BITS

    @property
    def kind(self) -> int:
        return self.state >> layout.KIND_SHIFT & layout.KIND_BITS


def _look(cache: "Cache", indexes: list[int]) -> list[_Seen]:
    process = cache.process
    regions = [(index, process.serial(index), process.region(index)) for index in indexes]
    seen = [_Seen(index, serial, region.start, region.end, region.state) for index, serial, region in regions]
    return [
        each
        for each, (_, _, region) in zip(seen, regions, strict=True)
        if region.cache == cache.table.number and process.serial(each.slot) == each.serial
    ]


def _is_kept_mapped(cache: "Cache", region: _Seen, start: int, end: int) -> bool:
    """Whether an unwatched region's holders keep this part of it where it was. The rest may have been freed."""
    position, grain = max(start, region.start), cache.table.grain
    for low, high in sorted(cache.extents_held(region.slot, region.start, region.end)):
        if low & -grain <= position:
            position = max(position, high + grain - 1 & -grain)
    return position >= min(end, region.end)


def _hold_part_in_use(
    cache: "Cache", holds: list[int], start: int, end: int, access: int, seen: list[_Seen]
) -> bool:
    return any(
        region.start <= start
        and region.end >= end
        and not access & ~region.access
        and _is_kept_mapped(cache, region, start, end)
        and native.hold_region(cache.address, region.slot, region.serial, start, end, holds)
        for region in seen
    )


def _widen(
    cache: "Cache", low: int, high: int, access: int, kind: int, seen: list[_Seen]
) -> tuple[int, int, list[_Seen]]:
    """At most three times the request, so that a miss costs a bounded multiple of what was asked for."""
    size = high - low
    start, end, merged = low, high, []
    for region in seen:
        shared = min(high, region.end) - max(low, region.start)
        if region.access != access or 4 * shared < size:
            continue
        if not region.state & HOLDERS:
            if max(end, region.end) - min(start, region.start) <= 2 * size:
                start, end = min(start, region.start), max(end, region.end)
                merged.append(region)
        elif kind == WATCHED and 2 * shared >= size:
            # A held region cannot be replaced. Growing ahead of a growing request keeps the total linear.
            floor, ceiling = cache.process.monitor.watched_extent(low, high)
            if region.end < high:
                end = max(end, min(high + size, ceiling & -cache.alignment))
            elif region.start > low:
                start = min(start, max(low - size, floor + cache.alignment - 1 & -cache.alignment))
    return (start, end, merged) if end - start <= min(cache.cap, 3 * size) else (low, high, [])


def _replace(cache: "Cache", seen: list[_Seen], start: int, end: int, access: int) -> None:
    """Regions that the new one makes needless go: now if idle, else at their last release."""
    for region in seen:
        if start <= region.start and region.end <= end and not region.access & ~access:
            native.retire_region(cache.address, region.slot, region.serial, False)


def _try_wider(
    cache: "Cache",
    holds: list[int],
    wide: tuple[int, int, int],
    kind: int,
    vouched: list[_Seen],
    seen: list[_Seen],
) -> bool:
    """Evicts nothing, and any failure is left for the plain request to meet."""
    start, end, access = wide
    if _limits.device_regions(cache) >= (cache.gate.device.max_regions or layout.EVERYTHING):
        return False
    index = native.reserve_region(cache.address, start, end, access, kind, holds)
    if index <= 0:
        return False
    try:
        # From here on an event reaches the new region. This rules out one that came just before.
        if kind != WATCHED or (
            cache.process.monitor.is_watched(start, end) and not native.was_discarded_lately(start, end)
        ):
            now = {
                region.serial
                for region in _look(cache, [region.slot for region in vouched])
                if region.state & VALID
            }
            if all(region.serial in now for region in vouched):
                if cache.drain.callbacks:  # They are promised a call before anything takes a region's place.
                    _replace(cache, seen, *wide)
                    cache.drain.run()
                cache.call_register(holds, cache.request(*wide))
                return True
    except Exception:
        if not cache.table.open:
            raise
    native.drop_holds(cache.address, holds, len(holds) - 1, True)
    return False


def hold_among(
    cache: "Cache", holds: list[int], start: int, end: int, access: int, kind: int, found: list[int]
) -> bool:
    """For a device that allows overlap. Returns whether anything had to be registered."""
    low, high = start & -cache.alignment, end + cache.alignment - 1 & -cache.alignment
    seen = _look(cache, found)
    if kind == SHARED:
        if _hold_part_in_use(cache, holds, start, end, access, seen):
            return False
        cache.register(holds, low, high, access, kind)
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
        cache.drain.callbacks
        or table.regions >= table.max_regions
        or table.nbytes + high - low > table.max_bytes
    ):
        _replace(cache, seen, low, high, access)
        cache.drain.run()
    cache.register(holds, low, high, access, kind)
    _replace(cache, seen, low, high, access)
    return True


def _conflict(cache: "Cache", region: _Seen, start: int, end: int, options: Options) -> str | None:
    """Why a held region can be neither used nor removed."""
    if region.state & layout.PHASE != layout.LIVE:
        return "is being registered, or could not be deregistered"
    if not region.state & VALID:
        records = cache.holders(region.start, region.end)
        all_lost_bytes = all(record.state & layout.DAMAGED for record in records)
        if region.state & STALE and all_lost_bytes and len(records) >= (region.state & HOLDERS) // HOLD:
            return None
        return "is stale, but held by a registration whose own bytes are intact"
    if region.kind == PRIVATE or options.cache in ("off", "chunk"):
        return "is held, and a registration with cache='off' shares no region"
    if options.access & ~region.access:
        return "is held with less access than was requested"
    is_unwatched = region.kind == SHARED or (region.kind == layout.MANUAL and options.cache != "manual")
    if (
        is_unwatched
        and not cache.process.region(region.slot).covering
        and not _is_kept_mapped(cache, region, start, end)
    ):
        return "is unwatched and only partly held, so the rest of it may be stale"
    return None


def _clear_the_way(cache: "Cache", start: int, end: int, options: Options) -> list[_Seen]:
    """Deregisters the idle and stale regions that touch a range, and returns the held ones."""
    low, high = start & -cache.alignment, end + cache.alignment - 1 & -cache.alignment
    while True:
        native.settle()
        cache.drain.run()
        if not cache.table.open:
            raise cache.refusal()
        found: list[int] = []
        native.list_regions(cache.address, low, high, 0, found)
        seen = _look(cache, found)
        for region in seen:
            is_busy = (
                region.state & HOLDERS
                or region.state & layout.PHASE == layout.CLAIMED
                or cache.gate.is_calling()
            )
            if is_busy and (reason := _conflict(cache, region, start, end, options)):
                where = f"{format_size(region.end - region.start)} at {cache.from_index(region.start)[0]:#x}"
                raise RegistrationError(
                    f"{cache.name} forbids overlap, and a region in the way ({where}) {reason}. Release it first.",
                    status=errno.EBUSY,
                )
        in_the_way = [region for region in seen if not (region.state & HOLDERS and region.state & VALID)]
        if not in_the_way:
            return seen
        for region in in_the_way:
            if region.state & HOLDERS:
                cache.drain.deregister_now([region.slot])
            else:
                native.retire_region(cache.address, region.slot, region.serial, True)


def hold_without_overlap(
    cache: "Cache", holds: list[int], start: int, end: int, options: Options, kind: int, origin: int
) -> bool:
    """Uses the held regions in the range and registers the gaps. Returns whether there were any."""
    position, high = start & -cache.alignment, end + cache.alignment - 1 & -cache.alignment
    registered = False
    while position < high:
        held = _clear_the_way(cache, max(position, start), end, options)
        for cut in (bound for region in held for bound in (region.start, region.end) if start < bound < end):
            if options.granule and (cut - origin) % options.granule:
                raise RegistrationError(
                    f"{cache.name} forbids overlap, and a held region would split the range at "
                    f"{cache.from_index(cut)[0]:#x}, which is no multiple of the granule ({options.granule})",
                    status=errno.EBUSY,
                )
        for region in held:
            if region.start > position:
                cache.register(holds, position, region.start, options.access, kind)
                position, registered = region.start, True
            if not native.hold_region(cache.address, region.slot, region.serial, start, end, holds):
                break  # Released or invalidated since we looked.
            position = region.end
        else:
            if position < high:
                cache.register(holds, position, high, options.access, kind)
                return True
    return registered
