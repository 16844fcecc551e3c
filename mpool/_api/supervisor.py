"""Running teardown's calls where a hang in one of them cannot hang the program."""

import ctypes
import threading
import time
from collections.abc import Callable

from mpool._base.interrupts import RLock, run_locked
from mpool._base.libc import libc
from mpool._native.cpython import immortal

_ThreadMain = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


class Abandoned(BaseException):
    """Ends work that nobody waits for any more."""


class Supervised:
    """Work on a thread of its own, which calls `step` before each thing that may hang."""

    def __init__(self, work: Callable[[Callable[[], None]], None], own_threads: set[int]) -> None:
        self._own_threads = own_threads
        self.thread_id = 0
        self._work = work
        self._last_step = time.monotonic()
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._run, name="mpool-teardown", daemon=True)
        self._claim = threading.Lock()
        self._is_done = False
        self._error: BaseException | None = None

    def step(self) -> None:
        if self._is_abandoned:
            raise Abandoned
        self._last_step = time.monotonic()

    def _run(self, unused: object = None) -> None:
        if not self._claim.acquire(blocking=False):
            return
        self.thread_id = threading.get_ident()
        self._own_threads.add(self.thread_id)
        try:
            self._work(self.step)
        except Abandoned:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._own_threads.discard(self.thread_id)
            self._is_done, self.thread_id = True, 0

    def is_running(self) -> bool:
        return not self._is_done

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="mpool-teardown", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # From 3.12, Python starts no thread at exit. libc still does.
            main, thread = _ThreadMain(self._run), ctypes.c_size_t()
            immortal(main)
            if libc.pthread_create(ctypes.byref(thread), None, main, None):
                self._run()
            else:
                libc.pthread_detach(thread)

    def finish(self, timeout: float) -> bool:
        """False if one step takes longer than `timeout`. After an interrupt, it may be called again."""
        if not self._claim.locked():
            self._start()
        while not self._is_done:
            left = self._last_step + timeout - time.monotonic()
            if left <= 0:
                self._is_abandoned = True
                return False
            if self._thread.is_alive():
                self._thread.join(left)
            else:
                time.sleep(0.001)
        if self._thread.is_alive():
            self._thread.join(timeout)
        error, self._error = self._error, None
        if error:
            raise error
        return True


class Progress:
    """When a runtime's teardown last got a step further. One thread waits for another's only while it does."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.note()

    def note(self) -> None:
        self._last = time.monotonic()

    def run_locked(self, lock: RLock, work: Callable[[], object]) -> bool:
        """Runs `work` holding the lock. Returns False if the lock's holder has stopped making progress."""
        while not run_locked(lock, self.timeout, work):
            if time.monotonic() - self._last > 2 * self.timeout:
                return False
        return True
