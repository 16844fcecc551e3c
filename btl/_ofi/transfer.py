"""One put or get, as the program and the engine share it."""

import errno
import os
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from .._contract import Key
from .._errors import TransportError
from .window import Peer, Span

# The engine normally reports a timeout. This much later the waiter does, in case a provider has hung it.
_GRACE_SECONDS = 1.0


class Piece(NamedTuple):
    """What one libfabric operation moves: it lies in one local region and one remote one."""

    address: int
    key: Key
    remote: Span


class Transfer:
    """A put or get under way. It keeps its buffer alive and registered for as long as it is in use."""

    def __init__(self, what: str, is_put: bool, peer: Peer, hold: Any, pieces: list[Piece], timeout: float):
        self._what, self._is_put, self._peer, self._timeout = what, is_put, peer, timeout
        self._deadline = time.monotonic() + timeout
        self._keys = frozenset(piece.key for piece in pieces)
        self._pid = os.getpid()
        # The first entry is the outcome: None for success. Appending is atomic, so any thread may decide it.
        self._outcomes: list[TransportError | None] = []
        self._running = threading.Lock()  # Released once, by the engine, to wake the waiters.
        self._running.acquire()
        # The rest belongs to the engine, once it is submitted.
        self._hold = hold
        self._unposted = deque(pieces)
        self._in_flight = 0
        self._failure: TransportError | None = None
        self._is_decided = False

    @property
    def done(self) -> bool:
        """Whether it has succeeded or failed, so that `wait` returns or raises at once."""
        return bool(self._outcomes)

    @property
    def uses_buffer(self) -> bool:
        """After a timeout this can stay true for a while: a slow peer may yet read or write the buffer."""
        return self._hold is not None

    def wait(self) -> None:
        """Returns once the bytes have arrived. Raises `TransportError` on failure, or after the timeout."""
        if not self._outcomes and self._pid != os.getpid():
            raise TransportError(f"{self._what} belongs to the parent process", status=errno.ENODEV)
        while not self._outcomes:
            left = self._deadline + _GRACE_SECONDS - time.monotonic()
            if left <= 0:
                self._outcomes.append(self._timed_out())
            # In slices: a waiter that Ctrl-C stops between these two lines cannot pass the lock on.
            elif self._running.acquire(timeout=min(left, 0.25)):
                self._running.release()
        if (failure := self._outcomes[0]) is not None:
            # A new one each time, since a raised error keeps its caller's frames, and their buffers, alive.
            raise type(failure)(str(failure), status=failure.status)

    def _timed_out(self) -> TransportError:
        return TransportError(
            f"{self._what} did not complete within {self._timeout:g} s. The peer may be gone or stopped, or "
            "have closed its endpoint or revoked the key.",
            status=errno.ETIMEDOUT,
        )

    def _decide(self) -> None:
        if not self._is_decided:
            self._is_decided = True
            self._outcomes.append(self._failure)
            self._running.release()

    def __repr__(self) -> str:
        state = "running" if not self._outcomes else "failed" if self._outcomes[0] else "complete"
        return f"<btl.Transfer: {self._what}, {state}>"
