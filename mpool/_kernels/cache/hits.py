"""The hit path: finding a region that covers a range, and taking a hold on it."""

from mpool._kernels.cache.files import if_file_is_unchanged
from mpool._kernels.cache.hooks import check_hooks, kinds_in_doubt
from mpool._kernels.cache.owners import as_owner
from mpool._kernels.cache.regions import add_hold, hint_for, hinted
from mpool._kernels.cache.userfaultfd import sync_unmap_events
from mpool._kernels.compiler.decorators import builtin, inlined, kernel, takes_lock
from mpool._kernels.compiler.intrinsics import at, load, store32, tables
from mpool._kernels.core.basics import append_int, lock, node_at, owner_link, region_at, unlock
from mpool._kernels.core.bits import align_down, align_up, has_all, has_any, has_bit, kind_of
from mpool._kernels.core.holders import next_holder
from mpool._kernels.core.records import ledger_has_room, open_registration_record
from mpool._kernels.core.tickets import hold_has, record_of, region_of
from mpool._kernels.core.tree import next_overlap
from mpool._native import layout
from mpool._native.layout import Cache, Hold, IntList, OwnerFields, OwnerObject, RegionIndex, Request


@inlined
def suits_owner(cache: Cache, index: RegionIndex, kind: int, owner: int) -> bool:
    """Where overlap is forbidden, an object that held another's region would keep that region in the way after the
    other was freed. So Python decides those requests."""
    if kind == layout.OWNED:
        return load(owner_link(index)) == owner
    return (
        cache.overlap != 0
        or owner == layout.RAW
        or load(owner_link(index)) == owner
        or load(owner_link(index)) == layout.RAW
    )


@inlined
def serves(
    cache: Cache, index: RegionIndex, start: int, end: int, access: int, kinds: int, owner: int
) -> bool:
    region = region_at(index)
    state = region.state
    fits = (
        has_all(state, layout.VALID | (access << layout.ACCESS_SHIFT))
        & has_bit(kinds, kind_of(state))
        & (region.cache == cache.number)
        & (region.start <= start)
        & (region.end >= end)
        & ((kind_of(state) != layout.SHARED) | (region.covering != 0))
    )
    return fits and suits_owner(cache, index, kind_of(state), owner)


@kernel
def search(cache: Cache, start: int, end: int, access: int, kinds: int, owner: int) -> RegionIndex:
    # Regions that start at or below `start`, and end at or above `end`.
    index = next_overlap(cache.root, end - 1, start + 1, 0) if kinds != 0 else 0
    needed = align_up(end, cache.alignment) - align_down(start, cache.alignment)
    while index != 0:
        is_exact = region_at(index).end - region_at(index).start <= needed
        allowed = kinds | (kinds >> layout.EXACT_SHIFT) if is_exact else kinds
        if serves(cache, index, start, end, access, allowed, owner):
            store32(hint_for(cache, start), int(index))
            break
        index = next_overlap(cache.root, end - 1, start + 1, index)
    return index


@inlined
def find(cache: Cache, start: int, end: int, access: int, kinds: int, owner: int) -> RegionIndex:
    """The lock is held."""
    index = hinted(cache, start)
    if not serves(cache, index, start, end, access, kinds, owner):
        index = search(cache, start, end, access, kinds, owner)
    return (
        if_file_is_unchanged(cache, index) if kind_of(region_at(index).state) == layout.IDENTIFIED else index
    )


@inlined
def needs_monitor_check(cache: Cache, index: RegionIndex, owner: OwnerFields) -> bool:
    """Whether a region that was found can be believed only after asking its monitor.

    The wait for unmap events guards against an address that has just changed hands. That cannot be so if the region
    was made for this owner, or was there at an earlier wait, and the owner has had the address ever since.
    """
    kind = kind_of(region_at(index).state)
    if not has_bit(kinds_in_doubt(cache), kind):
        return False
    if kind == layout.WATCHED and owner.number > 0:
        return node_at(index).serial > owner.synced_serial and load(owner_link(index)) != owner.number
    return True


@kernel
def check_monitors(kinds: int, owner: OwnerFields) -> int:
    """Drops the lock to ask both, since the next search may find a region of either. Returns the kinds to believe."""
    serial = tables().last_serial
    unlock()
    if tables().hooks_trusted_until != 0:
        check_hooks()  # If they have lapsed, this gives up their regions.
    is_sure = sync_unmap_events()
    lock()
    if not is_sure:
        return kinds & ~(1 << layout.WATCHED) & ~(1 << (layout.EXACT_SHIFT + layout.WATCHED))
    if owner.number > 0:
        owner.synced_serial = serial
    return kinds


