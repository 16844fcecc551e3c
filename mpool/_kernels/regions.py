"""The life of a region: pending, live (held or idle), doomed, claimed, gone. The lock is held, except in builtins.

A builtin that takes something for its caller appends it to the caller's list rather than returning it: a
KeyboardInterrupt can drop a return value, but cannot come between the taking and the appending.
"""

from mpool._kernels import externals as c
from mpool._kernels.basics import append_int, book, is_tracing, lock, node_at, region_at, unlock
from mpool._kernels.intrinsics import (
    address_of,
    at,
    atomic_add,
    atomic_load,
    builtin,
    compare_exchange,
    inlined,
    kernel,
    store32,
    store_release,
    world,
)
from mpool._kernels.keys import store_key
from mpool._kernels.records import damage_holders
from mpool._kernels.tree import next_overlap, tree_insert, tree_remove
from mpool._native.layout import (
    CHUNK,
    CLAIMED,
    COVERS,
    DOOMED,
    EVERYTHING,
    FRESH,
    HINT_SLOTS,
    HOLD,
    HOLD_SHIFT,
    HOLDERS,
    KEY_FORM,
    KIND_BITS,
    KIND_SHIFT,
    LISTED,
    LIVE,
    MANUAL,
    MONITOR_RUNNING,
    OBJECT_KEY,
    PENDING,
    PHASE,
    REFERENCED,
    REGION_DOMAIN,
    REGION_GENERATION_BITS,
    REGION_GENERATION_SHIFT,
    SHARED,
    STALE,
    TABLE_FULL,
    VALID,
    WATCHED,
    Cache,
    IdleBudget,
    Object,
    Region,
    RegionList,
)


@inlined
def kind_of(state: int) -> int:
    return state >> KIND_SHIFT & KIND_BITS


@inlined
def next_generation(state: int) -> int:
    return ((state >> REGION_GENERATION_SHIFT) + 1 & REGION_GENERATION_BITS) << REGION_GENERATION_SHIFT


@inlined
def hint_for(cache: Cache, address: int) -> int:
    """Where the region last seen at this address is noted. A hint may be wrong; the tree is the authority."""
    return cache.hints + 4 * (address >> 12 & HINT_SLOTS - 1)


@inlined
def try_state(cache: Cache, region: Region, old: int, new: int) -> bool:
    """Every change of a region's state comes through here, so the count of idle bytes is always right."""
    # Read first: without the lock, an idle region may be reused at once.
    start, end = region.start, region.end
    if not compare_exchange(region.address_of_state, old, new):
        return False
    if cache.budget != 0:
        budget = at(IdleBudget, cache.budget)
        became_idle = (new & (VALID | HOLDERS) == VALID) - (old & (VALID | HOLDERS) == VALID)
        if became_idle != 0 and start < budget.below:
            atomic_add(budget.address_of_idle_bytes, became_idle * (end - start))
    return True


@inlined
def over_idle_budget(cache: Cache) -> bool:
    budget = at(IdleBudget, cache.budget)
    return cache.budget != 0 and budget.idle_bytes > budget.limit


@inlined
def change_state(cache: Cache, region: Region, clear: int, add: int) -> int:
    """Returns the new state."""
    while True:
        old = atomic_load(region.address_of_state)
        if try_state(cache, region, old, (old & ~clear) + add):
            return (old & ~clear) + add


@kernel
def list_append(regions: RegionList, index: int) -> None:
    region_at(index).previous = regions.tail
    region_at(index).next = 0
    if regions.tail != 0:
        region_at(regions.tail).next = index
    else:
        regions.head = index
    regions.tail = index


@kernel
def list_remove(regions: RegionList, index: int) -> None:
    region = region_at(index)
    if region.previous != 0:
        region_at(region.previous).next = region.next
    else:
        regions.head = region.next
    if region.next != 0:
        region_at(region.next).previous = region.previous
    else:
        regions.tail = region.previous


