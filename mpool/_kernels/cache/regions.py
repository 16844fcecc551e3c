"""The life of a region: registering, live (held or idle), queued, deregistering, gone.

The lock is held, except in builtins. A builtin that takes something for its caller appends it to the caller's list
rather than returning it, so that a KeyboardInterrupt cannot lose it. `mpool._base.interrupts` explains why.
"""

from mpool._kernels.compiler.assertions import CHECKED, require
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import (
    address_of,
    at,
    atomic_add,
    atomic_load,
    compare_exchange,
    load,
    load32,
    store32,
    store_release,
    tables,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import (
    append_int,
    ask_for_tidying,
    lock,
    node_at,
    note_at,
    owner_link,
    record_at,
    records_header,
    region_at,
    require_lock,
    unlock,
)
from mpool._kernels.core.bits import has_any, has_bit, is_idle, kind_of, phase_of
from mpool._kernels.core.holders import next_holder
from mpool._kernels.core.lists import check_lists, list_append, list_remove
from mpool._kernels.core.roots import list_root, unlist_root
from mpool._kernels.core.slots import leave_tree, vacate_region
from mpool._kernels.core.tickets import hold_has, hold_in, hold_on, index_of, region_of
from mpool._kernels.core.tree import next_overlap, overlap_after
from mpool._native import layout
from mpool._native.layout import Cache, Hold, IdleBudget, IntList, Region, RegionIndex


@inlined
def hint_for(cache: Cache, address: int) -> int:
    """Where the region last seen at this address is noted. A hint may be wrong; the tree is the authority."""
    return cache.page_hints + 4 * ((address >> 12) & (layout.HINT_SLOTS - 1))


@inlined
def hinted(cache: Cache, address: int) -> RegionIndex:
    return RegionIndex(load32(hint_for(cache, address)))


@inlined
def try_state(cache: Cache, region: Region, old: int, new: int) -> bool:
    """A region becomes idle, or ceases to be, only through here, so the count of idle bytes is always right."""
    require(phase_of(new) == layout.LIVE or not has_any(new, layout.VALID), "only a live region is valid")
    # Read first: without the lock, an idle region may be reused at once.
    start, end = region.start, region.end
    budget = at(IdleBudget, cache.budget)  # Read once, since the cache may leave it.
    if address_of(budget) != 0 and budget.has_surcharges:
        end += note_at(RegionIndex((address_of(region) - tables().regions) // layout.CACHE_LINE)).surcharge
    if not has_any(old, layout.VALID):  # Then no thread changes it without the lock.
        require_lock()
        store_release(region.address_of_state, new)
    elif not compare_exchange(region.address_of_state, old, new):
        return False
    if address_of(budget) != 0:
        became_idle = is_idle(new) - is_idle(old)
        if became_idle != 0 and start < budget.below:
            atomic_add(budget.address_of_idle_bytes, became_idle * (end - start))
    return True


@inlined
def over_idle_budget(cache: Cache) -> bool:
    budget = at(IdleBudget, cache.budget)
    return address_of(budget) != 0 and budget.idle_bytes > budget.limit


@inlined
def change_state(cache: Cache, region: Region, clear: int, add: int) -> int:
    """Returns the new state."""
    while True:
        old = atomic_load(region.address_of_state)
        if try_state(cache, region, old, (old & ~clear) + add):
            return (old & ~clear) + add


@kernel
def enter_phase(cache: Cache, index: RegionIndex, phase: int) -> None:
    """Queues or claims a region, which no lookup will find again."""
    old = region_at(index).state
    require(layout.LIVE <= phase_of(old) < phase, "a region goes from live to queued to deregistering")
    change_state(cache, region_at(index), layout.VALID | layout.LISTED | layout.PHASE, phase)
    if has_any(old, layout.LISTED):
        list_remove(cache.lru, index)
    if kind_of(old) == layout.WATCHED:
        ask_for_tidying()
    if phase_of(old) == layout.QUEUED:
        list_remove(cache.pending_deregister, index)
    if phase == layout.QUEUED:
        list_append(cache.pending_deregister, index)
        cache.has_work |= layout.DEREGISTERS_DUE
    if CHECKED:
        check_lists(cache)


@inlined
def give_reason(index: RegionIndex, reason: int) -> None:
    """The first reason for which a region is to go is the one that counts."""
    if note_at(index).reason == 0:
        note_at(index).reason = reason


@kernel
def withdraw(cache: Cache, index: RegionIndex, mark: int) -> None:
    """No lookup finds it from now on. It is queued now if idle, else at its last release."""
    if (
        change_state(cache, region_at(index), layout.VALID | mark, mark) & (layout.PHASE | layout.HOLDERS)
    ) == layout.LIVE:
        enter_phase(cache, index, layout.QUEUED)


@kernel
def stop_keeping(cache: Cache, index: RegionIndex) -> None:
    """The region has just become of a sort that is not kept idle. It leaves the LRU list, and goes if it is idle."""
    region = region_at(index)
    if has_any(region.state, layout.LISTED):
        change_state(cache, region, layout.LISTED, 0)
        list_remove(cache.lru, index)
    if (atomic_load(region.address_of_state) & (layout.PHASE | layout.HOLDERS)) == layout.LIVE:
        withdraw(cache, index, 0)


@inlined
def covers(cache: Cache, region: Region, start: int, end: int) -> bool:
    return (start < region.start + cache.grain) & (end > region.end - cache.grain)


@inlined
def add_hold(cache: Cache, index: RegionIndex, start: int, end: int) -> Hold:
    region = region_at(index)
    require_lock()
    require(
        region.cache == cache.number and phase_of(region.state) <= layout.LIVE,
        "no hold is taken on a region that is leaving",
    )
    if kind_of(change_state(cache, region, 0, layout.HOLD)) == layout.SHARED and covers(
        cache, region, start, end
    ):
        region.covering += 1
        return hold_on(index, layout.COVERS)
    return hold_on(index, 0)


@builtin
def limit_cover(cache: Cache, holds: IntList, start: int, end: int) -> None:
    """A device's alignment can take a new region to pages beyond those of the range that it was made for."""
    for position in range(c.PyList_Size(holds)):
        hold = hold_in(holds, position)
        region = region_of(hold)
        is_of_this_range = (region.start < end) & (region.end > start)
        if (
            cache.open
            and hold_has(hold, layout.COVERS)
            and is_of_this_range
            and not covers(cache, region, start, end)
        ):
            lock()
            region.covering -= 1
            unlock()
            c.PyList_SetItem(holds, position, c.PyLong_FromLongLong(int(hold) & ~layout.COVERS))


@kernel
def last_hold_gone(cache: Cache, index: RegionIndex, state: int, is_one_of_many: bool) -> None:
    """Apart from the lock-free release, this is where a region goes idle."""
    region = region_at(index)
    if region.cache == 0:
        vacate_region(index)
    elif phase_of(state) == layout.REGISTERING:
        if kind_of(state) == layout.WATCHED:
            ask_for_tidying()
        leave_tree(cache, index)
        vacate_region(index)
    elif (
        has_any(state, layout.VALID)
        and kind_of(state) < layout.SHARED
        and load(owner_link(index)) != layout.LENT
    ):
        if not (is_one_of_many and has_any(state, layout.LISTED)):
            if has_any(state, layout.LISTED):
                list_remove(cache.lru, index)
            list_append(cache.lru, index)
            if (state & (layout.LISTED | layout.REFERENCED)) != layout.LISTED:
                change_state(cache, region, layout.LISTED | layout.REFERENCED, layout.LISTED)
        if over_idle_budget(cache):
            cache.has_work |= layout.OVER_BUDGET
        if CHECKED:
            check_lists(cache)
    else:
        withdraw(cache, index, 0)


@inlined
def drop_one_hold(cache: Cache, hold: Hold, is_one_of_many: bool) -> None:
    """Moving a region in the LRU list touches two others, so a batch only marks its many as used."""
    index = index_of(hold)
    require_lock()
    require(
        (region_at(index).state & layout.HOLDERS) >= layout.HOLD, "a reference count never falls below zero"
    )
    require(
        region_at(index).covering >= hold_has(hold, layout.COVERS),
        "the count of covering holds never falls below zero",
    )
    region_at(index).covering -= hold_has(hold, layout.COVERS)
    mark = layout.REFERENCED * is_one_of_many
    state = change_state(cache, region_at(index), mark, mark - layout.HOLD)
    if not has_any(state, layout.HOLDERS):
        last_hold_gone(cache, index, state, is_one_of_many)


@kernel
def drop_hold(cache: Cache, hold: Hold) -> None:
    drop_one_hold(cache, hold, False)


@kernel
def publish_region(cache: Cache, index: RegionIndex, form: int) -> None:
    """The region has its key, in this form."""
    region = region_at(index)
    nbytes = region.end - region.start
    usable = (not has_any(region.state, layout.STALE)) & (cache.open != 0)
    change_state(cache, region, 0, layout.LIVE | form | (layout.VALID * usable))
    store32(hint_for(cache, region.start), int(index))
    tables().last_serial += 1
    node_at(index).serial = tables().last_serial
    cache.total_bytes += nbytes
    cache.peak_bytes = max(cache.peak_bytes, cache.nbytes)
    records_header().pinned_bytes += nbytes
    records_header().peak_pinned_bytes = max(
        records_header().peak_pinned_bytes, records_header().pinned_bytes
    )


@kernel
def may_serve_a_pin(cache: Cache, index: RegionIndex) -> bool:
    """A record with several regions names none, so such a pin counts for every region that it touches."""
    region = region_at(index)
    holder = next_holder(cache.number, region.start, region.end, 0)
    while holder != 0:
        hold = Hold(record_at(holder).link)
        if has_any(record_at(holder).state, layout.PINNED) and (hold == 0 or index_of(hold) == index):
            return True
        holder = next_holder(cache.number, region.start, region.end, holder)
    return False


@builtin
def retire_region(cache: Cache, index: RegionIndex, serial: int, if_idle: int, reason: int) -> int:
    """Withdraws a region, if it is still the one with this serial. Returns whether it is now on its way out.

    A pin's region is never replaced. That is decided under the lock, since another thread may be making the pin.
    """
    region = region_at(index)
    lock()
    is_same = (
        region.cache == cache.number
        and node_at(index).serial == serial
        and phase_of(region.state) != layout.REGISTERING
    )
    state = atomic_load(region.address_of_state)
    if is_same and not if_idle and reason == layout.REPLACED and has_any(state, layout.HOLDERS):
        if_idle = may_serve_a_pin(cache, index)
    retired = is_same and (
        not if_idle
        or (not has_any(state, layout.HOLDERS) and try_state(cache, region, state, state & ~layout.VALID))
    )
    if retired:
        give_reason(index, reason)
        withdraw(cache, index, 0)
    unlock()
    return retired


@builtin
def list_regions(cache: Cache, start: int, end: int, kinds: int, found: IntList) -> None:
    """Appends the regions that touch a range: all with `kinds` 0, else the valid ones that no holder covers.

    A C thread may deregister a region while the lock is dropped. So the search keeps its place by address.
    """
    index = place = 0
    while True:
        lock()
        index = overlap_after(cache.root, start, end, place, index)
        region = region_at(index)
        place = region.start
        is_wanted = has_any(region.state, layout.VALID) and has_bit(kinds, kind_of(region.state))
        is_listed = kinds == 0 or (is_wanted and region.covering == 0)
        unlock()
        if index == 0:
            return
        if is_listed:
            append_int(found, int(index))


@builtin
def open_cache(cache: Cache) -> None:
    lock()
    cache.page_hints = tables().page_hints + (cache.number & 7) * (layout.HINT_SLOTS // 2 + 4160)
    cache.next_cache = tables().first_cache
    tables().first_cache = address_of(cache)
    cache.open = 1
    list_root(cache)
    unlock()


@builtin
def close_cache(cache: Cache) -> None:
    """From now on nothing hits, holds are not counted, and the monitor passes the cache by."""
    lock()
    if cache.open:
        cache.open = 0
        atomic_add(cache.address_of_calls, layout.CLOSED_TO_CALLS)
        cache.fast_path = 0
        cache.lockfree_kinds = 0
        unlist_root(cache)
        link = tables().address_of_first_cache
        while atomic_load(link) != address_of(cache):
            link = at(Cache, atomic_load(link)).address_of_next_cache
        store_release(link, cache.next_cache)
        index = next_overlap(cache.root, 0, layout.EVERYTHING, 0)
        while index != 0:
            change_state(cache, region_at(index), layout.VALID, 0)
            index = next_overlap(cache.root, 0, layout.EVERYTHING, index)
    unlock()


@builtin
def leave_budget(cache: Cache) -> None:
    """Its idle regions count no longer."""
    lock()
    budget = at(IdleBudget, cache.budget)
    index = next_overlap(cache.root, 0, budget.below, 0) if cache.budget != 0 else 0
    cache.budget = 0
    while index != 0:
        region = region_at(index)
        if is_idle(region.state):
            atomic_add(budget.address_of_idle_bytes, region.start - region.end)
        index = next_overlap(cache.root, 0, budget.below, index)
    unlock()


@builtin
def flag_work(cache: Cache, work: int) -> None:
    lock()
    cache.has_work |= work
    unlock()


@builtin
def take_work(cache: Cache) -> None:
    """Python is about to do all that is its to do."""
    lock()
    cache.has_work &= ~(layout.WORK_NOW | layout.WORK_AT_NEXT_CALL | layout.OVER_BUDGET)
    unlock()
