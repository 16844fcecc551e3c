"""Doubly linked lists of regions. A region is in one at most. The lock is held."""

from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import kernel
from mpool._kernels.core.basics import region_at, require_lock
from mpool._kernels.core.tree import MOST_CHECKED
from mpool._native.layout import HOLDERS, LISTED, LIVE, PHASE, QUEUED, VALID, Cache, RegionIndex, RegionList


@kernel
def check_list(regions: RegionList, flags: int, expected: int) -> None:
    """Of the state's bits in `flags`, every member has just those in `expected`."""
    previous, index, seen = 0, regions.head, 0
    while index != 0 and seen < MOST_CHECKED:
        require(region_at(index).previous == previous, "a list's links agree in both directions")
        require((region_at(index).state & flags) == expected, "a region's state says which list it is in")
        previous, index, seen = index, region_at(index).next, seen + 1
    require(index != 0 or regions.tail == previous, "a list ends at its tail")


@kernel
def check_lists(cache: Cache) -> None:
    check_list(cache.lru, LISTED | PHASE, LISTED | LIVE)
    check_list(cache.pending_deregister, LISTED | PHASE | VALID | HOLDERS, QUEUED)


@kernel
def list_append(regions: RegionList, index: RegionIndex) -> None:
    require_lock()
    region_at(index).previous = regions.tail
    region_at(index).next = 0
    if regions.tail != 0:
        region_at(regions.tail).next = index
    else:
        regions.head = index
    regions.tail = index


@kernel
def list_remove(regions: RegionList, index: RegionIndex) -> None:
    require_lock()
    region = region_at(index)
    if region.previous != 0:
        region_at(region.previous).next = region.next
    else:
        regions.head = region.next
    if region.next != 0:
        region_at(region.next).previous = region.previous
    else:
        regions.tail = region.previous
