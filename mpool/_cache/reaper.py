"""The reaper: a Python thread that runs beside a monitor, and does what that monitor's events leave to do.

It deregisters stale regions on devices that allow any thread; the others wait for the program's next call. It also
ends the userfaultfd watches that no region needs any more.
"""

import contextlib
import ctypes
import threading
import time

from leakcheck._spi import Opaque
from mpool._base.interrupts import RLock
from mpool._base.libc import libc
from mpool._cache.cache import Cache, caches
from mpool._freshness.userfaultfd import userfaultfd_monitor
from mpool._native.layout import WORK_AT_NEXT_CALL
from mpool._native.loader import native
from mpool._state import operations
from mpool._state.fork import PerProcess
from mpool._state.log import log
from mpool._state.tables import process_tables

_PATIENCE_SECONDS = 0.05  # One busy device must not hold up the others.
# A watch outlives its last region by this long, so that a mapping in steady use is not watched anew at every miss.
_TIDY_SECONDS = 0.25


def _caches_with_work() -> list[Cache]:
    return [cache for cache in caches().open[:] if cache.table.is_reapers and cache.gate.allows_any_thread]


def _work_on(cache: Cache) -> None:
    cache.table.is_reapers = False
    if cache.table.has_work & ~WORK_AT_NEXT_CALL and not cache.queue.run(_PATIENCE_SECONDS):
        cache.table.is_reapers = True


class Reaper(Opaque):
    def __init__(self) -> None:
        self._header = process_tables().header
        self._lock = RLock()  # Guards starting and stopping.
        self._users: set[object] = set()
        self._thread: threading.Thread | None = None

    def enlist(self, cache: Cache) -> None:
        with self._lock:
            if not cache.table.open:
                return
            self._users.add(cache.context)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="mpool-reaper", daemon=True)
                with contextlib.suppress(RuntimeError):  # At a limit, or at exit. Work then waits for a call.
                    self._thread.start()

    def dismiss(self, user: object, timeout: float) -> None:
        """The last user stops the thread."""
        with self._lock:
            self._users.discard(user)
            if self._users or not self._thread:
                return
            thread, self._thread = self._thread, None
            libc.sem_post(self._header.reaper_semaphore)
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(timeout)

    def _is_wanted(self) -> bool:
        return self._thread is threading.current_thread()

    def _sleep(self, until: float | None) -> None:
        """Until the kernels wake it, or until this monotonic time."""
        if until is None:
            libc.sem_wait(self._header.reaper_semaphore)
        else:
            deadline = divmod(time.time_ns() + int((until - time.monotonic()) * 1e9), 10**9)
            libc.sem_timedwait(self._header.reaper_semaphore, (ctypes.c_long * 2)(*deadline))

    def _run(self) -> None:
        header, own_threads, monitor = self._header, operations.own_threads, userfaultfd_monitor()
        tidy_at = None
        try:
            own_threads.add(threading.get_ident())
            while self._is_wanted():
                native.rearm_reaper()
                monitor.keep_budget()
                waiting = _caches_with_work()
                has_worked = bool(waiting)
                while waiting:
                    _work_on(waiting.pop())
                log().flush()
                if tidy_at is not None and time.monotonic() >= tidy_at:
                    tidy_at = None
                    monitor.end_needless_watches()
                if tidy_at is None and header.watches_need_tidying:
                    tidy_at = time.monotonic() + _TIDY_SECONDS
                if not has_worked and self._is_wanted():
                    self._sleep(tidy_at)
        finally:
            own_threads.discard(threading.get_ident())


reaper = PerProcess(Reaper)