@kernel
def enter_phase(cache: Cache, index: int, phase: int) -> None:
    """Dooms or claims a region, which no lookup will find again."""
    old = region_at(index).state
    change_state(cache, region_at(index), VALID | LISTED | PHASE, phase)
    if old & LISTED:
        list_remove(cache.recent, index)
    if old & PHASE == DOOMED:
        list_remove(cache.doomed, index)
    if phase == DOOMED:
        list_append(cache.doomed, index)
        cache.pending = 1


@kernel
def withdraw(cache: Cache, index: int, mark: int) -> None:
    """No lookup finds it from now on. It is doomed now if idle, else at its last release."""
    if change_state(cache, region_at(index), VALID | mark, mark) & (PHASE | HOLDERS) == LIVE:
        enter_phase(cache, index, DOOMED)


@kernel
def leave_tree(cache: Cache, index: int) -> None:
    region = region_at(index)
    cache.root = tree_remove(cache.root, index)
    cache.regions -= 1
    cache.nbytes -= region.end - region.start
    region.cache = 0


@kernel
def vacate_region(index: int) -> None:
    region = region_at(index)
    store_release(region.address_of_state, next_generation(region.state))
    region.next = world().first_vacant_region
    world().first_vacant_region = index


@inlined
def covers(cache: Cache, region: Region, start: int, end: int) -> bool:
    return (start < region.start + cache.grain) & (end > region.end - cache.grain)


@inlined
def add_hold(cache: Cache, index: int, start: int, end: int) -> int:
    region = region_at(index)
    if kind_of(change_state(cache, region, 0, HOLD)) == SHARED and covers(cache, region, start, end):
        region.covering += 1
        return index << HOLD_SHIFT | COVERS
    return index << HOLD_SHIFT


@builtin
def limit_cover(cache: Cache, holds: Object, start: int, end: int) -> None:
    """A device's alignment can take a new region to pages beyond those of the range that it was made for."""
    for position in range(c.PyList_Size(holds)):
        hold = c.PyLong_AsLongLong(c.PyList_GetItem(holds, position))
        region = region_at(hold >> HOLD_SHIFT)
        is_of_this_range = (region.start < end) & (region.end > start)
        if cache.open and hold & COVERS and is_of_this_range and not covers(cache, region, start, end):
            lock()
            region.covering -= 1
            unlock()
            c.PyList_SetItem(holds, position, c.PyLong_FromLongLong(hold & ~COVERS))


@kernel
def last_hold_gone(cache: Cache, index: int, state: int) -> None:
    region = region_at(index)
    if region.cache == 0:
        vacate_region(index)
    elif state & PHASE == PENDING:
        leave_tree(cache, index)
        vacate_region(index)
    elif state & VALID and kind_of(state) <= MANUAL:
        if state & LISTED:
            list_remove(cache.recent, index)
        list_append(cache.recent, index)
        if state & (LISTED | REFERENCED) != LISTED:
            change_state(cache, region, LISTED | REFERENCED, LISTED)
        if over_idle_budget(cache):
            cache.pending = 1
    else:
        withdraw(cache, index, 0)


@inlined
def drop_hold(cache: Cache, hold: int) -> None:
    index = hold >> HOLD_SHIFT
    region_at(index).covering -= hold & COVERS
    state = change_state(cache, region_at(index), 0, -HOLD)
    if state & HOLDERS == 0:
        last_hold_gone(cache, index, state)


@inlined
def is_pending(index: int) -> bool:
    return region_at(index).state & PHASE == PENDING


@builtin
def drop_holds(cache: Cache, holds: Object, first: int, undo: int) -> None:
    """Takes holds off the list, from `first` on. To undo a request, the regions registered for it go too."""
    for position in range(first, c.PyList_Size(holds)):
        hold = c.PyLong_AsLongLong(c.PyList_GetItem(holds, position))
        lock()
        if cache.open:
            if undo and hold & FRESH:
                withdraw(cache, hold >> HOLD_SHIFT, 0)
            drop_hold(cache, hold)
        elif (
            hold & FRESH
            and region_at(hold >> HOLD_SHIFT).cache == cache.number
            and is_pending(hold >> HOLD_SHIFT)
        ):
            last_hold_gone(cache, hold >> HOLD_SHIFT, PENDING)
        unlock()
    c.PyList_SetSlice(holds, first, c.PyList_Size(holds), 0)


