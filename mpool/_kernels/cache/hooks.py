"""What a hooked system call does. It runs on the calling thread, possibly inside `free` or a signal handler.

A call that takes pages away announces its range, marks the regions there as stale, is made, and ends its announcement.
So the regions are stale before the address can be mapped again. A miss takes the opposite order: it puts its region in
the tree, and then waits for the announced calls in its range. Whichever comes second sees the other, so no region is
made for pages that are about to go.
"""

import ctypes
import errno
import mmap
from typing import Annotated, Any

from leakcheck._spi import I64, Struct, c_struct
from mpool._kernels.cache import locks
from mpool._kernels.cache.doubts import report_doubt
from mpool._kernels.cache.staleness import pages_changed, stop_trusting
from mpool._kernels.cache.watches import lift_watches
from mpool._kernels.compiler.decorators import builtin, entry_point, inlined, kernel, outlined
from mpool._kernels.compiler.intrinsics import (
    address_of,
    atomic_add,
    atomic_load,
    compare_exchange,
    fence,
    item,
    load,
    lowest_bit,
    scratch,
    tables,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import lock, unlock
from mpool._kernels.core.bits import align_up, has_all, has_any
from mpool._kernels.core.clock import monotonic_nanoseconds
from mpool._kernels.core.roots import may_touch_a_region
from mpool._kernels.core.system_calls import SystemCall, ask_linux, lock_in_hook, make, unlock_in_hook
from mpool._native import layout
from mpool._native.layout import Cache, Extent

MMAP, MUNMAP, MREMAP, MADVISE, MPROTECT, BRK, SHMAT = layout.SYSTEM_CALLS[:7]
REMAP_FILE_PAGES, PKEY_MPROTECT, PROCESS_MADVISE = layout.SYSTEM_CALLS[7:10]
SHMCTL = layout.SYSTEM_CALLS.shmctl
MAP_TYPE, MAP_FIXED, MAP_LOCKED, MAP_HUGETLB, MAP_FIXED_NOREPLACE = 0xF, 0x10, 0x2000, 0x40000, 0x100000
MREMAP_MAYMOVE, MREMAP_FIXED = 1, 2
SHM_REMAP, IPC_STAT = 0o40000, 2
MOST_CHANGE_NANOSECONDS = 2_000_000
NOT_NEEDED = -1  # In place of a reason, for MADV_DONTNEED.
UNLISTED = 64  # In place of an announcement's slot.


@c_struct
class SegmentStatus(Struct):
    """struct shmid_ds."""

    permissions: Annotated[Any, ctypes.c_int64 * 6]
    nbytes: I64
    rest: Annotated[Any, ctypes.c_int64 * 9]


@inlined
def hooks_are_intact() -> bool:
    """Another library can patch libc over the hooks at any time, so each hit looks.

    To write there it normally calls mprotect, which counts as a lapse. munmap's code is compared in case it did not.
    """
    code = tables().hooked_function
    return (
        tables().hook_lapses < tables().hooks_trusted_until
        and load(code) == tables().hooked_word
        and load(code + 8) == tables().hooked_next_word
    )


@inlined
def kinds_in_doubt(cache: Cache) -> int:
    """A mask of the kinds of region that can be hit only after asking their monitor."""
    if not (cache.is_hooked and hooks_are_intact()):
        return (1 << layout.HOOKED) | (1 << layout.WATCHED)
    is_reading_an_event = atomic_load(tables().address_of_monitor_busy)
    return (1 << layout.WATCHED) * ((is_reading_an_event | tables().hooks_missed_a_change) != 0)


@builtin
def check_hooks() -> int:
    """Whether the hooks can be relied on. If not, their regions are given up."""
    if hooks_are_intact():
        return 1
    lock()
    if tables().hooks_trusted_until != 0 and not hooks_are_intact():
        tables().hooks_trusted_until = 0
        stop_trusting(layout.HOOKED, 0, layout.EVERYTHING)
        stop_trusting(layout.IDENTIFIED, 0, layout.HOST_LIMIT)
    unlock()
    return 0


@outlined
def mark_regions(start: int, end: int, kinds: int, reason: int) -> None:
    """The reason is 0 for a mapping that has just been made there."""
    if lock_in_hook():
        if reason == NOT_NEEDED:  # A shared mapping keeps its pages through that, so its holder may be right.
            pages_changed(kinds & (1 << layout.IDENTIFIED), start, end, layout.AT_RISK)
            kinds = kinds & ~(1 << layout.IDENTIFIED) | layout.PRIVATE_ONLY
        pages_changed(kinds, start, end, layout.AT_RISK if reason == layout.AT_RISK else layout.UNMAPPED)
        if reason == 0:
            locks.hand_over(start, end, locks.OURS)
        unlock_in_hook()


@inlined
def end_of(start: int, nbytes: int) -> int:
    """The end of a range of pages. One that Linux would refuse comes out empty."""
    is_valid = start % layout.PAGE == 0 and 0 <= start < layout.HOST_LIMIT and 0 < nbytes < layout.HOST_LIMIT
    return min(start + align_up(nbytes, layout.PAGE), layout.HOST_LIMIT) if is_valid else start


@inlined
def report_change(start: int, end: int, reason: int) -> None:
    process = tables()
    if start <= process.hooks_probe < end and reason != 0:
        process.hooks_probe = 0
    is_trusted = process.hook_lapses < process.hooks_trusted_until
    # A chunk keeps its pages through mprotect. It is not given up at a lapse, so it needs whatever is still seen.
    is_mprotect = reason == layout.AT_RISK and end - start < layout.HOST_LIMIT
    kinds = layout.HOOKED_KINDS * is_trusted | (1 << layout.CHUNK) * (not is_mprotect)
    if start < end and kinds != 0 and may_touch_a_region(start, end):
        mark_regions(start, end, kinds, reason)


@kernel
def announce(start: int, end: int) -> int:
    """Returns its slot. With all the slots taken it is only counted, and stands for every address."""
    process = tables()
    while True:
        taken = atomic_load(process.address_of_changes_listed)
        if taken == -1:
            atomic_add(process.address_of_changes_unlisted, 1)
            return UNLISTED
        slot = lowest_bit(~taken)
        if compare_exchange(process.address_of_changes_listed, taken, taken | (1 << slot)):
            change = item(Extent, process.address_of_changes, slot)
            change.start, change.end = start, end
            return slot


@kernel
def end_announcement(slot: int) -> None:
    word = tables().address_of_changes_unlisted if slot == UNLISTED else tables().address_of_changes_listed
    # In a forked child the word may have been cleared meanwhile, so nothing is simply subtracted.
    while True:
        old = atomic_load(word)
        if compare_exchange(word, old, max(old - 1, 0) if slot == UNLISTED else old & ~(1 << slot)):
            return


@kernel
def is_changing(start: int, end: int) -> bool:
    """Whether a hooked call that takes pages of this range away may be in flight."""
    taken = atomic_load(tables().address_of_changes_listed)
    while taken != 0:
        change = item(Extent, tables().address_of_changes, lowest_bit(taken))
        if atomic_load(change.address_of_start) < end and atomic_load(change.address_of_end) > start:
            return True
        taken &= taken - 1
    return atomic_load(tables().address_of_changes_unlisted) != 0


@kernel
def outlast_changes(start: int, end: int) -> bool:
    """Returns False if it gave up. Usually the call has ended, and its thread has yet to say so."""
    deadline = 0
    while is_changing(start, end):
        deadline = deadline or monotonic_nanoseconds() + MOST_CHANGE_NANOSECONDS
        if monotonic_nanoseconds() > deadline:
            return False
        c.sched_yield()
    return True


@inlined
def take_pages(hooked: SystemCall, start: int, end: int, reason: int) -> int:
    """Makes a call that takes the pages of this range away, and returns its result."""
    if start >= end:
        return make(hooked)
    slot = announce(start, end)
    fence()
    report_change(start, end, reason)
    result = make(hooked)
    end_announcement(slot)
    return result


@inlined
def note_mapping(start: int, nbytes: int, is_private: bool) -> None:
    """`start` is a call's result. A region that is found here has lost its pages in some way that no hook saw."""
    end = end_of(start, nbytes)
    if start < end and not is_private:
        report_doubt(start, end)
        fence()
    report_change(start, end, 0)


@inlined
def on_mmap(hooked: SystemCall) -> int:
    start, nbytes, flags = hooked.first, hooked.second, hooked.fourth
    replaces = (flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == MAP_FIXED
    result = take_pages(hooked, start, end_of(start, nbytes * replaces), layout.UNMAPPED)
    sort = flags & (MAP_TYPE | mmap.MAP_ANONYMOUS | MAP_HUGETLB)
    note_mapping(result, nbytes, sort == mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if has_any(flags, MAP_LOCKED) and result >= 0:
        locks.note_locked_mapping(result, nbytes)
    return result


@outlined
def on_mremap(hooked: SystemCall) -> int:
    start, old_bytes, new_bytes = hooked.first, hooked.second, hooked.third
    flags, old_end, new_end = hooked.fourth & 0xFFFFFFFF, end_of(start, old_bytes), end_of(start, new_bytes)
    may_move = flags > MREMAP_MAYMOVE or (flags == MREMAP_MAYMOVE and new_end > old_end)
    # Growing in place keeps every page, and Linux would try that first too.
    keeps_regions = flags == MREMAP_MAYMOVE and may_move and may_touch_a_region(start, old_end)
    if keeps_regions and ask_linux(MREMAP, start, old_bytes, new_bytes) == start:
        result = start
    elif has_any(flags, MREMAP_FIXED):
        target_end = end_of(hooked.fifth, new_bytes)
        slot = announce(hooked.fifth, target_end)
        fence()
        report_change(hooked.fifth, target_end, layout.UNMAPPED)
        result = take_pages(hooked, start, old_end, layout.UNMAPPED)
        end_announcement(slot)
    else:
        result = take_pages(
            hooked, start if may_move else new_end, old_end * (new_end > start), layout.UNMAPPED
        )
    if result == start:
        note_mapping(old_end, new_end - old_end, False)
    else:
        note_mapping(result, new_bytes, False)
    return result


@outlined
def on_brk(hooked: SystemCall) -> int:
    old_end, new_end = align_up(ask_linux(BRK, 0, 0, 0), layout.PAGE), align_up(hooked.first, layout.PAGE)
    result = take_pages(hooked, new_end, old_end * (new_end > 0), layout.UNMAPPED)
    note_mapping(old_end, align_up(result, layout.PAGE) - old_end, True)
    return result


@outlined
def on_shmat(hooked: SystemCall) -> int:
    status, start = scratch(SegmentStatus), hooked.second & -layout.PAGE
    ask_linux(SHMCTL, hooked.first, IPC_STAT, address_of(status))
    nbytes = max(status.nbytes, 1)
    result = take_pages(
        hooked, start, end_of(start, nbytes * has_any(hooked.third, SHM_REMAP)), layout.UNMAPPED
    )
    note_mapping(result, nbytes, False)
    return result


@inlined
def discards_pages(advice: int) -> bool:
    """MADV_DONTNEED, FREE, REMOVE, DONTNEED_LOCKED, HWPOISON and GUARD_INSTALL."""
    return (advice & 0xFFFFFFFF) in (4, 8, 9, 24, 100, 102)


@inlined
def is_refused_if_locked(advice: int) -> bool:
    """Most of those, and MADV_COLD and PAGEOUT."""
    return (advice & 0xFFFFFFFF) in (4, 8, 9, 20, 21, 102)


@entry_point
def on_system_call(hooked: SystemCall) -> int:
    number, start, end = hooked.number, hooked.first, end_of(hooked.first, hooked.second)
    if number == MMAP:
        return on_mmap(hooked)
    if number == MUNMAP:
        return take_pages(hooked, start, end, layout.UNMAPPED)
    if locks.is_lock_call(number):
        return locks.on_lock_call(hooked)
    if number == MREMAP or (number == MADVISE and is_refused_if_locked(hooked.third)):
        locks.lift_our_locks(start, end)
    if number == MREMAP:
        result = on_mremap(hooked)
        return on_mremap(hooked) if result == -errno.EFAULT and lift_watches(start, end) else result
    if number == BRK and start != 0:
        return on_brk(hooked)
    if number == SHMAT:
        return on_shmat(hooked)
    if number == PROCESS_MADVISE:  # Its ranges are in memory that may not be readable.
        return take_pages(hooked, 0, layout.HOST_LIMIT * discards_pages(hooked.fourth), layout.AT_RISK)
    if number == MPROTECT or number == PKEY_MPROTECT:
        if start < tables().libc_code.end and end > tables().libc_code.start:
            atomic_add(tables().address_of_hook_lapses, 1)
        keeps_access = has_all(hooked.third, mmap.PROT_READ | mmap.PROT_WRITE)
        return take_pages(hooked, start, start if keeps_access else end, layout.AT_RISK)
    if number == MADVISE and (hooked.third & 0xFFFFFFFF) == mmap.MADV_DONTNEED:
        return take_pages(hooked, start, end, NOT_NEEDED)
    loses = number == REMAP_FILE_PAGES or (number == MADVISE and discards_pages(hooked.third))
    return take_pages(hooked, start, end if loses else start, layout.UNMAPPED)
