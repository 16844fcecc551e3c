"""Starting and stopping the monitor, and putting mappings under its watch. Its thread is in `_kernels.monitor`.

Beside it runs a Python thread, the reaper, which deregisters stale regions on devices that allow any thread.
"""

import _signal
import contextlib
import ctypes
import errno
import fcntl
import os
import struct
import threading
import warnings
from typing import TYPE_CHECKING

from mpool._mappings import Mappings
from mpool._memory import libc, system_call
from mpool._native import layout
from mpool._native.layout import MONITOR_FAILED, MONITOR_RUNNING, Extent
from mpool._native.loader import native

if TYPE_CHECKING:
    from mpool._cache import Cache
    from mpool._process import Process

_USERFAULTFD = {"x86_64": 323, "aarch64": 282, "riscv64": 282}
_USER_MODE_ONLY = 1
_API, _REGISTER, _UNREGISTER = 0xC018AA3F, 0xC020AA00, 0x8010AA01
_FEATURES = 1 << 0 | 1 << 2 | 1 << 3 | 1 << 6  # Write-protect mode; remap, remove and unmap events.
_WRITE_PROTECT_MODE = 2
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
_REAPER_PATIENCE_SECONDS = 0.05  # One busy device must not hold up the others.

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


class Monitor:
    def __init__(self, process: "Process") -> None:
        self._process = process
        self._world = process.world
        self._watches = layout.Cache(number=next(process.cache_numbers))
        self._world.watches = ctypes.addressof(self._watches)
        self._world.wake_fd = -1
        # Guards starting and stopping. Taken inside a device's turn, and never held while waiting for one.
        self._lock = threading.RLock()
        self._users: set[object] = set()
        self._thread = ctypes.c_size_t()
        self._reaper: _Reaper | None = None
        self._mappings: Mappings | None = None
        self._bounds = Extent()
        self._bounds_address = ctypes.addressof(self._bounds)
        self._is_blocked = False
        self.problem: str | None = None

    def enlist(self, cache: "Cache") -> bool:
        """Starts the monitor at first need. Returns whether it runs."""
        if self._is_blocked:
            return False
        with self._lock:
            if not cache.table.open:
                return False
            self._users.add(cache.context)
            if not self._thread.value:
                self._start()
            if self._thread.value and self._reaper is None and cache.gate.allows_any_thread:
                self._reaper = _Reaper(self._process)
                self._world.wake_fd = self._reaper.wake_fd
            return self._world.monitor_state == MONITOR_RUNNING

    def _start(self) -> None:
        world = self._world
        world.userfaultfd = world.stop_fd = -1
        # The thread inherits this mask. A signal that went to it would not wake the main thread.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        try:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            self._mappings = Mappings()
            world.stop_fd = os.eventfd(0, os.EFD_CLOEXEC)
            world.userfaultfd = _open_userfaultfd()
            world.monitor_state = MONITOR_RUNNING
            main = ctypes.c_void_p(native.address("mpool_monitor_main"))
            if status := libc.pthread_create(ctypes.byref(self._thread), None, main, None):
                self._thread.value = 0
                raise OSError(status, os.strerror(status))
            self.problem = None
        except OSError as error:
            self.problem = _explain(error)
            self._is_blocked = error.errno not in _OUT_OF_DESCRIPTORS
        finally:
            if not self._thread.value:
                world.monitor_state = layout.MONITOR_STOPPED
                self._close_descriptors()
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _close_descriptors(self) -> None:
        world = self._world
        descriptors, world.userfaultfd, world.stop_fd = (world.userfaultfd, world.stop_fd), -1, -1
        for fd in descriptors:
            with contextlib.suppress(OSError):
                os.close(fd)
        if self._mappings:
            with contextlib.suppress(OSError):
                self._mappings.close()

    def is_watched(self, start: int, end: int) -> int:
        """Includes the kernel check, so no event from before the call is still to come."""
        found: int = native.find_watch(start, end, self._bounds_address)
        return found

    def watched_extent(self, start: int, end: int) -> tuple[int, int]:
        bounds = Extent()
        return (
            (bounds.start, bounds.end)
            if native.find_watch(start, end, ctypes.addressof(bounds))
            else (start, end)
        )

    def watch(self, start: int, end: int) -> bool:
        """Watches the whole mappings that hold a range: a part would split one, and break its mremap."""
        if self.is_watched(start, end):
            return True
        with self._lock:
            if self._mappings is None or self._world.monitor_state != MONITOR_RUNNING:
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
        native.settle()
        return True

    def _register(self, start: int, end: int) -> None:
        fcntl.ioctl(
            self._world.userfaultfd, _REGISTER, struct.pack("4Q", start, end - start, _WRITE_PROTECT_MODE, 0)
        )

    def _remove_watches(self) -> None:
        """Closing the descriptor is not enough while a child that bypassed our fork handler holds a copy."""
        if self._mappings is None or self._world.monitor_state != MONITOR_RUNNING:
            return
        # Watches follow mremap and merge with neighbours, so each nearby one is tried. Registering first tells
        # ours from another userfaultfd's, which older kernels would let us remove.
        hull = self._world.ever_watched
        for start, end, is_candidate in list(self._mappings.areas(hull.start, hull.end)):
            if is_candidate:
                with contextlib.suppress(OSError):
                    self._register(start, end)
                    fcntl.ioctl(self._world.userfaultfd, _UNREGISTER, struct.pack("2Q", start, end - start))

    def warn_of_failure(self) -> None:
        if self._world.monitor_state == MONITOR_FAILED and self.problem is None:
            cause = os.strerror(self._world.monitor_errno)
            self.problem = (
                f"mpool's memory monitor failed ({cause}; was its descriptor closed?). {WHAT_IS_LOST}."
            )
            warnings.warn(self.problem, RuntimeWarning, stacklevel=2)

    def dismiss(self, user: object, timeout: float) -> None:
        """The last user stops the threads. Its caches are closed already."""
        with self._lock:
            self._users.discard(user)
            if self._users:
                return
            if self._thread.value:
                with contextlib.suppress(OSError):
                    self._remove_watches()
                native.stop_monitor(ctypes.addressof(self._thread))
            if self._world.stop_fd > 0:
                self._close_descriptors()
            reaper, self._reaper = self._reaper, None
            if reaper:
                reaper.stop()
        if reaper:
            reaper.join(timeout)

    def disown(self) -> None:
        """In a forked child, where the native handler has closed the other two descriptors."""
        if self._mappings:
            self._mappings.close()
        if self._reaper:
            self._reaper.close()


