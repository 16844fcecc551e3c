"""What the parts of one runtime share."""

import ctypes
import time
from _thread import RLock
from collections.abc import Callable
from types import SimpleNamespace

from leakcheck._spi import Opaque
from mpool._chunk import Backing
from mpool._errors import FinalizedError, MpoolError, TransportGoneError
from mpool._locking import run_locked
from mpool._native.layout import EVERYTHING, HOST_LIMIT, IdleBudget
from mpool._observer import Observer
from mpool._process import Process, warn
from mpool._settings import AUTOMATIC, memlock_limit

_SPARE_BYTES = 64 << 20


class Context(Opaque):
    def __init__(self, process: Process, settings: SimpleNamespace) -> None:
        self.process = process
        self.settings = settings
        self.is_finalized = False
        self._last_progress = time.monotonic()
        self.observer: Observer | None = None
        self.memlock_limit = memlock_limit()
        counts_below = EVERYTHING
        if settings.max_idle_bytes == AUTOMATIC:
            settings.max_idle_bytes = None if self.memlock_limit is None else self.memlock_limit // 4
            counts_below = HOST_LIMIT
        limit = settings.max_idle_bytes
        self.idle_budget = IdleBudget(0, limit or 0, counts_below)
        self.idle_budget_address = 0 if limit is None else ctypes.addressof(self.idle_budget)
        if settings.pool_spare_bytes == AUTOMATIC:
            settings.pool_spare_bytes = _SPARE_BYTES if limit is None else min(limit, _SPARE_BYTES)
        if settings.checking == AUTOMATIC:
            settings.checking = process.ledger.under_command
        self.backing = Backing(self)
        self._fallbacks: set[str] = set()
        self.scope = process.ledger.open_scope()

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def run_in_teardown(self, lock: RLock, work: Callable[[], object]) -> bool:
        """Runs `work` holding the lock. Another thread's teardown is waited for as long as it makes progress."""
        timeout = self.settings.finalize_timeout
        while not run_locked(lock, timeout, work):
            if time.monotonic() - self._last_progress > 2 * timeout:
                return False
        return True

    def fall_back(self, reason: str) -> None:
        if reason not in self._fallbacks:
            self._fallbacks.add(reason)
            warn(reason)

    def refusal(self, what: str) -> MpoolError | None:
        """Why the runtime can do nothing new, if so."""
        if self.process.inherited:
            return TransportGoneError(f"{what} belongs to the parent process. Start a Runtime in this one.")
        if self.is_finalized:
            return FinalizedError(f"{what} cannot be used: its runtime was finalized")
        return None
