"""Segments: how a range past a device's cap is split, and how a holder sees its regions."""

import errno
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from leakcheck._spi import format_size
from mpool._base.alignment import align_down
from mpool._base.errors import RegistrationError
from mpool._cache.index import RegionIndex, region_of
from mpool._native.loader import native


class _Fields(NamedTuple):
    address: int
    """Where the region starts."""
    nbytes: int
    """The region's size."""
    key: Any
    """What the transport returned for the region."""


class Segment(_Fields):
    """One region, as it was registered with the device. It unpacks as its address, size and key."""

    generation = 0
    """A number that no other region of the process ever has."""


def split(cache: RegionIndex, start: int, end: int, granule: int | None) -> Iterator[tuple[int, int]]:
    """Pieces that each fit the cap once they are rounded out to the device's alignment."""
    origin = start
    while True:
        reach = align_down(start, cache.alignment) + cache.cap
        if end <= reach:
            yield start, end
            return
        cut = reach if granule is None else _last_boundary(cache, origin, reach, granule)
        if cut <= start:
            rule = "" if cache.overlap else f" and of {cache.alignment}, as its regions may not overlap"
            raise RegistrationError(
                f"{cache.name} registers at most {format_size(cache.cap)} at once, and within that there is no "
                f"place to split on a multiple of the granule ({granule}){rule}",
                status=errno.EINVAL,
            )
        yield start, cut
        start = cut


def _last_boundary(cache: RegionIndex, origin: int, reach: int, granule: int) -> int:
    if cache.overlap:
        return reach - (reach - origin) % granule
    # Solve origin + n * granule = 0 (mod alignment) for n.
    common = math.gcd(granule, cache.alignment)
    if origin % common:
        return origin
    period = cache.alignment // common
    first = origin + -(origin // common) * pow(granule // common, -1, period) % period * granule
    return reach - (reach - first) % (period * granule)


def segment_at(cache: RegionIndex, index: int) -> Segment:
    region = cache.tables.region(index)
    address, serial = cache.from_index(region.start)[0], cache.tables.serial(index)
    segment = Segment(address, region.end - region.start, native.key_of(index))
    segment.generation = serial
    return segment


def held_segments(cache: RegionIndex, holds: list[int]) -> tuple[Segment, ...]:
    if not cache.table.open:
        raise cache.revoked()
    indexes = dict.fromkeys(region_of(hold) for hold in holds)
    segments = tuple(segment_at(cache, index) for index in indexes)
    # Asked afterwards, since another thread may have taken the regions away meanwhile.
    is_intact = all(cache.tables.region(index).cache == cache.table.number for index in indexes)
    if not cache.table.open:
        raise cache.revoked()
    if not is_intact:
        raise RegistrationError(
            f"this key of {cache.name} was revoked: its memory was unmapped or invalidated, and registered anew",
            status=errno.ESTALE,
        )
    return segments


def under(segments: tuple[Segment, ...], address: int, nbytes: int) -> tuple[Segment, ...]:
    """A view may hold the regions of its whole allocation, but lists only those that it touches."""
    if len(segments) == 1:
        return segments
    return tuple(each for each in segments if address - each.nbytes < each.address < address + nbytes)


def only_segment(cache: RegionIndex, segments: tuple[Segment, ...]) -> Segment:
    if len(segments) != 1:
        raise RegistrationError(
            f"this range is {len(segments)} segments on {cache.name}, each with its own key: use .segments",
            status=errno.E2BIG,
        )
    return segments[0]
