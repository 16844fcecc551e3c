"""Looking at the regions that a request touches."""

from typing import NamedTuple

from mpool._base.alignment import align_down, align_up
from mpool._cache.cache import Cache
from mpool._native import layout


class Seen(NamedTuple):
    """A copy of a region's fields at one moment. The kernels act on it only if slot and serial still match."""

    slot: int
    serial: int
    start: int
    end: int
    state: int
    owner: int  # The number of the owner that it was made for.

    @property
    def is_held(self) -> bool:
        return bool(self.state & layout.HOLDERS)

    @property
    def hold_count(self) -> int:
        return (self.state & layout.HOLDERS) // layout.HOLD

    @property
    def is_valid(self) -> bool:
        return bool(self.state & layout.VALID)

    @property
    def phase(self) -> int:
        return self.state & layout.PHASE

    def allows(self, access: int) -> bool:
        return (access & self.access) == access

    @property
    def access(self) -> int:
        return (self.state >> layout.ACCESS_SHIFT) & layout.ACCESS_BITS

    @property
    def kind(self) -> int:
        return (self.state >> layout.KIND_SHIFT) & layout.KIND_BITS


def look(cache: Cache, indexes: list[int]) -> list[Seen]:
    tables = cache.tables
    regions = [(index, tables.serial(index), tables.region(index)) for index in indexes]
    seen = [
        Seen(index, serial, region.start, region.end, region.state, tables.owner_number(index))
        for index, serial, region in regions
    ]
    return [
        each
        for each, (_, _, region) in zip(seen, regions, strict=True)
        if region.cache == cache.table.number and tables.serial(each.slot) == each.serial
    ]


def is_kept_mapped(cache: Cache, region: Seen, start: int, end: int) -> bool:
    """Whether an unwatched region's holders keep this part of it where it was. The rest may have been freed."""
    position, grain = max(start, region.start), cache.table.grain
    for low, high in sorted(cache.extents_held(region.slot, region.start, region.end)):
        if align_down(low, grain) <= position:
            position = max(position, align_up(high, grain))
    return position >= min(end, region.end)
