"""The ordinary miss on a native device, with no Python and no GIL: evict, reserve, register, and record.

A miss is ordinary if it is one region, of the pool's default kind, and no policy has anything to decide about it. For
any other, these kernels leave the cache as it was, apart from what they evicted, and `mpool._cache.miss` serves it.
"""

from mpool._kernels.cache.deregistering import deregister_natively, empty_queue, queue_oldest
from mpool._kernels.cache.device_calls import DeviceKey, register_with_device
from mpool._kernels.cache.keys import describe
from mpool._kernels.cache.misses import chunk_flags, has_room, has_source, reserve_and_unlock
from mpool._kernels.cache.owners import as_owner
from mpool._kernels.cache.regions import drop_hold, publish_region
from mpool._kernels.cache.userfaultfd import sync_unmap_events
from mpool._kernels.compiler.decorators import inlined, kernel
from mpool._kernels.compiler.intrinsics import at, load, scratch, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import lock, region_at, unlock
from mpool._kernels.core.bits import align_down, align_up, has_any, kind_of, phase_of
from mpool._kernels.core.call_lock import release_call_lock, take_call_lock, try_call_lock
from mpool._kernels.core.clock import SECOND
from mpool._kernels.core.records import ledger_has_room, open_registration_record
from mpool._kernels.core.tree import next_overlap
from mpool._native.layout import (
    HOLD_SHIFT,
    HUGE_PAGE,
    NEGLIGIBLE_SHARE,
    NO_ROOM,
    ON_BLOCK,
    OWNED,
    POOL_FULL,
    PRIVATE,
    PYTHON_DECIDES,
    QUEUED,
    SECOND_BITS,
    SHARED,
    SMALL_STRETCH_SLOTS,
    STRUCT_KEY,
    VALID,
    WATCHED,
    Cache,
    Device,
    MissRequest,
    OwnerFields,
    RegionOut,
)

UNDO_NANOSECONDS = SECOND  # How long a miss that teardown overtook waits for the device, to take itself back.


@kernel
def has_close_neighbour(cache: Cache, start: int, end: int) -> bool:
    """Two arrays that only meet on one page are no concern of each other's."""
    index = next_overlap(cache.root, start, end, 0)
    while index != 0:
        region = region_at(index)
        shared = min(end, region.end) - max(start, region.start)
        smaller = min(end - start, region.end - region.start)
        if has_any(region.state, VALID) and NEGLIGIBLE_SHARE * shared >= smaller:
            return True
        index = next_overlap(cache.root, start, end, index)
    return False


@inlined
def needs_no_metering(cache: Cache, edge: int) -> bool:
    """Whether a region that ends here is known to be charged no more than its size. See `HugePageMeter`."""
    stretch = edge // HUGE_PAGE
    memo = load(cache.small_stretches + 8 * (stretch & (SMALL_STRETCH_SLOTS - 1)))
    return edge % HUGE_PAGE == 0 or memo == (stretch << SECOND_BITS) | (c.time(0) & ((1 << SECOND_BITS) - 1))


@kernel
def is_ordinary(cache: Cache, start: int, end: int, kind: int, owner: OwnerFields) -> bool:
    """The lock is held."""
    is_metered = cache.small_stretches != 0 and kind < SHARED
    return (
        cache.may_call_device != 0  # This may have changed during the wait for the device.
        and (not is_metered or (needs_no_metering(cache, start) and needs_no_metering(cache, end)))
        and end - start <= min(cache.cap, cache.max_bytes)
        and has_source(start, end, kind, owner.number)
        and ledger_has_room()
        and (kind == PRIVATE or not has_close_neighbour(cache, start, end))
    )


@kernel
def make_room(cache: Cache, nbytes: int) -> bool:
    """Both locks are held. Stale regions go first, and then idle ones."""
    while empty_queue(cache):
        if has_room(cache, nbytes):
            return True
        if queue_oldest(cache, POOL_FULL) == 0:
            break
    return False


