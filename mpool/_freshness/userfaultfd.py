"""Starting and stopping the monitor, and putting mappings under its watch. Its thread is in
`_kernels.cache.monitor`."""

import _signal
import contextlib
import ctypes
import errno
import fcntl
import os
import struct
import warnings

from leakcheck._spi import Opaque
from mpool._base.interrupts import RLock
from mpool._base.libc import libc, system_call
from mpool._freshness.mappings import Mappings
from mpool._native import layout
from mpool._native.functions import ExtentAddress
from mpool._native.layout import MONITOR_FAILED, MONITOR_RUNNING, Extent
from mpool._native.loader import native, symbol_address
from mpool._state.fork import PerProcess
from mpool._state.tables import process_tables

_USERFAULTFD = {"x86_64": 323, "aarch64": 282, "riscv64": 282}
_USER_MODE_ONLY = 1
_API, _REGISTER, _UNREGISTER = 0xC018AA3F, 0xC020AA00, 0x8010AA01
_FEATURES = (1 << 0) | (1 << 2) | (1 << 3) | (1 << 6)  # Write-protect mode; remap, remove and unmap events.
_WRITE_PROTECT_MODE = 2
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)

WHAT_IS_LOST = "Idle regions are not kept, so memory is registered again each time that nobody holds it"


def _open_userfaultfd() -> int:
    fd = system_call(_USERFAULTFD, os.O_CLOEXEC | os.O_NONBLOCK | _USER_MODE_ONLY)
    try:
        fcntl.ioctl(fd, _API, struct.pack("3Q", 0xAA, _FEATURES, 0))
    except BaseException:
        os.close(fd)
        raise
    return fd


def _explain(error: OSError) -> str:
    remedy = "It needs Linux 5.11 or later (6.10 on Arm), built with CONFIG_USERFAULTFD"
    if error.errno in (errno.EPERM, errno.EACCES, errno.ENOSYS):
        remedy += ", and a seccomp profile that allows the userfaultfd system call"
    elif error.errno in _OUT_OF_DESCRIPTORS:
        remedy = "Close some files, or raise `ulimit -n`"
    return f"userfaultfd: {error.strerror}. {WHAT_IS_LOST}. {remedy}; or use cache='manual' and invalidate."


def why_unavailable() -> str | None:
    """None where the monitor can run."""
    try:
        os.close(_open_userfaultfd())
    except OSError as error:
        return _explain(error)
    return None


class Monitor(Opaque):
    def __init__(self) -> None:
        self._header = process_tables().header
        # Guards starting and stopping. It is taken inside a device's lock, and never held while waiting for one.
        self._lock = RLock()
        self._users: set[object] = set()
        self._thread = ctypes.c_size_t()
        self._mappings: Mappings | None = None
        self._bounds = Extent()
        self._bounds_address = ExtentAddress(ctypes.addressof(self._bounds))
        self._is_blocked = False
        self.problem: str | None = None

    def enlist(self, user: object, table: layout.Cache) -> bool:
        """Starts the monitor at first need, unless the user's cache has closed. Returns whether it runs."""
        if self._is_blocked:
            return False
        with self._lock:
            if not table.open:
                return False
            self._users.add(user)
            if not self._thread.value:
                self._start()
            return self._header.monitor_state == MONITOR_RUNNING

    def _start(self) -> None:
        header = self._header
        header.userfaultfd = header.stop_fd = -1
        # The thread inherits this mask. A signal that went to it would not wake the main thread.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        try:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            self._mappings = Mappings()
            header.stop_fd = os.eventfd(0, os.EFD_CLOEXEC)
            header.userfaultfd = _open_userfaultfd()
            header.monitor_state = MONITOR_RUNNING
            main = ctypes.c_void_p(symbol_address("monitor_main"))
            if status := libc.pthread_create(ctypes.byref(self._thread), None, main, None):
                self._thread.value = 0
                raise OSError(status, os.strerror(status))
            self.problem = None
        except OSError as error:
            self.problem = _explain(error)
            self._is_blocked = error.errno not in _OUT_OF_DESCRIPTORS
        finally:
            if not self._thread.value:
                header.monitor_state = layout.MONITOR_STOPPED
                self._close_descriptors()
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _close_descriptors(self) -> None:
        header = self._header
        descriptors, header.userfaultfd, header.stop_fd = (header.userfaultfd, header.stop_fd), -1, -1
        for fd in descriptors:
            with contextlib.suppress(OSError):
                os.close(fd)
        if self._mappings:
            with contextlib.suppress(OSError):
                self._mappings.close()

    def is_watched(self, start: int, end: int) -> int:
        """Waits for unmap events first, so no event from before the call is still to come."""
        return native.find_watch(start, end, self._bounds_address)

    def watched_extent(self, start: int, end: int) -> tuple[int, int]:
        bounds = Extent()
        return (
            (bounds.start, bounds.end)
            if native.find_watch(start, end, ExtentAddress(ctypes.addressof(bounds)))
            else (start, end)
        )

    def watch(self, start: int, end: int) -> bool:
        """Watches the whole mappings that hold a range: a part would split one, and break its mremap."""
        if self.is_watched(start, end):
            return True
        with self._lock:
            if self._mappings is None or self._header.monitor_state != MONITOR_RUNNING:
                return False
            try:
                if (extent := self._mappings.private_anonymous_extent(start, end)) is None:
                    return False
                native.begin_watch(*extent)
                self._register(*extent)
                # The caller's pages stood still meanwhile. The rest of the extent is believed only if it did too.
                now = self._mappings.private_anonymous_extent(start, end)
            except OSError:
                return False
            if now and now[0] <= extent[0] and now[1] >= extent[1]:
                native.confirm_watch(*extent)
        native.sync_unmap_events()
        return True

    def _register(self, start: int, end: int) -> None:
        fcntl.ioctl(
            self._header.userfaultfd, _REGISTER, struct.pack("4Q", start, end - start, _WRITE_PROTECT_MODE, 0)
        )

    def _remove_watches(self) -> None:
        """Closing the descriptor is not enough while a child that bypassed our fork handler holds a copy."""
        if self._mappings is None or self._header.monitor_state != MONITOR_RUNNING:
            return
        # Watches follow mremap and merge with neighbours, so each nearby one is tried. Registering first tells
        # ours from another userfaultfd's, which older kernels would let us remove.
        hull = self._header.ever_watched
        for start, end, is_candidate in list(self._mappings.areas(hull.start, hull.end)):
            if is_candidate:
                with contextlib.suppress(OSError):
                    self._register(start, end)
                    fcntl.ioctl(self._header.userfaultfd, _UNREGISTER, struct.pack("2Q", start, end - start))

    def warn_of_failure(self) -> None:
        if self._header.monitor_state == MONITOR_FAILED and self.problem is None:
            cause = os.strerror(self._header.monitor_errno)
            self.problem = (
                f"mpool's memory monitor failed ({cause}; was its descriptor closed?). {WHAT_IS_LOST}."
            )
            warnings.warn(self.problem, RuntimeWarning, stacklevel=2)

    def dismiss(self, user: object) -> None:
        """The last user stops the thread. Its caches are closed already."""
        with self._lock:
            self._users.discard(user)
            if self._users:
                return
            if self._thread.value:
                with contextlib.suppress(OSError):
                    self._remove_watches()
                native.stop_monitor(ctypes.addressof(self._thread))
            if self._header.stop_fd > 0:
                self._close_descriptors()

    def disown(self) -> None:
        """In a forked child, where the native handler has closed the other two descriptors."""
        if self._mappings:
            self._mappings.close()


monitor = PerProcess(Monitor, Monitor.disown)
