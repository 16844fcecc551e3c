"""Regions of shared or file-backed memory. The lock is held, except in builtins.

Another process can take their pages away, by truncating the file or punching a hole. No hook sees that, but it moves
the file's change time, so each hit looks at that.
"""

from mpool._kernels.cache.hooks import hooks_are_intact
from mpool._kernels.cache.regions import give_reason, withdraw
from mpool._kernels.cache.staleness import count_as_unwatched
from mpool._kernels.compiler.decorators import builtin, kernel, outlined
from mpool._kernels.compiler.intrinsics import at, scratch
from mpool._kernels.core.basics import lock, new_reference, note_at, region_at, unlock
from mpool._kernels.core.clock import SECOND
from mpool._kernels.core.file_status import FileStatus, identify
from mpool._native.layout import FILE_CHANGED, Cache, FileStamp, Object, RegionIndex


@builtin
def stamp_region(cache: Cache, index: RegionIndex, keeper: Object, stamp: int) -> None:
    """The caller holds the region, which has no stamp yet."""
    lock()
    if cache.open and region_at(index).cache == cache.number:
        note_at(index).file, note_at(index).file_stamp = new_reference(keeper), stamp
    unlock()


@kernel
def has_file_changed(index: RegionIndex) -> bool:
    stamp, now = at(FileStamp, note_at(index).file_stamp), scratch(FileStatus)
    return note_at(index).file_stamp != 0 and not (
        hooks_are_intact()
        and identify(stamp.descriptor, now)
        and now.inode == stamp.inode
        and now.change_seconds * SECOND + now.change_nanoseconds == stamp.changed
    )


@outlined
def if_file_is_unchanged(cache: Cache, index: RegionIndex) -> RegionIndex:
    """Returns the region or 0. A peer's first write to a page moves the time too, so the holders are told nothing."""
    if not has_file_changed(index):
        return index if note_at(index).file_stamp != 0 else 0
    cache.invalidations += 1
    give_reason(index, FILE_CHANGED)
    if cache.overlap:
        withdraw(cache, index, 0)
    else:  # No region can take its place while it is held, so its holders must vouch for it.
        count_as_unwatched(cache, index)
    return 0