@kernel
def reserve_ordinary(cache: Cache, miss: MissRequest, start: int, end: int, may_evict: bool) -> int:
    """Returns a hold on the new region, or no more than 0."""
    kind, owner = cache.miss_kind, as_owner(miss.owner)
    if kind == OWNED and owner.number <= 0:
        kind = SHARED
    lock()
    if is_ordinary(cache, start, end, kind, owner) and (
        make_room(cache, end - start) if may_evict else cache.open and cache.has_work == 0
    ):
        return reserve_and_unlock(cache, start, end, miss.access, kind, owner)
    unlock()
    return NO_ROOM


@kernel
def publish_and_record(cache: Cache, miss: MissRequest, hold: int, key: DeviceKey) -> int:
    """The lock is held. Returns the ticket, or 0 if the cache closed or the ledger filled up during the call."""
    region = region_at(hold >> HOLD_SHIFT)
    region.key_local = key.local
    region.key_remote = key.remote
    region.key_handle = key.handle
    publish_region(cache, hold >> HOLD_SHIFT, STRUCT_KEY)
    if not (cache.open and ledger_has_room()):
        return 0
    cache.misses += 1
    cache.shared_misses += kind_of(region.state) == SHARED
    flags = miss.flags & ~ON_BLOCK
    if has_any(miss.flags, ON_BLOCK):
        flags |= chunk_flags(miss.start, miss.end)
    return open_registration_record(cache, flags, miss.address, miss.nbytes, miss.site, hold)


@kernel
def register_reserved(cache: Cache, miss: MissRequest, hold: int) -> int:
    """Returns the ticket. On failure it returns 0, and the hold is gone."""
    region, key = region_at(hold >> HOLD_SHIFT), scratch(DeviceKey)
    miss.failure = register_with_device(cache, region.start, region.end, miss.access, key)
    if cache.records != tables().records:  # The device forked, and this is the child.
        return 0
    lock()
    ticket = publish_and_record(cache, miss, hold, key) if miss.failure == 0 else 0
    if ticket == 0:
        drop_hold(cache, hold)
    else:
        describe(region, at(RegionOut, miss.region))
    unlock()
    return ticket


@kernel
def undo_for_teardown(cache: Cache, index: int) -> None:
    """The cache closed during the call. Teardown may have stopped waiting for it, and would not see this region."""
    if try_call_lock(at(Device, cache.device), UNDO_NANOSECONDS):
        lock()
        if region_at(index).cache == cache.number and phase_of(region_at(index).state) == QUEUED:
            deregister_natively(cache, index)
        unlock()
        release_call_lock(at(Device, cache.device))


@kernel
def serve_ordinary_miss(cache: Cache, miss: MissRequest) -> int:
    """Returns the ticket of a new record, or 0. The caller has begun its native calls, and holds no GIL.

    ON_BLOCK in `miss.flags` says that the range is raw, so that its record needs that flag if it lies on a heap.
    """
    device = at(Device, cache.device)
    start, end = align_down(miss.start, cache.grain), align_up(miss.end, cache.grain)
    if cache.miss_kind == WATCHED and not sync_unmap_events():
        return 0
    # Registers may run side by side on a concurrent device. Every deregister needs the device's lock.
    needs_no_lock = device.is_concurrent and cache.has_work == 0 and has_room(cache, end - start)
    hold = reserve_ordinary(cache, miss, start, end, False) if needs_no_lock else NO_ROOM
    if hold <= 0:
        if not take_call_lock(cache, miss.patience):
            return 0
        hold = reserve_ordinary(cache, miss, start, end, True)
        if device.is_concurrent:
            release_call_lock(device)
    ticket = register_reserved(cache, miss, hold) if hold > 0 else 0
    if not device.is_concurrent:
        release_call_lock(device)
    if ticket == 0 and hold > 0 and not cache.open and cache.records == tables().records:
        undo_for_teardown(cache, hold >> HOLD_SHIFT)
    return ticket


@inlined
def may_be_ordinary(cache: Cache, access: int) -> bool:
    return (cache.miss_kind != PYTHON_DECIDES) & (not has_any(access, ~cache.access))