@takes_lock
@kernel
def lock_and_find(
    cache: Cache, start: int, end: int, access: int, kinds: int, owner: OwnerFields
) -> RegionIndex:
    """Returns a region that is fresh, or 0, with the lock held."""
    lock()
    index = find(cache, start, end, access, kinds, owner.number)
    if index != 0 and needs_monitor_check(cache, index, owner):
        index = find(cache, start, end, access, check_monitors(kinds, owner), owner.number)
    return index


@builtin
def hit_kinds(cache: Cache, mode: int, start: int) -> int:
    """The kinds of region that a kernel may hit. Once CUDA has vouched for device memory, only Python can check it."""
    needs_ids = start >= layout.HOST_LIMIT and cache.has_buffer_ids and mode != layout.MANUAL_MODE
    return 0 if needs_ids else (layout.HIT_KINDS_BY_MODE >> (8 * mode)) & 0xFF


@builtin
def pin_kinds(cache: Cache, mode: int, start: int) -> int:
    """The same for a pin. It ends with its region, so that must have no page which a neighbour could give back. It
    does not keep its pages mapped either, so it shares no unwatched region where it might have a watched one."""
    kinds = hit_kinds(cache, mode, start)
    if not cache.overlap:
        return kinds
    if mode == layout.AUTO_MODE:
        kinds &= ~(1 << layout.SHARED)
    return (kinds & ((1 << layout.OWNED) | (1 << layout.CHUNK))) | (kinds << layout.EXACT_SHIFT)


@inlined
def lies_on_a_heap(request: Request, hold: Hold) -> bool:
    if kind_of(region_of(hold).state) == layout.CHUNK:
        return True
    # A heap over the caller's memory lies in ordinary regions. So does another pool's, once a miss has exposed it.
    may_do_so = tables().borrowed_heaps != 0 or hold == 0 or hold_has(hold, layout.FRESH)
    return may_do_so and next_overlap(at(Cache, tables().chunks).root, request.start, request.end, 0) != 0


@inlined
def record_request(cache: Cache, request: Request, hold: Hold) -> None:
    """The lock is held, and the ledger has room."""
    flags = request.flags
    if has_any(flags, layout.ON_BLOCK) and not lies_on_a_heap(request, hold):
        flags -= layout.ON_BLOCK
    request.ticket = open_registration_record(
        cache, flags, request.address, request.nbytes, request.site, int(hold)
    )
    record_of(request.ticket).label = request.label


@inlined
def record_hit(cache: Cache, request: Request, index: RegionIndex) -> None:
    """The lock is held. It does nothing if no region was found, or if the ledger must grow first."""
    if index != 0 and ledger_has_room():
        cache.hits += 1
        record_request(cache, request, add_hold(cache, index, request.start, request.end))


@builtin
def hold_hit(
    cache: Cache, start: int, end: int, access: int, kinds: int, owner: OwnerObject, holds: IntList
) -> RegionIndex:
    index = lock_and_find(cache, start, end, access, kinds, as_owner(owner))
    hold = add_hold(cache, index, start, end) if index != 0 else 0
    unlock()
    if hold != 0:
        append_int(holds, int(hold))
    return index


@builtin
def hold_region(cache: Cache, index: RegionIndex, serial: int, start: int, end: int, holds: IntList) -> Hold:
    """Takes a hold on a region that Python chose, if it is still that one, and valid."""
    lock()
    is_same = (
        region_at(index).state & layout.VALID
        and region_at(index).cache == cache.number
        and node_at(index).serial == serial
    )
    hold = add_hold(cache, index, start, end) if is_same else 0
    unlock()
    if hold != 0:
        append_int(holds, int(hold))
    return hold


@builtin
def is_registered(cache: Cache, start: int, end: int) -> int:
    """Whether a caller holds any of these bytes. The regions are asked first, which often spares the index of
    holders."""
    found = False
    lock()
    index = next_overlap(cache.root, start, end, 0)
    while index != 0:
        state = region_at(index).state
        if (state & layout.HOLDERS) > layout.HOLD * (kind_of(state) == layout.CHUNK):
            found = has_any(state, layout.LOCKFREE_REF) or next_holder(cache.number, start, end, 0) != 0
            break
        index = next_overlap(cache.root, start, end, index)
    unlock()
    return found
