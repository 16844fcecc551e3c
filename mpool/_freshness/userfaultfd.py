"""The userfaultfd monitor: starting and stopping its thread, and beginning and ending watches.

A watch costs the program something: its unmaps there wait for our thread, and the mapping no longer merges with its
neighbours. So a watch lasts only while a region relies on it. The thread itself is in `_kernels.cache.userfaultfd`.
"""

import _signal
import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import struct
import time
from collections.abc import Callable

from leakcheck._spi import Opaque
from mpool._base.alignment import PAGE
from mpool._base.caller import warn
from mpool._base.interrupts import RLock
from mpool._base.libc import ANONYMOUS, NO_ACCESS, checked, libc, system_call
from mpool._freshness.mappings import Mappings
from mpool._freshness.watch_budget import WatchBudget
from mpool._native import layout
from mpool._native.functions import ExtentAddress
from mpool._native.layout import MONITOR_FAILED, MONITOR_RUNNING, Extent
from mpool._native.loader import native
from mpool._state.context import Context
from mpool._state.fork import PerProcess
from mpool._state.tables import process_tables

_USERFAULTFD = {"x86_64": 323, "aarch64": 282, "riscv64": 282}
_USER_MODE_ONLY = 1
_API, _REGISTER = 0xC018AA3F, 0xC020AA00
_FEATURES = (1 << 0) | (1 << 2) | (1 << 3) | (1 << 6)  # Write-protect mode; remap, remove and unmap events.
_WRITE_PROTECT_MODE = 2
OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
_JOIN_SECONDS = 5
_LOOKS = 4  # At mappings that other threads keep changing.
_AT_RANDOM = 25  # Its bytes lie at the top of the main thread's stack.


def open_userfaultfd() -> int:
    fd = system_call(_USERFAULTFD, os.O_CLOEXEC | os.O_NONBLOCK | _USER_MODE_ONLY)
    try:
        fcntl.ioctl(fd, _API, struct.pack("3Q", 0xAA, _FEATURES, 0))
    except BaseException:
        os.close(fd)
        raise
    return fd


def register(fd: int, start: int, end: int) -> None:
    """Nothing is ever write-protected, so events arrive and no page fault does."""
    fcntl.ioctl(fd, _REGISTER, struct.pack("4Q", start, end - start, _WRITE_PROTECT_MODE, 0))


def _explain(error: OSError) -> str:
    remedy = "It needs Linux 5.11 or later (6.10 on Arm), built with CONFIG_USERFAULTFD"
    if error.errno in (errno.EPERM, errno.EACCES, errno.ENOSYS):
        remedy += ", and a seccomp profile that allows the system calls userfaultfd and close_range"
    elif error.errno in OUT_OF_DESCRIPTORS:
        remedy = "Close some files, or raise `ulimit -n`"
    return f"userfaultfd: {error.strerror}. {remedy}"


def why_unavailable() -> str | None:
    """None where this monitor can run."""
    try:
        os.close(open_userfaultfd())
    except OSError as error:
        return _explain(error)
    return None


def _watches() -> list[tuple[int, int]]:
    bounds, found = Extent(), []
    while native.next_watch(bounds.end, ExtentAddress(ctypes.addressof(bounds))):
        found.append((bounds.start, bounds.end))
    return found