class _Reaper:
    def __init__(self, process: "Process") -> None:
        self._process = process
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="mpool-reaper", daemon=True)
        self.wake_fd = -1
        try:
            self.wake_fd = os.eventfd(1, os.EFD_CLOEXEC)
            self._thread.start()
        except (OSError, RuntimeError):  # At a limit, or at exit. The work then waits for a call.
            self.close()

    def _work(self) -> "list[Cache]":
        caches = self._process.caches[:]
        return [
            cache
            for cache in caches
            if cache.table.pending and cache.table.open and cache.gate.allows_any_thread
        ]

    def _run(self) -> None:
        self._process.own_threads.add(threading.get_ident())
        try:
            with contextlib.suppress(OSError):
                while not self._stopping and os.eventfd_read(self.wake_fd):
                    while not self._stopping and (caches := self._work()):
                        while caches:
                            caches.pop().drain.run_alone(_REAPER_PATIENCE_SECONDS)
        finally:
            self._process.own_threads.discard(threading.get_ident())

    def stop(self) -> None:
        self._stopping = True
        with contextlib.suppress(OSError, ValueError):
            os.eventfd_write(self.wake_fd, 1)

    def join(self, timeout: float) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)
        self.close()

    def close(self) -> None:
        fd, self.wake_fd = self.wake_fd, -1
        with contextlib.suppress(OSError):
            os.close(fd)
