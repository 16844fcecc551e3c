"""What happens to regions when their pages change hands, or when their source of freshness ends.

The lock is held, except in builtins.
"""

from mpool._kernels.cache.regions import change_state, give_reason, stop_keeping, withdraw
from mpool._kernels.compiler.decorators import builtin, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, item, load, store, store_release, tables
from mpool._kernels.core.basics import (
    lock,
    new_reference,
    note_at,
    owner_link,
    region_at,
    unlock,
    wake_reaper,
)
from mpool._kernels.core.bits import has_any, has_bit, is_idle, kind_of, phase_of
from mpool._kernels.core.lost_pages import mark_lost_pages
from mpool._kernels.core.records import damage_holders
from mpool._kernels.core.tree import next_overlap
from mpool._native import layout
from mpool._native.layout import Cache, Extent, Object, RegionIndex


@kernel
def leave_to_reaper(cache: Cache) -> None:
    cache.is_reapers = 1
    wake_reaper()


@kernel
def invalidate_range(cache: Cache, start: int, end: int, kinds: int, reason: int) -> bool:
    """Marks the regions of these kinds that touch a range as stale. Returns whether there were any."""
    any_held = False
    any_touched = False
    index = next_overlap(cache.root, start, end, 0)
    while index != 0:
        state = region_at(index).state
        # Where no region can take a held one's place, its holders vouch for pages that are only at risk.
        is_vouched_for = reason == layout.AT_RISK and not cache.overlap and has_any(state, layout.HOLDERS)
        if has_bit(kinds & layout.HOOKED_KINDS, kind_of(state)) and is_vouched_for:
            count_as_unwatched(cache, index)
        elif has_bit(kinds, kind_of(state)):
            cache.invalidations += has_any(state, layout.VALID)
            give_reason(index, reason)
            withdraw(cache, index, layout.STALE)
            any_touched = True
            if kind_of(state) == layout.CHUNK:
                region = region_at(index)
                mark_lost_pages(max(start, region.start), min(end, region.end), reason == layout.UNMAPPED)
            any_held |= has_any(region_at(index).state, layout.HOLDERS)
        index = next_overlap(cache.root, start, end, index)
    if any_held and (reason == layout.UNMAPPED or (reason == layout.INVALIDATED and not cache.overlap)):
        damage_holders(cache.number, start, end, reason == layout.UNMAPPED)
        cache.has_work |= tables().unreported != 0
    return any_touched


@kernel
def pages_changed(kinds: int, start: int, end: int, reason: int) -> bool:
    """A monitor saw this. It concerns these kinds of region, in every cache. Returns whether any of them was valid."""
    was_valid = False
    if tables().event_log != 0 and reason == layout.UNMAPPED:
        entry = item(Extent, tables().event_log, tables().events_logged % layout.EVENT_LOG_SLOTS)
        entry.start = start
        entry.end = end
        store_release(tables().address_of_events_logged, tables().events_logged + 1)
    cache = at(Cache, tables().first_cache)
    while address_of(cache) != 0:
        invalidations = cache.invalidations
        spared = (1 << layout.CHUNK) * (has_any(kinds, layout.PRIVATE_ONLY) and cache.has_shared_chunks != 0)
        if invalidate_range(cache, start, end, kinds & ~spared, reason):
            leave_to_reaper(cache)
        was_valid |= cache.invalidations != invalidations
        cache = at(Cache, cache.next_cache)
    return was_valid


@kernel
def count_as_unwatched(cache: Cache, index: RegionIndex) -> None:
    change_state(
        cache, region_at(index), layout.KIND_BITS << layout.KIND_SHIFT, layout.SHARED << layout.KIND_SHIFT
    )
    give_reason(index, layout.UNWATCHED)
    stop_keeping(cache, index)


@kernel
def stop_trusting(kind: int, start: int, end: int) -> None:
    """A monitor no longer covers this range. Its idle regions there go, and held ones count as unwatched."""
    cache = at(Cache, tables().first_cache)
    while address_of(cache) != 0:
        index = next_overlap(cache.root, start, end, 0)
        while index != 0:
            state = region_at(index).state
            if kind_of(state) == kind and phase_of(state) <= layout.LIVE:
                count_as_unwatched(cache, index)
            index = next_overlap(cache.root, start, end, index)
        cache.has_work |= layout.WORK_NOW
        leave_to_reaper(cache)
        cache = at(Cache, cache.next_cache)


@kernel
def lend(cache: Cache, index: RegionIndex, loan: Object) -> None:
    store(owner_link(index), layout.LENT)
    if loan != 0 and note_at(index).loan == 0 and phase_of(region_at(index).state) != layout.REGISTERING:
        note_at(index).loan = new_reference(loan)
    stop_keeping(cache, index)


@builtin
def lend_region(cache: Cache, index: RegionIndex, loan: Object) -> None:
    """The caller holds this region for another object than the one that it was made for."""
    lock()
    if region_at(index).cache == cache.number:
        lend(cache, index, loan)
    unlock()


@kernel
def end_owned_regions(cache: Cache, start: int, end: int, number: int, loan: Object) -> int:
    """An owner of this range has ended. Returns a mask of the kinds of the regions that go with it."""
    kinds = 0
    index = next_overlap(cache.root, start, end, 0) if cache.open else 0
    while index != 0:
        state = region_at(index).state
        if load(owner_link(index)) == number and (kind_of(state) == layout.OWNED or not cache.overlap):
            kinds |= 1 << kind_of(state)
            cache.invalidations += is_idle(state)
            give_reason(index, layout.OWNER_ENDED)
            lend(cache, index, loan)
        index = next_overlap(cache.root, start, end, index)
    return kinds


@builtin
def device_memory_changed(cache: Cache, start: int, end: int) -> None:
    """The driver says that this range belongs to another allocation now."""
    lock()
    invalidate_range(cache, start, end, ~(1 << layout.MANUAL), layout.UNMAPPED)
    unlock()
