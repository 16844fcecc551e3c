"""The files under shared and file-backed memory: one descriptor for each, and its change time before a register."""

import ctypes
import fcntl
import functools
import math
import os
import resource
import stat
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from btl._spi import Descriptor, call_into, when_dropped
from leakcheck._spi import Opaque
from mpool._base.libc import libc, memory_file
from mpool._freshness.mappings import Area, file_name_of
from mpool._native.layout import FileEvents, FileStamp
from mpool._native.loader import native
from mpool._state.fork import PerProcess

_SECOND = 10**9
_MADV_POPULATE_WRITE = 23
_CLOCK_REALTIME_COARSE = 5  # File systems take their times from it.
_MOST_FILES, _SHARE_OF_DESCRIPTORS = 4096, 4
_LONGEST_WAIT, _SHARE_OF_TIME, _SAVED_TIME = _SECOND // 40, 100, 5 * _SECOND
_HUGETLBFS = 0x958458F6  # It punches holes without moving the change time.
# tmpfs, ext4, XFS and Btrfs. They report every change to inotify, and from Linux 6.13 have fine change times.
_LOCAL = (0x01021994, 0xEF53, 0x58465342, 0x9123683E)
_IN_MODIFY = 2
# Shared memory that never had a file of the program's. No hook sees shmdt, and the rest is kept for no user, since only
# a privileged one could reach it.
_NAMELESS = (b"/SYSV", b"/dev/zero ", b"/anon_hugepage ", b"[")


@functools.cache
def _has_fine_times() -> bool:
    """Whether this Linux gives a file a new time at each change that follows a look at it, even within a tick."""
    with open(memory_file("times"), "wb", buffering=0) as probe:
        return len({(probe.write(b"1"), os.fstat(probe.fileno()).st_ctime_ns) for _ in range(16)}) == 16


def _close(opened: list[int], watches: list[tuple[Descriptor, int]], inode: int, _: int = 0) -> None:
    """The program may have closed every descriptor, and given the number to a file of its own."""
    for instance, watch in watches:
        libc.inotify_rm_watch(instance.fileno(), watch)
    with suppress(OSError, IndexError):
        number = opened[0]
        is_ours = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_PATH and os.fstat(number).st_ino == inode
        del opened[0]  # Ctrl-C can strike after `pop`, and would lose the number. It cannot strike here.
        if is_ours:
            os.close(number)


class _File(Opaque):
    """It is closed with the last region over it, so that it keeps no unlinked file's memory."""

    def __init__(self, path: bytes, inode: int) -> None:
        """Closing an O_PATH descriptor leaves the program's fcntl locks alone, and opening one has no effect."""
        self.opened: list[int] = []
        self.watches: list[tuple[Descriptor, int]] = []
        when_dropped(self, native.call_to_the_end, partial(_close, self.opened, self.watches), inode)
        try:
            self._inspect(call_into(self.opened, os.open, path, os.O_PATH), inode)
        except BaseException:
            if self.opened:  # It may be another file's, which `_close` would take for the program's.
                number = self.opened[0]
                del self.opened[0]
                os.close(number)
            raise

    def _inspect(self, number: int, inode: int) -> None:
        self.inode, status, system = inode, os.fstat(number), (ctypes.c_uint32 * 32)()
        libc.fstatfs(number, system)
        self.is_fine_grained = system[0] in _LOCAL and _has_fine_times()
        # A hole that is punched in a memfd sends no event.
        self.sends_events = system[0] in _LOCAL and not os.readlink(f"/proc/self/fd/{number}").startswith(
            "/memfd:"
        )
        # The device's number is no help: on overlayfs and btrfs, a mapping shows another than its file does.
        if status.st_ino != inode or not stat.S_ISREG(status.st_mode) or system[0] == _HUGETLBFS:
            raise FileNotFoundError


class Stamp(FileStamp):
    file: _File
    table: "_Events"


