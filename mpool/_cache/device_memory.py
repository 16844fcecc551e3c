"""Hits on device memory, each of which asks CUDA whether the range is still in the same allocations."""

from typing import TYPE_CHECKING

from mpool._base.request import Options
from mpool._cache.cache import Cache
from mpool._cache.index import HIT_KINDS, region_of
from mpool._cache.neighbours import Seen, look
from mpool._freshness.buffer_ids import buffer_ids
from mpool._native.handles import Owner
from mpool._native.layout import FRESH, IDENTIFIED, OWNED, RAW
from mpool._native.loader import native

if TYPE_CHECKING:
    from btl._spi import Allocation


def allocations_under(cache: Cache, start: int, end: int) -> "list[Allocation] | None":
    """With their places as the cache's index has them."""
    address, memory = cache.from_index(start)
    found = None if memory == "host" else buffer_ids().under(address, end - start)
    shift = start - address
    return found and [each._replace(start=each.start + shift, end=each.end + shift) for each in found]


def _recorded_under(cache: Cache, region: Seen) -> "list[Allocation]":
    serial, allocations = cache.allocations.get(region.slot, (0, []))
    return allocations if serial == region.serial else []


def hold_if_unchanged(
    cache: Cache,
    holds: list[int],
    start: int,
    end: int,
    options: Options,
    owner: Owner,
    now: "list[Allocation]",
) -> bool:
    """Holds a region that was registered for the allocations that are there `now`.

    On the way, it invalidates the regions whose allocations have been replaced, even if they are held.
    """
    regions = [each for each in look(cache, cache.regions(start, end)) if each.is_valid]
    kinds = HIT_KINDS[options.cache] | (0 if options.cache == "owner" else 1 << IDENTIFIED)
    for region in regions:
        for then in _recorded_under(cache, region):
            if then not in now and then.start < now[-1].end and then.end > now[0].start:
                native.device_memory_changed(
                    cache.address, max(then.start, region.start), min(then.end, region.end)
                )
    may_span_others = not (options.is_pin and cache.overlap)  # A pin would end with any of them.
    return any(
        region.start <= start
        and end <= region.end
        and region.allows(options.access)
        and kinds >> region.kind & 1
        and (region.kind != OWNED or region.owner == owner._number)
        and (cache.overlap or RAW in (region.owner, owner._number) or region.owner == owner._number)
        and all(allocation in _recorded_under(cache, region) for allocation in now)
        and (may_span_others or _recorded_under(cache, region) == now)
        and native.hold_region(cache.address, region.slot, region.serial, start, end, holds)
        for region in regions
    )


def record_allocations(cache: Cache, new_holds: list[int], allocations: "list[Allocation]") -> None:
    for hold in new_holds:
        if hold & FRESH:
            cache.table.has_buffer_ids = True
            cache.allocations[region_of(hold)] = cache.tables.serial(region_of(hold)), allocations
