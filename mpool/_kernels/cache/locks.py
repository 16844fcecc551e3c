"""Keeping the locks of `mlock`'s regions out of the program's way. All of this runs in hooks.

Linux refuses most of madvise for a locked page, and mremap for a mapping of which a part is locked. It also has one
flag for our lock and the program's. So a tree lists the pages that the device has locked, until it unlocks them, and
says of each whether the program has locked it too since then. The lock is held, except in the last three kernels.
"""

from mpool._kernels.cache.staleness import invalidate_range, leave_to_reaper
from mpool._kernels.compiler.decorators import inlined, kernel, outlined
from mpool._kernels.compiler.intrinsics import address_of, at, bindings, scratch, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import region_at
from mpool._kernels.core.bits import align_up, has_any
from mpool._kernels.core.roots import list_root, may_touch_a_region, unlist_root
from mpool._kernels.core.slots import cut_out, insert_region
from mpool._kernels.core.system_calls import SystemCall, ask_linux, lock_in_hook, make, unlock_in_hook
from mpool._kernels.core.tree import next_overlap
from mpool._native import layout
from mpool._native.layout import Cache, Extent

MLOCK, MLOCK2, MUNLOCK, MLOCKALL, MUNLOCKALL = layout.SYSTEM_CALLS[10:15]
OURS, THE_PROGRAMS = layout.VALID, 0


@inlined
def locks() -> Cache:
    return at(Cache, tables().locks)


@inlined
def locks_pages(cache: Cache) -> bool:
    return cache.keeps_idle_for_owners != 0 and cache.keeps_idle == 0


@inlined
def is_lock_call(number: int) -> bool:
    return number in (MLOCK, MLOCK2, MUNLOCK, MLOCKALL, MUNLOCKALL)


@kernel
def find_part(part: Extent, start: int, end: int, holder: int) -> bool:
    """Finds the first pages of a range that are listed for this holder. With none, `part` is empty and at `end`."""
    index = next_overlap(locks().root, start, end, 0) if start < end else 0
    while index != 0 and (region_at(index).state & layout.VALID) != holder:
        index = next_overlap(locks().root, start, end, index)
    part.start = part.end = end
    if index != 0:
        part.start, part.end = max(start, region_at(index).start), min(end, region_at(index).end)
    return index != 0


@kernel
def list_pages(start: int, end: int, holder: int) -> None:
    cut_out(locks(), start, end)
    insert_region(locks(), start, end, holder)


@kernel
def hand_over(start: int, end: int, holder: int) -> None:
    part = scratch(Extent)
    while find_part(part, start, end, holder ^ layout.VALID):
        list_pages(part.start, part.end, holder)
        start = part.end


@kernel
def note_device_lock(start: int, end: int) -> None:
    spared = scratch(Extent)
    if locks().root_word == 0:
        list_root(locks())
    while start < end:
        find_part(spared, start, end, THE_PROGRAMS)
        if start < spared.start:
            list_pages(start, spared.start, OURS)
        start = spared.end


@kernel
def forget_locks(start: int, end: int) -> None:
    cut_out(locks(), start, end)
    if locks().root == 0:
        unlist_root(locks())


@kernel
def unlock_for_device(start: int, end: int) -> int:
    """Spares the program's pages. After a failure they stay listed, since the device goes on with smaller pieces."""
    spared, position = scratch(Extent), start
    while position < end:
        find_part(spared, position, end, THE_PROGRAMS)
        if position < spared.start:
            forget_locks(position, spared.start)
            result = ask_linux(MUNLOCK, position, spared.start - position, 0)
            if result != 0:
                return result
        position = spared.end
    forget_locks(start, end)
    return 0


@kernel
def give_up_regions(start: int, end: int) -> None:
    """These pages are no longer locked."""
    cache = at(Cache, tables().first_cache)
    while address_of(cache) != 0:
        if locks_pages(cache) and invalidate_range(cache, start, end, layout.EVERY_KIND, layout.AT_RISK):
            leave_to_reaper(cache)
        cache = at(Cache, cache.next_cache)


@outlined
def lift_our_locks(start: int, end: int) -> None:
    """Before a call that they would make fail, or that would carry them to another address."""
    if start < end and may_touch_a_region(start, end) and locks().root != 0 and lock_in_hook():
        part, position = scratch(Extent), start
        while find_part(part, position, end, OURS):
            ask_linux(MUNLOCK, part.start, part.end - part.start, 0)
            give_up_regions(part.start, part.end)
            position = part.end
        unlock_in_hook()


@outlined
def on_lock_call(hooked: SystemCall) -> int:
    number, start, end = (
        hooked.number,
        hooked.first & -layout.PAGE,
        align_up(hooked.first + hooked.second, layout.PAGE),
    )
    if number == MLOCKALL or number == MUNLOCKALL:
        start, end = 0, layout.HOST_LIMIT
    current = c.pthread_getspecific(bindings().thread_key)
    is_devices = has_any(current, layout.IN_DEVICE) and locks_pages(at(Cache, current - layout.IN_DEVICE))
    if not (0 <= start < end <= layout.HOST_LIMIT and (is_devices or may_touch_a_region(start, end))):
        return make(hooked)
    is_unlock = number == MUNLOCK or number == MUNLOCKALL
    result = 0 if is_devices and number == MUNLOCK else make(hooked)
    if result != 0 and not is_unlock:
        return result
    if not lock_in_hook():
        return make(hooked)
    if is_devices and number == MUNLOCK:
        result = unlock_for_device(start, end)
    elif number == MLOCKALL:  # The device sees that for itself, and then unlocks nothing.
        give_up_regions(start, end)
        forget_locks(start, end)
    elif is_unlock:
        give_up_regions(start, end)
        hand_over(start, end, OURS)
    elif is_devices:
        note_device_lock(start, end)
    else:
        hand_over(start, end, THE_PROGRAMS)
    unlock_in_hook()
    # Another thread may have had the device unlock these pages just before they were handed over.
    return result if is_devices or is_unlock else make(hooked)


@outlined
def note_locked_mapping(start: int, nbytes: int) -> None:
    """MAP_LOCKED counts as the program's mlock, or a region of the pages that were here before would unlock it."""
    if may_touch_a_region(start, start + nbytes):
        as_call = scratch(SystemCall)
        as_call.number, as_call.first, as_call.second = MLOCK, start, nbytes
        on_lock_call(as_call)