class UserfaultfdMonitor(Opaque):
    def __init__(self) -> None:
        self._header = process_tables().header
        # Guards starting and stopping, and beginning and ending watches. It is taken inside a device's lock, and
        # never held while waiting for one.
        self._lock = RLock()
        self._is_changing_watches = False
        self._users: set[Context] = set()
        self._thread = ctypes.c_size_t()
        self._budget = WatchBudget(self._header)
        self._is_blocked = self._has_warned = False
        stack = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("getauxval", libc))(_AT_RANDOM)
        self._header.impossible_bytes = (1 << stack.bit_length()) - 2 * PAGE

    def enlist(self, user: Context, table: layout.Cache) -> bool:
        """Starts it at first need, unless the user's cache has closed. Returns whether it runs."""
        if self._is_blocked:
            return False
        with self._lock:
            if not table.open:
                return False
            self._users.add(user)
            if self._header.monitor_state == layout.MONITOR_STOPPED:
                self._start()
            return self._header.monitor_state == MONITOR_RUNNING

    def _start(self) -> None:
        header, fd = self._header, -1
        # The thread inherits this mask. A signal that went to it would not wake the main thread.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        try:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            fd = open_userfaultfd()
            header.stop_page = checked(libc.mmap(0, PAGE, NO_ACCESS, ANONYMOUS, -1, 0))
            libc.madvise(header.stop_page, PAGE, mmap.MADV_DONTFORK)  # This also keeps it from merging.
            register(fd, header.stop_page, header.stop_page + PAGE)
            if status := native.start_monitor(fd, ctypes.addressof(self._thread)):
                raise OSError(status, os.strerror(status))
        except OSError as error:
            self._is_blocked = error.errno not in OUT_OF_DESCRIPTORS
        finally:
            if header.monitor_state != MONITOR_RUNNING:
                if fd >= 0:
                    os.close(fd)
                self._stop()
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _stop(self) -> None:
        native.stop_monitor()
        thread, self._thread.value = self._thread.value, 0
        if thread:
            deadline = (ctypes.c_long * 2)(int(time.time()) + _JOIN_SECONDS, 0)
            libc.pthread_timedjoin_np(ctypes.c_size_t(thread), None, deadline)

    def covered_extent(self, start: int, end: int) -> tuple[int, int] | None:
        """The watch that holds a range. No event from before the call is still to come."""
        bounds = Extent()
        if native.sync_unmap_events() and native.find_watch(
            start, end, ExtentAddress(ctypes.addressof(bounds))
        ):
            return bounds.start, bounds.end
        return None

    def watch(self, user: Context, start: int, end: int) -> bool | None:
        """Whether it will report changes to this range from now on. None if it is too busy to tell just now."""
        if not native.sync_unmap_events():
            return None if self._header.monitor_state == MONITOR_RUNNING else False
        bounds = Extent()
        if native.find_watch(start, end, ExtentAddress(ctypes.addressof(bounds))):
            return True
        limit = user.settings.max_watched_mappings
        return self._change_watches(lambda: self._begin_watch(start, end, limit)) and (
            bool(native.sync_unmap_events()) or None
        )

    def _change_watches(self, change: Callable[[], bool | None]) -> bool:
        with self._lock:
            # A finalizer or a signal handler that registers memory may bring this thread back here.
            if self._is_changing_watches or not native.check_userfaultfd():
                return False
            try:
                self._is_changing_watches = True
                return bool(change())
            except OSError:
                return False
            finally:
                self._is_changing_watches = False

    def _begin_watch(self, start: int, end: int, limit: int) -> bool:
        """Watches the whole mappings that hold a range: a part would split one, and break its mremap."""
        for _ in range(_LOOKS):
            with Mappings() as mappings:
                if (extent := mappings.private_anonymous_extent(start, end)) is None:
                    return False
                if not self._budget.admit(extent, limit):
                    if not self._budget.is_recount_due():
                        return False
                    self._recount(mappings)
                    if not self._budget.admit(extent, limit):
                        return False
            native.begin_watch(*extent)
            if (failure := native.set_watch(*extent, True)) != errno.EAGAIN:
                break
        if failure:
            return False
        # The caller's pages stood still meanwhile. The rest of the extent is believed only as far as it did too.
        with Mappings() as mappings:
            if (now := mappings.private_anonymous_extent(start, end)) is None:
                return False
        native.confirm_watch(*now)
        return True

    def _end_watch(self, mappings: Mappings, start: int, end: int, *, by_force: bool) -> None:
        """A watched mapping may have grown or merged since, so the watch ends on whole mappings as they are now."""
        if not native.give_up_watch(start, end, by_force):
            return
        areas = list(mappings.areas(start, end))
        if all(native.give_up_watch(low, high, by_force) for low, high, *_ in areas):
            failures = [native.set_watch(low, high, False) for low, high, *_ in areas]
            if errno.EAGAIN in failures:
                self._header.watches_need_tidying = 1
            else:
                native.forget_watch(start, end)

    def _end_watches(self, *, by_force: bool) -> None:
        if watches := _watches():
            with Mappings() as mappings:
                for start, end in watches:
                    self._end_watch(mappings, start, end, by_force=by_force)

    def _recount(self, mappings: Mappings) -> None:
        """Unmapping a part of a watch gives it new edges. The pieces that the budget has no room for end here."""
        limit = max((user.settings.max_watched_mappings for user in list(self._users)), default=0)
        self._budget.recount(mappings)
        for extent in _watches():
            if not self._budget.admit(extent, limit):
                self._end_watch(mappings, *extent, by_force=True)

    def keep_budget(self) -> None:
        """The reaper calls this whenever it wakes."""

        def recount() -> None:
            with Mappings() as mappings:
                self._recount(mappings)

        if self._header.new_watch_edges > max(self._header.spare_watch_edges, 0):
            self._change_watches(recount)

    def end_needless_watches(self) -> None:
        self._header.watches_need_tidying = 0
        self._budget.expire_count()
        self._change_watches(lambda: self._end_watches(by_force=False))

    def warn_of_failure(self) -> None:
        with self._lock:
            if self._header.monitor_state != MONITOR_FAILED or self._has_warned:
                return
            self._has_warned = True
            self._stop()
        warn(
            "mpool's userfaultfd monitor failed, because the program closed its descriptor. Idle regions are not kept "
            "from now on, except where the hooks see their memory, or with cache='owner'.",
        )

    def dismiss(self, user: Context) -> None:
        """The last user stops it. That user's caches are closed already."""
        with self._lock:
            self._users.discard(user)
            if not self._users:
                # Closing the descriptor is not enough, while a child that bypassed our fork handler has a copy.
                self._change_watches(lambda: self._end_watches(by_force=True))
                with contextlib.suppress(
                    RuntimeWarning
                ):  # Where warnings are errors, teardown must still go on.
                    self.warn_of_failure()
                self._stop()
                self._header.monitor_state, self._header.monitor_errno = layout.MONITOR_STOPPED, 0
                self._has_warned = False


userfaultfd_monitor = PerProcess(UserfaultfdMonitor)
