"""The tree of the mappings that are registered with userfaultfd. The lock is held, except in builtins and hooks.

An entry with VALID is believed, so new regions may rely on it. One without may still be registered with Linux, and
stays in the tree so that Python can end it.
"""

import errno

from leakcheck._spi import I64, Struct, c_struct
from mpool._kernels.cache.staleness import invalidate_range, stop_trusting
from mpool._kernels.compiler.decorators import builtin, inlined, kernel, outlined
from mpool._kernels.compiler.intrinsics import address_of, at, scratch, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import ask_for_tidying, last_errno, lock, region_at, unlock, wake_reaper
from mpool._kernels.core.bits import has_any, kind_of, phase_of
from mpool._kernels.core.slots import cut_out, insert_region
from mpool._kernels.core.system_calls import ask_linux, lock_in_hook, unlock_in_hook
from mpool._kernels.core.tree import next_overlap
from mpool._native import layout
from mpool._native.layout import Cache, Extent, RegionIndex

UFFDIO_REGISTER, UFFDIO_UNREGISTER, WRITE_PROTECT_MODE = 0xC020AA00, 0x8010AA01, 2
MREMAP, MS_ASYNC = layout.SYSTEM_CALLS.mremap, 1


@c_struct
class WatchRequest(Struct):
    """struct uffdio_register. It begins with all that unregistering needs."""

    start: I64
    nbytes: I64
    mode: I64
    allowed_ioctls: I64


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
    if cut_out(watches(), start, end):
        note_watch_edges(2)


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
        region_at(index).state &= ~layout.VALID
        index = next_overlap(watches().root, start, end, index)


@kernel
def watch_covering(start: int, end: int) -> RegionIndex:
    index = next_overlap(watches().root, end - 1, start + 1, 0)
    return index if has_any(region_at(index).state, layout.VALID) else 0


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


@kernel
def tell_linux(command: int, start: int, end: int) -> int:
    """Returns 0 or an errno."""
    request = scratch(WatchRequest)
    request.start, request.nbytes, request.mode = start, end - start, WRITE_PROTECT_MODE
    return last_errno() if c.ioctl(tables().userfaultfd, command, address_of(request)) else 0


@kernel
def is_edge_of_mapping(edge: int) -> bool:
    """Asks to grow the two pages at the edge past every address. That always fails, and the errno tells."""
    return ask_linux(MREMAP, edge - layout.PAGE, 2 * layout.PAGE, tables().impossible_bytes) != -errno.ENOMEM


@builtin
def set_watch(start: int, end: int, is_wanted: int) -> int:
    """Returns 0 or an errno, which is EAGAIN if the range is no longer whole mappings.

    A watch that ended inside a mapping would split it, and its mremap would fail. The GIL is held from the check to the
    change, so no Python thread resizes a neighbour in between. For other threads there is `lift_watches`.
    """
    is_whole = is_edge_of_mapping(start) and is_edge_of_mapping(end)
    if not is_whole or c.msync(start, end - start, MS_ASYNC) != 0:  # That fails if there is a hole.
        return errno.EAGAIN
    # Registering first tells ours from another userfaultfd's, which older kernels would let us remove.
    failure = tell_linux(UFFDIO_REGISTER, start, end)
    return failure if failure != 0 or is_wanted else tell_linux(UFFDIO_UNREGISTER, start, end)


@outlined
def lift_watches(start: int, end: int) -> bool:
    """The edge of a watch may have made the program's mremap fail. Returns whether to try it again."""
    if tables().monitor_state != layout.MONITOR_RUNNING or not lock_in_hook():
        return False
    if next_overlap(watches().root, start, end, 0) != 0:
        stop_trusting(layout.WATCHED, start, end)
        doubt_watches(start, end)
        tell_linux(UFFDIO_UNREGISTER, start, end)
    unlock_in_hook()
    return True


@builtin
def confirm_watch(start: int, end: int) -> None:
    lock()
    index = next_overlap(watches().root, start, end, 0)
    while index != 0:
        if region_at(index).start >= start and region_at(index).end <= end:
            region_at(index).state |= layout.VALID
        index = next_overlap(watches().root, start, end, index)
    unlock()


@builtin
def next_watch(after: int, bounds: Extent) -> RegionIndex:
    """Finds the first watch that reaches past an address. Returns 0 if there is none."""
    lock()
    index = next_overlap(watches().root, after, layout.EVERYTHING, 0)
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
            if (
                kind_of(region_at(index).state) == layout.WATCHED
                and phase_of(region_at(index).state) <= layout.LIVE
            ):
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
        stop_trusting(layout.WATCHED, start, end)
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
    """The caller's word concerns every kind of region. It may know of a change that sent no event and
    ended the watch, so the watch is doubted too."""
    invalidate_range(cache, start, end, layout.EVERY_KIND, layout.INVALIDATED)
    doubt_watches(start, end)


@builtin
def invalidate(cache: Cache, start: int, end: int) -> None:
    lock()
    invalidate_for_caller(cache, start, end)
    unlock()