class _Events(FileEvents):
    """It stays open, since closing an inotify instance takes milliseconds."""

    def __init__(self) -> None:
        self.instance = Descriptor(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self.descriptor = self.instance.word.buffer_info()[0]


class Files(Opaque):
    def __init__(self) -> None:
        self._open: dict[tuple[int, int, int], weakref.ref[_File]] = {}
        self._last_number = self._waited_until = 0
        self._events: _Events | None = None

    def stamp(self, area: Area, to_be_written: tuple[int, int] | None) -> Stamp | None:
        """None if the file cannot be reached, or if a further change might leave its time as it is.

        Pinning a page for writing moves the time as a first write does, so unless the file is watched, such a range
        is faulted in beforehand.
        """
        with suppress(OSError, IndexError):
            file = self._open.get(area.file, lambda: None)()
            if not (file and self._is_still_open(file)) and not (file := self._reach(area)):
                return None
            stamp = Stamp(descriptor=file.opened[0], inode=file.inode)
            is_watched = area.is_shared and file.sends_events and self._watch(file, stamp)
            if to_be_written and area.is_shared and not is_watched:
                libc.madvise(*to_be_written, _MADV_POPULATE_WRITE)
            stamp.changed, stamp.file = os.fstat(stamp.descriptor).st_ctime_ns, file
            if (file.is_fine_grained and stamp.changed % _SECOND) or self._outlast_tick(stamp.changed):
                return stamp
            stamp.changed = -1  # Then every hit goes by the events.
            return stamp if is_watched else None
        return None

    def _watch(self, file: _File, stamp: Stamp) -> bool:
        """Adding a watch that exists only gives its number."""
        events = self._events
        if events is None or events.instance.fileno() < 0:
            events = self._events = _Events()
        path = b"/proc/self/fd/%d" % stamp.descriptor
        if (watch := libc.inotify_add_watch(events.instance.fileno(), path, _IN_MODIFY)) < 0:
            return False
        file.watches[:], stamp.watch = [(events.instance, watch)], watch
        stamp.table, stamp.modifications = events, native.count_modifications(ctypes.addressof(events), watch)
        # An earlier `_File` of the same file may have ended the watch just now, and been counted already.
        is_alive = libc.inotify_add_watch(events.instance.fileno(), path, _IN_MODIFY) == watch
        stamp.events = ctypes.addressof(events) * (is_alive and stamp.modifications >= 0)
        return stamp.events != 0

    def _is_still_open(self, file: _File) -> bool:
        with suppress(OSError):
            if os.fstat(file.opened[0]).st_ino == file.inode:
                return True
        file.opened.clear()
        return False

    def _reach(self, area: Area) -> _File | None:
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _SHARE_OF_DESCRIPTORS
        if len(self._open) < min(allowed, _MOST_FILES):
            for path in self._paths_to(area):
                with suppress(OSError):
                    file = _File(path, area.file[2])
                    self._open[area.file] = weakref.ref(file, partial(self._open.pop, area.file))
                    return file
        return None

    def _paths_to(self, area: Area) -> Iterator[bytes]:
        if (name := file_name_of(area)).startswith(_NAMELESS):
            return
        yield b"/proc/self/map_files/%x-%x" % area[:2]  # Only a privileged process may follow this.
        yield name
        # The file has been unlinked, but the program may have it open, and probably opened it beside the last one.
        for number in sorted(map(int, os.listdir("/proc/self/fd")), key=lambda n: abs(n - self._last_number)):
            with suppress(OSError):
                if os.readlink(path := b"/proc/self/fd/%d" % number) == name:
                    self._last_number = number
                    yield path

    def _outlast_tick(self, changed: int) -> bool:
        """Change times move in ticks, so a second change in the same tick would not show.

        Waiting out a tick takes milliseconds, and so is allowed only a small share of the time.
        """
        # Some file systems round it: to a hundredth of a second at most, or else to one or two seconds.
        settled = changed + (math.gcd(changed, _SECOND // 100) if changed % _SECOND else 2 * _SECOND)
        left = settled - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        if not 0 < left < 4 * _SECOND:  # A time far ahead is as good as an old one.
            return True
        began = time.monotonic_ns()
        if left > _LONGEST_WAIT or began < self._waited_until:
            return False
        while 0 < settled - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) <= left:
            time.sleep(0.0005)
        spent = min(time.monotonic_ns() - began, _LONGEST_WAIT)
        self._waited_until = max(self._waited_until, began - _SAVED_TIME) + _SHARE_OF_TIME * spent
        return True

    def disown(self) -> None:
        if self._events is not None:
            self._events.instance.close()
        for reference in list(self._open.values()):
            if file := reference():
                _close(file.opened, [], file.inode)


files = PerProcess(Files, Files.disown)
