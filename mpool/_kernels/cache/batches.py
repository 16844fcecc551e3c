"""Holding, recording and releasing the ranges of a `register_many` in one pass each."""

from mpool._kernels.cache.hits import check_monitor, find, needs_monitor_check, raw_range_flags
from mpool._kernels.cache.owners import as_owner
from mpool._kernels.cache.regions import add_hold, drop_hold, hint_for, over_idle_budget, try_state
from mpool._kernels.compiler.decorators import builtin, inlined
from mpool._kernels.compiler.intrinsics import (
    address_of,
    atomic_load,
    bindings,
    load,
    load32,
    prefetch,
    store,
)
from mpool._kernels.core.basics import lock, record_at, region_at, unlock
from mpool._kernels.core.bits import has_all
from mpool._kernels.core.records import (
    end_registration_record,
    is_held,
    ledger_has_room,
    open_registration_record,
    set_handle,
)
from mpool._native.layout import (
    DEREGISTERS_DUE,
    HOLD,
    HOLD_SHIFT,
    INDEX_MASK,
    LISTED,
    REFERENCED,
    VALID,
    BatchTable,
    Cache,
    Object,
    OwnerObject,
)

LOOKAHEAD = 8


@builtin
def hold_many(cache: Cache, batch: BatchTable, access: int, kinds: int, owner: OwnerObject) -> int:
    """Takes a hold for each range that hits, with one wait for unmap events at most. Returns how many missed."""
    missed = 0
    has_checked = False
    lock()
    for position in range(batch.count):
        if position + 2 * LOOKAHEAD < batch.count:
            prefetch(hint_for(cache, load(batch.starts + 8 * (position + 2 * LOOKAHEAD))))
            near = hint_for(cache, load(batch.starts + 8 * (position + LOOKAHEAD)))
            prefetch(address_of(region_at(load32(near))))
        start = load(batch.starts + 8 * position)
        end = start + load(batch.sizes + 8 * position)
        index = find(cache, start, end, access, kinds, as_owner(owner).number)
        if index != 0 and not has_checked and needs_monitor_check(index, as_owner(owner)):
            has_checked = True
            kinds = check_monitor(index, kinds, as_owner(owner))
            index = find(cache, start, end, access, kinds, as_owner(owner).number)
        if index != 0:
            store(batch.holds + 8 * position, add_hold(cache, index, start, end))
            batch.flags |= raw_range_flags(index)
        else:
            missed += 1
    cache.hits += batch.count - missed
    unlock()
    return missed


@builtin
def record_many(cache: Cache, batch: BatchTable, site: int, handle: Object) -> int:
    """Gives each range its ledger record. Returns 0 if it must be called again once the ledger has grown."""
    lock()
    while batch.recorded < batch.count and ledger_has_room():
        offset = 8 * batch.recorded
        start, nbytes = load(batch.starts + offset), load(batch.sizes + offset)
        ticket = open_registration_record(cache, batch.flags, start, nbytes, site, 0)
        record_at(ticket & INDEX_MASK).label = batch.label
        store(batch.tickets + offset, ticket)
        set_handle(ticket & INDEX_MASK, handle)
        batch.recorded += 1
    unlock()
    return batch.recorded == batch.count


@inlined
def drop_hold_in_place(cache: Cache, hold: int) -> None:
    """Moving a region in the LRU list touches two others, so a batch only marks it as used."""
    region = region_at(hold >> HOLD_SHIFT)
    state = atomic_load(region.address_of_state)
    stays = has_all(state, VALID | LISTED)
    if not (stays and try_state(cache, region, state, (state - HOLD) | REFERENCED)):
        drop_hold(cache, hold)


@builtin
def release_many(cache: Cache, batch: BatchTable) -> None:
    """A second call does nothing."""
    lock()
    for position in range(batch.count):
        if position + LOOKAHEAD < batch.count:
            prefetch(address_of(region_at(load(batch.holds + 8 * (position + LOOKAHEAD)) >> HOLD_SHIFT)))
        hold = load(batch.holds + 8 * position)
        if hold != 0 and cache.open:
            drop_hold_in_place(cache, hold)
        ticket = load(batch.tickets + 8 * position)
        if position < batch.recorded and is_held(ticket):
            end_registration_record(ticket & INDEX_MASK)
            set_handle(ticket & INDEX_MASK, bindings().none)
    batch.count = 0
    cache.has_work |= DEREGISTERS_DUE * over_idle_budget(cache)
    unlock()