@kernel
def insert_region(cache: Cache, start: int, end: int, state: int) -> int:
    tables = world()
    index = tables.first_vacant_region
    if index != 0:
        tables.first_vacant_region = region_at(index).next
    elif tables.regions_used < tables.region_limit:
        index = tables.regions_used
        tables.regions_used = index + 1
    else:
        return TABLE_FULL
    region = region_at(index)
    region.start = start
    region.end = end
    region.cache = cache.number
    region.covering = 0
    store_release(region.address_of_state, region.state | state)
    node_at(index).left = 0
    node_at(index).right = 0
    cache.root = tree_insert(cache.root, index)
    cache.regions += 1
    cache.nbytes += end - start
    return index


@kernel
def publish_region(cache: Cache, index: int, key: Object) -> None:
    """Records the device's key. A second call does nothing."""
    region = region_at(index)
    if region.state & PHASE != PENDING:
        return
    nbytes = region.end - region.start
    form = store_key(region, key)
    lock()
    unwatched = kind_of(region.state) == WATCHED and world().monitor_state != MONITOR_RUNNING
    usable = (region.state & STALE == 0) & (cache.open != 0) & (not unwatched)
    change_state(cache, region, 0, LIVE | form | VALID * usable)
    store32(hint_for(cache, region.start), index)
    world().last_serial += 1
    node_at(index).serial = world().last_serial
    cache.total_bytes += nbytes
    cache.peak_bytes = max(cache.peak_bytes, cache.nbytes)
    book().pinned_bytes += nbytes
    book().peak_pinned_bytes = max(book().peak_pinned_bytes, book().pinned_bytes)
    unlock()
    if is_tracing():
        c.PyTraceMalloc_Track(REGION_DOMAIN, address_of(region), nbytes)  # Regions may share an address.


@builtin
def claim_region(cache: Cache, index: int, claimed: Object) -> int:
    """Makes the caller the one to deregister a region: this one, or with 0 the next that is doomed."""
    lock()
    index = index or cache.doomed.head
    phase = region_at(index).state & PHASE
    if region_at(index).cache == cache.number and (phase == LIVE or phase == DOOMED):
        enter_phase(cache, index, CLAIMED)
    else:
        index = 0
    unlock()
    if index != 0:
        append_int(claimed, index)
    return index


@builtin
def unclaim_region(cache: Cache, claimed: Object) -> None:
    """The device was never called."""
    index = c.PyLong_AsLongLong(c.PyList_GetItem(claimed, 0))
    lock()
    change_state(cache, region_at(index), PHASE, LIVE)
    withdraw(cache, index, 0)
    unlock()
    c.PyList_SetSlice(claimed, 0, 1, 0)


@builtin
def remove_region(cache: Cache, claimed: Object) -> None:
    """The device has deregistered it. Its slot stays while holders of an open cache still point there."""
    index = c.PyLong_AsLongLong(c.PyList_GetItem(claimed, 0))
    region = region_at(index)
    key = region.key_local if region.state & KEY_FORM == OBJECT_KEY else 0
    lock()
    book().pinned_bytes -= region.end - region.start
    leave_tree(cache, index)
    if change_state(cache, region, KEY_FORM, 0) & HOLDERS == 0 or not cache.open:
        vacate_region(index)
    unlock()
    c.PyList_SetSlice(claimed, 0, 1, 0)
    if is_tracing():
        c.PyTraceMalloc_Untrack(REGION_DOMAIN, address_of(region))
    c.Py_DecRef(key)


