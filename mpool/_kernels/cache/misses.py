"""The steps of a miss on either side of the call to the device, which is Python's."""

import ctypes

from mpool._kernels.cache.hooks import hooks_are_intact
from mpool._kernels.cache.owners import as_owner
from mpool._kernels.cache.regions import add_hold, publish_region
from mpool._kernels.cache.userfaultfd import sync_unmap_events
from mpool._kernels.cache.watches import watch_covering
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import at, bindings, store, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import (
    append_int,
    lock,
    new_reference,
    new_tuple,
    owner_link,
    region_at,
    unlock,
)
from mpool._kernels.core.bits import align_down, align_up
from mpool._kernels.core.slots import insert_region
from mpool._kernels.core.tree import next_overlap
from mpool._native.layout import (
    ACCESS_SHIFT,
    FRESH,
    HINT_BYTES,
    HOLD_SHIFT,
    HOOKED,
    KIND_SHIFT,
    LENT,
    NO_ROOM,
    ON_BLOCK,
    OWNED,
    SHARED,
    UNKNOWN_OWNER,
    WATCHED,
    Cache,
    Chunk,
    HandleFields,
    Node,
    Object,
    OwnerFields,
    Region,
)

MANY_REGIONS = 1 << 14
MADV_HUGEPAGE, MADV_COLLAPSE = 14, 25
REGION_BYTES, NODE_BYTES = ctypes.sizeof(Region), ctypes.sizeof(Node)


@kernel
def use_huge_pages() -> None:
    """With this many regions, a lookup waits mostly for the TLB. With few, huge pages would only waste memory."""
    c.madvise(tables().regions, tables().region_limit * REGION_BYTES, MADV_HUGEPAGE)
    c.madvise(tables().regions, 2 * MANY_REGIONS * REGION_BYTES, MADV_COLLAPSE)
    c.madvise(tables().nodes, tables().region_limit * NODE_BYTES, MADV_HUGEPAGE)
    c.madvise(tables().page_hints, HINT_BYTES, MADV_HUGEPAGE)
    c.madvise(tables().page_hints, HINT_BYTES, MADV_COLLAPSE)


@inlined
def has_source(start: int, end: int, kind: int, owner: OwnerFields) -> bool:
    """Whether what would keep a region of this kind fresh is there. It may have ended since Python looked."""
    if kind == WATCHED:
        return watch_covering(start, end) != 0
    return hooks_are_intact() if kind == HOOKED else kind != OWNED or owner.number > 0


@inlined
def tie_to_owner(cache: Cache, index: int, kind: int, owner: OwnerFields) -> None:
    if owner.number > 0:
        store(owner_link(index), owner.number)
        owner.has_regions |= kind == OWNED or not cache.overlap
    elif owner.number == UNKNOWN_OWNER and kind == SHARED and not cache.overlap:
        store(owner_link(index), LENT)


@kernel
def reserve_and_unlock(
    cache: Cache, start: int, end: int, access: int, kind: int, owner: Object, holds: Object
) -> int:
    index = NO_ROOM
    if not has_source(start, end, kind, as_owner(owner)):
        kind = SHARED
    were_few = tables().regions_used < MANY_REGIONS
    if cache.regions < cache.max_regions and end - start <= cache.max_bytes - cache.nbytes:
        index = insert_region(cache, start, end, (access << ACCESS_SHIFT) | (kind << KIND_SHIFT))
    if index <= 0:
        unlock()
        return index
    hold = add_hold(cache, index, start, end) | FRESH
    tie_to_owner(cache, index, kind, as_owner(owner))
    chunks = at(Cache, tables().chunks).root
    chunk = next_overlap(chunks, start, end, 0)
    while chunk != 0:
        at(Chunk, region_at(chunk).key_local).exposed = 1
        chunk = next_overlap(chunks, start, end, chunk)
    unlock()
    append_int(holds, hold)
    if were_few and tables().regions_used >= MANY_REGIONS:
        use_huge_pages()
    return index


@builtin
def reserve_region(
    cache: Cache, start: int, end: int, access: int, kind: int, owner: Object, holds: Object
) -> int:
    """Makes a region that is still to be registered, and holds it. Returns its index, or which limit forbids it."""
    lock()
    return reserve_and_unlock(cache, start, end, access, kind, owner, holds)


@kernel
def reserve_if_plain(
    cache: Cache, start: int, end: int, access: int, kind: int, owner: Object, holds: Object
) -> int:
    """The same, but only where there is no policy to apply: no neighbour, no work waiting, no watch to begin."""
    if kind == WATCHED and not sync_unmap_events():
        return NO_ROOM
    lock()
    is_plain = cache.has_work == 0 and next_overlap(cache.root, start, end, 0) == 0
    if is_plain and has_source(start, end, kind, as_owner(owner)):
        return reserve_and_unlock(cache, start, end, access, kind, owner, holds)
    unlock()
    return NO_ROOM


@builtin
def raw_flags(start: int, end: int) -> int:
    """For the record of a raw range, which keeps no lease on a block."""
    lock()
    touches_chunk = next_overlap(at(Cache, tables().chunks).root, start, end, 0) != 0
    unlock()
    return ON_BLOCK * touches_chunk


@builtin
def begin_plain_miss(
    registration: Object, kind: int, access: Object, memory: Object, holds: Object
) -> Object:
    """Reserves the region for a Registration that the fast path began. Returns its `btl.Request`, or None."""
    handle = at(HandleFields, registration)
    cache = at(Cache, handle.table)
    owner = handle.owner
    start = align_down(handle.address, cache.grain)
    end = align_up(handle.address + handle.nbytes, cache.grain)
    request = new_tuple(bindings().request_type, 4)
    if request == 0:
        return 0
    c.PyTuple_SetItem(request, 0, c.PyLong_FromLongLong(start))
    c.PyTuple_SetItem(request, 1, c.PyLong_FromLongLong(end - start))
    c.PyTuple_SetItem(request, 2, new_reference(access))
    c.PyTuple_SetItem(request, 3, new_reference(memory))
    if (
        cache.open
        and end - start <= cache.cap
        and reserve_if_plain(cache, start, end, cache.access, kind, owner, holds) > 0
    ):
        return request
    c.Py_DecRef(request)
    return new_reference(bindings().none)


@builtin
def publish_last(cache: Cache, holds: Object, key: Object) -> int:
    """Publishes the region that was reserved last. Returns whether the cache is still open."""
    hold = c.PyLong_AsLongLong(c.PyList_GetItem(holds, c.PyList_Size(holds) - 1))
    publish_region(cache, hold >> HOLD_SHIFT, key)
    return cache.open
