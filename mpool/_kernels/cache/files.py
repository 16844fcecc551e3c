"""Regions of shared or file-backed memory. The lock is held, except in builtins.

Another process can take their pages away, by truncating the file or punching a hole. No hook sees that, but it moves
the file's change time, so each hit looks at that. A first write to a page moves it too. Where inotify can tell the two
apart, it is asked once the time has moved, so that a key outlasts a peer's writes.
"""

import ctypes
import errno
import fcntl
from typing import Annotated, Any

from btl._spi import DESCRIPTOR_MARK
from leakcheck._spi import I32, Struct, c_struct
from mpool._kernels.cache.hooks import hooks_are_intact
from mpool._kernels.cache.regions import give_reason, withdraw
from mpool._kernels.cache.staleness import count_as_unwatched
from mpool._kernels.compiler.decorators import builtin, kernel, outlined
from mpool._kernels.compiler.intrinsics import address_of, at, load, scratch, store
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import last_errno, lock, new_reference, note_at, region_at, unlock
from mpool._kernels.core.clock import SECOND
from mpool._kernels.core.file_status import FileStatus, identify
from mpool._native.layout import FILE_CHANGED, WATCH_COUNTS, Cache, FileEvents, FileStamp, Object, RegionIndex

EVENT_BYTES = 16


@builtin
def stamp_region(cache: Cache, index: RegionIndex, keeper: Object, stamp: int) -> None:
    """The caller holds the region, which has no stamp yet."""
    lock()
    if cache.open and region_at(index).cache == cache.number:
        note_at(index).file, note_at(index).file_stamp = new_reference(keeper), stamp
    unlock()


@c_struct
class InotifyEvent(Struct):
    """An event of a watch on a file has no name after it."""

    watch: I32
    rest: Annotated[Any, ctypes.c_int32 * 3]


@kernel
def count_events(events: FileEvents, watch: int) -> int:
    """Takes in all that are queued, and returns how many may have concerned this watch so far; or -1."""
    descriptor, event = load(events.descriptor), scratch(InotifyEvent)
    if c.fcntl(descriptor, fcntl.F_GETSIG, 0) != DESCRIPTOR_MARK:  # The number may be the program's now.
        return -1
    while c.read(descriptor, address_of(event), EVENT_BYTES) == EVENT_BYTES:
        count = events.address_of_counts + 8 * (event.watch % WATCH_COUNTS)
        store(count, load(count) + 1)
        events.overflows += event.watch < 0
    is_drained = last_errno() == errno.EAGAIN
    return (
        events.overflows + load(events.address_of_counts + 8 * (watch % WATCH_COUNTS)) if is_drained else -1
    )


@builtin
def count_modifications(events: int, watch: int) -> int:
    lock()
    count = count_events(at(FileEvents, events), watch)
    unlock()
    return count


@kernel
def has_file_changed(index: RegionIndex) -> bool:
    """The stamp's time is never brought up to date: a truncation may have moved it, and have yet to send its event."""
    stamp, now = at(FileStamp, note_at(index).file_stamp), scratch(FileStatus)
    if note_at(index).file_stamp == 0:
        return False
    if not (hooks_are_intact() and identify(stamp.descriptor, now) and now.inode == stamp.inode):
        return True
    if now.change_seconds * SECOND + now.change_nanoseconds == stamp.changed:
        return False
    return stamp.events == 0 or count_events(at(FileEvents, stamp.events), stamp.watch) != stamp.modifications


@outlined
def if_file_is_unchanged(cache: Cache, index: RegionIndex) -> RegionIndex:
    """Returns the region or 0. The change may have been elsewhere in the file, so the holders are told nothing."""
    if not has_file_changed(index):
        return index if note_at(index).file_stamp != 0 else 0
    cache.invalidations += 1
    give_reason(index, FILE_CHANGED)
    if cache.overlap:
        withdraw(cache, index, 0)
    else:  # No region can take its place while it is held, so its holders must vouch for it.
        count_as_unwatched(cache, index)
    return 0