@builtin
def evict_one(cache: Cache, counted: int) -> int:
    """Dooms the idle region that was least recently used, and returns its size; 0 if there is none."""
    nbytes = 0
    lock()
    chances = cache.regions
    while nbytes == 0 and cache.recent.head != 0:
        index = cache.recent.head
        region = region_at(index)
        state = atomic_load(region.address_of_state)
        if state & HOLDERS:
            if try_state(cache, region, state, state & ~LISTED):
                list_remove(cache.recent, index)
        elif state & REFERENCED and chances > 0:
            chances -= 1
            change_state(cache, region, REFERENCED, 0)
            list_remove(cache.recent, index)
            list_append(cache.recent, index)
        elif try_state(cache, region, state, state & ~VALID):
            enter_phase(cache, index, DOOMED)
            cache.evictions += counted
            nbytes = region.end - region.start
    unlock()
    return nbytes


@builtin
def retire_region(cache: Cache, index: int, serial: int, if_idle: int) -> int:
    """Withdraws a region, if it is still the one with this serial. Returns whether it is now on its way out."""
    region = region_at(index)
    lock()
    is_same = (
        region.cache == cache.number and node_at(index).serial == serial and region.state & PHASE != PENDING
    )
    state = atomic_load(region.address_of_state)
    retired = is_same and (
        not if_idle or (state & HOLDERS == 0 and try_state(cache, region, state, state & ~VALID))
    )
    if retired:
        withdraw(cache, index, 0)
    unlock()
    return retired


@kernel
def invalidate_range(cache: Cache, start: int, end: int, unmapped: bool) -> bool:
    """The monitor's events concern watched regions only; the caller's word concerns all but a heap's."""
    any_held = False
    any_touched = False
    index = next_overlap(cache.root, start, end, 0)
    while index != 0:
        state = region_at(index).state
        if kind_of(state) == WATCHED or (kind_of(state) != CHUNK and not unmapped):
            cache.invalidations += state & VALID != 0
            withdraw(cache, index, STALE)
            any_touched = True
            any_held |= region_at(index).state & HOLDERS != 0
        index = next_overlap(cache.root, start, end, index)
    if any_held and (unmapped or not cache.overlap):
        damage_holders(cache.number, start, end, unmapped)
        cache.pending |= world().unreported != 0
    return any_touched


@builtin
def invalidate(cache: Cache, start: int, end: int) -> None:
    lock()
    invalidate_range(cache, start, end, False)
    unlock()


@builtin
def list_regions(cache: Cache, start: int, end: int, kinds: int, found: Object) -> None:
    """Appends the regions that touch a range: all with `kinds` 0, else the valid ones that no holder covers.

    Only Python takes regions out of a pool's tree, so they stay there while the lock is dropped.
    """
    index = 0
    while True:
        lock()
        index = next_overlap(cache.root, start, end, index)
        unlock()
        if index == 0:
            return
        region = region_at(index)
        if (kinds == 0) | (region.state & VALID != 0) & (kinds >> kind_of(region.state) & 1) & (
            region.covering == 0
        ):
            append_int(found, index)


@builtin
def open_cache(cache: Cache) -> None:
    lock()
    cache.hints = world().hints + (cache.number & 7) * (HINT_SLOTS // 2 + 4160)
    cache.next_cache = world().first_cache
    world().first_cache = address_of(cache)
    cache.open = 1
    unlock()


@builtin
def close_cache(cache: Cache) -> None:
    """From now on nothing hits, holds are not counted, and the monitor passes the cache by."""
    lock()
    if cache.open:
        cache.open = 0
        cache.fast = 0
        cache.first_ticket_kinds = 0
        link = world().address_of_first_cache
        while atomic_load(link) != address_of(cache):
            link = at(Cache, atomic_load(link)).address_of_next_cache
        store_release(link, cache.next_cache)
        index = next_overlap(cache.root, 0, EVERYTHING, 0)
        while index != 0:
            change_state(cache, region_at(index), VALID, 0)
            index = next_overlap(cache.root, 0, EVERYTHING, index)
    unlock()
