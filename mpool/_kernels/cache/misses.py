"""The steps of a miss on either side of the call to the device. Python and `compiled_miss` both take them."""

import ctypes

from mpool._kernels.cache.hooks import hooks_are_intact
from mpool._kernels.cache.keys import store_key
from mpool._kernels.cache.owners import as_owner
from mpool._kernels.cache.regions import add_hold, is_registering, publish_region
from mpool._kernels.cache.watches import watch_covering
from mpool._kernels.compiler.decorators import builtin, drops_lock, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, atomic_load, store, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import (
    append_int,
    is_tracing,
    lock,
    owner_link,
    region_at,
    unlock,
)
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
    REGION_DOMAIN,
    SHARED,
    UNKNOWN_OWNER,
    WATCHED,
    Cache,
    Chunk,
    IntList,
    Node,
    Object,
    OwnerFields,
    OwnerObject,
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
def has_source(start: int, end: int, kind: int, owner_number: int) -> bool:
    """Whether what would keep a region of this kind fresh is there. It may have ended since Python looked."""
    if kind == WATCHED:
        return watch_covering(start, end) != 0
    return hooks_are_intact() if kind == HOOKED else kind != OWNED or owner_number > 0


@inlined
def tie_to_owner(cache: Cache, index: int, kind: int, owner: OwnerFields, number: int) -> None:
    if number > 0:
        store(owner_link(index), number)
        if kind == OWNED or not cache.overlap:
            owner.has_regions = 1
    elif number == UNKNOWN_OWNER and kind == SHARED and not cache.overlap:
        store(owner_link(index), LENT)


@inlined
def has_room(cache: Cache, nbytes: int) -> bool:
    return cache.regions < cache.max_regions and nbytes <= cache.max_bytes - cache.nbytes


@drops_lock
@kernel
def reserve_and_unlock(cache: Cache, start: int, end: int, access: int, kind: int, owner: OwnerFields) -> int:
    """Makes a region that is still to be registered. Returns a hold on it, or which limit forbids it."""
    index = NO_ROOM
    # Read once, since a thread with the GIL may end the owner meanwhile.
    number = atomic_load(owner.address_of_number)
    if not has_source(start, end, kind, number):
        kind = SHARED
    were_few = tables().regions_used < MANY_REGIONS
    if has_room(cache, end - start):
        index = insert_region(cache, start, end, (access << ACCESS_SHIFT) | (kind << KIND_SHIFT))
    if index <= 0:
        unlock()
        return index
    hold = add_hold(cache, index, start, end) | FRESH
    tie_to_owner(cache, index, kind, owner, number)
    chunks = at(Cache, tables().chunks).root
    chunk = next_overlap(chunks, start, end, 0)
    while chunk != 0:
        at(Chunk, region_at(chunk).key_local).exposed = 1
        chunk = next_overlap(chunks, start, end, chunk)
    are_many = tables().regions_used >= MANY_REGIONS
    unlock()
    if were_few and are_many:
        use_huge_pages()
    return hold


@builtin
def reserve_region(
    cache: Cache, start: int, end: int, access: int, kind: int, owner: OwnerObject, holds: IntList
) -> int:
    """The same for Python. The hold goes into the list, and the region's index is returned."""
    lock()
    hold = reserve_and_unlock(cache, start, end, access, kind, as_owner(owner))
    if hold <= 0:
        return hold
    append_int(holds, hold)
    return hold >> HOLD_SHIFT


@inlined
def chunk_flags(start: int, end: int) -> int:
    """The lock is held."""
    return ON_BLOCK * (next_overlap(at(Cache, tables().chunks).root, start, end, 0) != 0)


@builtin
def raw_flags(start: int, end: int) -> int:
    """For the record of a raw range, which keeps no lease on a block."""
    lock()
    flags = chunk_flags(start, end)
    unlock()
    return flags


@builtin
def publish_last(cache: Cache, holds: IntList, key: Object) -> int:
    """Gives its key to the region that was reserved last. Returns whether the cache is still open."""
    index = c.PyLong_AsLongLong(c.PyList_GetItem(holds, c.PyList_Size(holds) - 1)) >> HOLD_SHIFT
    region = region_at(index)
    if is_registering(index):
        form = store_key(region, key)
        lock()
        publish_region(cache, index, form)
        unlock()
        if is_tracing():  # By the slot, since regions may share an address.
            c.PyTraceMalloc_Track(REGION_DOMAIN, address_of(region), region.end - region.start)
    return cache.open
