"""The first step of a miss: reserving a region, which Python then asks the device for."""

from mpool._kernels import externals as c
from mpool._kernels.basics import append_int, lock, region_at, unlock
from mpool._kernels.intrinsics import at, builtin, kernel, world
from mpool._kernels.monitor import settle, watch_covering
from mpool._kernels.regions import add_hold, insert_region
from mpool._kernels.tree import next_overlap
from mpool._native.layout import (
    ACCESS_SHIFT,
    FRESH,
    HINT_SLOTS,
    KIND_SHIFT,
    NO_ROOM,
    ON_BLOCK,
    WATCHED,
    Cache,
    Chunk,
    Object,
)

MANY_REGIONS = 1 << 14
MADV_HUGEPAGE, MADV_COLLAPSE = 14, 25
REGION_BYTES = 64


@kernel
def use_huge_pages() -> None:
    """With this many regions, a lookup waits mostly for the TLB. With few, huge pages would only waste memory."""
    c.madvise(world().regions, world().region_limit * REGION_BYTES, MADV_HUGEPAGE)
    c.madvise(world().regions, 2 * MANY_REGIONS * REGION_BYTES, MADV_COLLAPSE)
    c.madvise(world().hints, 4 * HINT_SLOTS, MADV_HUGEPAGE)
    c.madvise(world().hints, 4 * HINT_SLOTS, MADV_COLLAPSE)


@kernel
def reserve_and_unlock(cache: Cache, start: int, end: int, access: int, kind: int, holds: Object) -> int:
    index = NO_ROOM
    were_few = world().regions_used < MANY_REGIONS
    if cache.regions < cache.max_regions and end - start <= cache.max_bytes - cache.nbytes:
        index = insert_region(cache, start, end, access << ACCESS_SHIFT | kind << KIND_SHIFT)
    if index <= 0:
        unlock()
        return index
    hold = add_hold(cache, index, start, end) | FRESH
    chunks = at(Cache, world().chunks).root
    chunk = next_overlap(chunks, start, end, 0)
    while chunk != 0:
        at(Chunk, region_at(chunk).key_local).exposed = 1
        chunk = next_overlap(chunks, start, end, chunk)
    unlock()
    append_int(holds, hold)
    if were_few and world().regions_used >= MANY_REGIONS:
        use_huge_pages()
    return index


@builtin
def reserve_region(cache: Cache, start: int, end: int, access: int, kind: int, holds: Object) -> int:
    """Makes a pending region with one hold, within the cache's limits. Returns its index, or why not."""
    lock()
    return reserve_and_unlock(cache, start, end, access, kind, holds)


@builtin
def reserve_if_plain(cache: Cache, start: int, end: int, access: int, kind: int, holds: Object) -> int:
    """The same, but only where there is no policy to apply: no neighbour, no work waiting, no watch to begin."""
    if kind == WATCHED:
        settle()
    lock()
    is_plain = cache.pending == 0 and next_overlap(cache.root, start, end, 0) == 0
    if is_plain and (kind != WATCHED or watch_covering(start, end) != 0):
        return reserve_and_unlock(cache, start, end, access, kind, holds)
    unlock()
    return NO_ROOM


@builtin
def raw_flags(start: int, end: int) -> int:
    """For the record of a raw range, which keeps no lease on a block."""
    lock()
    touches_chunk = next_overlap(at(Cache, world().chunks).root, start, end, 0) != 0
    unlock()
    return ON_BLOCK * touches_chunk
