"""The tree of the mappings that are registered with userfaultfd. The lock is held, except in builtins.

An entry with VALID is believed, so new regions may rely on it. One without may still be registered with Linux, and
stays in the tree so that Python can end it.
"""

from mpool._kernels.cache.staleness import invalidate_range, stop_trusting
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, tables
from mpool._kernels.core.basics import ask_for_tidying, lock, region_at, unlock, wake_reaper
from mpool._kernels.core.bits import has_any, kind_of, phase_of
from mpool._kernels.core.slots import insert_region, leave_tree, vacate_region
from mpool._kernels.core.tree import next_overlap
from mpool._native.layout import CHUNK, EVERYTHING, LIVE, VALID, WATCHED, Cache, Extent, RegionIndex


@inlined
def watches() -> Cache:
    return at(Cache, tables().watches)


@kernel
def note_watch_edges(count: int) -> None:
    tables().new_watch_edges += count
    ask_for_tidying()
    if tables().new_watch_edges > tables().spare_watch_edges:
        wake_reaper()


@kernel
def trim_watches(start: int, end: int) -> None:
    """Takes a range out of the tree, and keeps what lies on either side of it."""
    index = next_overlap(watches().root, start, end, 0)
    while index != 0:
        region = region_at(index)
        low, high, belief = region.start, region.end, region.state & VALID
        leave_tree(watches(), index)
        vacate_region(index)
        if low < start:
            insert_region(watches(), low, start, belief)
        if high > end:
            insert_region(watches(), end, high, belief)
        if low < start and high > end:
            note_watch_edges(2)
        index = next_overlap(watches().root, start, end, 0)


@kernel
def add_unconfirmed_watch(start: int, end: int) -> None:
    trim_watches(start, end)
    insert_region(watches(), start, end, 0)
    ask_for_tidying()


@kernel
def doubt_watches(start: int, end: int) -> None:
    """The next miss there asks Linux again."""
    index = next_overlap(watches().root, start, end, 0)
    while index != 0:
        region_at(index).state &= ~VALID
        index = next_overlap(watches().root, start, end, index)


@kernel
def watch_covering(start: int, end: int) -> RegionIndex:
    index = next_overlap(watches().root, end - 1, start + 1, 0)
    return index if has_any(region_at(index).state, VALID) else 0


@builtin
def find_watch(start: int, end: int, bounds: Extent) -> int:
    """Whether the range lies in a watch that is believed. If so, `bounds` gets its extent."""
    lock()
    index = watch_covering(start, end)
    bounds.start = region_at(index).start
    bounds.end = region_at(index).end
    unlock()
    return index != 0


@builtin
def begin_watch(start: int, end: int) -> None:
    """Notes a mapping before it is registered, so that an event in between is taken out of the note."""
    lock()
    add_unconfirmed_watch(start, end)
    unlock()


@builtin
def confirm_watch(start: int, end: int) -> None:
    lock()
    index = next_overlap(watches().root, start, end, 0)
    while index != 0:
        if region_at(index).start >= start and region_at(index).end <= end:
            region_at(index).state |= VALID
        index = next_overlap(watches().root, start, end, index)
    unlock()


@builtin
def next_watch(after: int, bounds: Extent) -> RegionIndex:
    """Finds the first watch that reaches past an address. Returns 0 if there is none."""
    lock()
    index = next_overlap(watches().root, after, EVERYTHING, 0)
    bounds.start = region_at(index).start
    bounds.end = region_at(index).end
    unlock()
    return index


@kernel
def has_watched_region(start: int, end: int) -> bool:
    cache = at(Cache, tables().first_cache)
    while address_of(cache) != 0:
        index = next_overlap(cache.root, start, end, 0)
        while index != 0:
            if kind_of(region_at(index).state) == WATCHED and phase_of(region_at(index).state) <= LIVE:
                return True
            index = next_overlap(cache.root, start, end, index)
        cache = at(Cache, cache.next_cache)
    return False


@builtin
def give_up_watch(start: int, end: int, by_force: int) -> int:
    """Makes sure that no region relies on a watch of this range, now or later. Without force, only if none does."""
    lock()
    is_needed = has_watched_region(start, end)
    if is_needed and by_force:
        stop_trusting(WATCHED, start, end)
    if by_force or not is_needed:
        doubt_watches(start, end)
    unlock()
    return by_force or not is_needed


@builtin
def forget_watch(start: int, end: int) -> None:
    """Linux no longer watches this range."""
    lock()
    trim_watches(start, end)
    unlock()


@kernel
def invalidate_for_caller(cache: Cache, start: int, end: int) -> None:
    """The caller's word concerns every kind of region but a heap's. It may know of a change that sent no event and
    ended the watch, so the watch is doubted too."""
    invalidate_range(cache, start, end, ~(1 << CHUNK), False)
    doubt_watches(start, end)


@builtin
def invalidate(cache: Cache, start: int, end: int) -> None:
    lock()
    invalidate_for_caller(cache, start, end)
    unlock()
