"""The reaper: a Python thread that deregisters stale regions soon after the monitor finds them.

It serves only devices that allow any thread. The others wait for the program's next call.
"""

import contextlib
import os
import threading

from leakcheck._spi import Opaque
from mpool._base.interrupts import RLock
from mpool._cache.cache import Cache, caches
from mpool._state.fork import PerProcess
from mpool._state.operations import operations
from mpool._state.tables import process_tables

_PATIENCE_SECONDS = 0.05  # One busy device must not hold up the others.


class _Thread:
    def __init__(self) -> None:
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="mpool-reaper", daemon=True)
        self.wake_fd = -1
        try:
            self.wake_fd = os.eventfd(1, os.EFD_CLOEXEC)
            self._thread.start()
        except (OSError, RuntimeError):  # At a limit, or at exit. The work then waits for a call.
            self.close()

    def _work(self) -> list[Cache]:
        return [
            cache
            for cache in caches().open[:]
            if cache.table.has_work and cache.table.open and cache.gate.allows_any_thread
        ]

    def _run(self) -> None:
        own_threads = operations().own_threads
        own_threads.add(threading.get_ident())
        try:
            with contextlib.suppress(OSError):
                while not self._stopping and os.eventfd_read(self.wake_fd):
                    while not self._stopping and (waiting := self._work()):
                        while waiting:
                            waiting.pop().queue.run_alone(_PATIENCE_SECONDS)
        finally:
            own_threads.discard(threading.get_ident())

    def stop(self, timeout: float) -> None:
        self._stopping = True
        with contextlib.suppress(OSError, ValueError):
            os.eventfd_write(self.wake_fd, 1)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)
        self.close()

    def close(self) -> None:
        fd, self.wake_fd = self.wake_fd, -1
        with contextlib.suppress(OSError):
            os.close(fd)


class Reaper(Opaque):
    def __init__(self) -> None:
        self._header = process_tables().header
        self._lock = RLock()  # Guards starting and stopping.
        self._users: set[object] = set()
        self._thread: _Thread | None = None

    def enlist(self, cache: Cache) -> None:
        with self._lock:
            if cache.table.open:
                self._users.add(cache.context)
                self._thread = self._thread or _Thread()
                self._header.wake_fd = self._thread.wake_fd

    def dismiss(self, user: object, timeout: float) -> None:
        """The last user stops the thread."""
        with self._lock:
            self._users.discard(user)
            if self._users or not self._thread:
                return
            thread, self._thread, self._header.wake_fd = self._thread, None, -1
        thread.stop(timeout)

    def disown(self) -> None:
        if self._thread:
            self._thread.close()


reaper = PerProcess(Reaper, Reaper.disown)
