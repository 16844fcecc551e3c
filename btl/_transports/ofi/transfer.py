"""One put or get. The engine works on a `TransferState`, and the program gets a `Transfer` that shows it."""

import errno
import os
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from btl._core.errors import TransportError
from btl._core.fork import in_each_child
from btl._core.regions import Key
from btl._transports.ofi.window import Peer, Span

# The engine normally reports a timeout. This much later the waiter does, in case a provider has hung it.
_GRACE_SECONDS = 1.0
# The gets that have failed, but whose bytes a slow peer may yet send. They would land on those of a later get.
_late_gets: set["TransferState"] = set()
in_each_child.append(_late_gets.clear)


class Piece(NamedTuple):
    """What one libfabric operation moves: it lies in one local region and one remote one."""

    address: int
    key: Key
    remote: Span


class TransferState:
    """`what` describes the transfer in errors. `hold` is the registration that keeps its local buffer pinned."""

    def __init__(self, what: str, is_put: bool, peer: Peer, hold: Any, pieces: list[Piece], timeout: float):
        self.what, self.is_put, self.peer, self._timeout = what, is_put, peer, timeout
        self.deadline = time.monotonic() + timeout
        self.keys = frozenset(piece.key for piece in pieces)
        self.remote_keys = frozenset(piece.remote.key for piece in pieces)
        self.start, self.end = hold.address, hold.address + hold.nbytes
        self._pid = os.getpid()
        # The first entry is the outcome: None for success. Appending is atomic, so any thread may decide it.
        self._outcomes: list[TransportError | None] = []
        self._running = threading.Lock()  # Released once, by the engine, to wake the waiters.
        self._running.acquire()
        # The rest belongs to the engine, once it is submitted.
        self.hold = hold
        self.unposted = deque(pieces)  # The pieces that libfabric has not accepted yet.
        self.in_flight = 0  # How many pieces it has accepted and not completed.
        self.failure: TransportError | None = None
        self.is_decided = False

    @property
    def done(self) -> bool:
        return bool(self._outcomes)

    @property
    def uses_buffer(self) -> bool:
        return self.hold is not None

    def wait(self) -> None:
        if not self._outcomes and self._pid != os.getpid():
            raise TransportError(f"{self.what} belongs to the parent process", status=errno.ENODEV)
        while not self._outcomes:
            left = self.deadline + _GRACE_SECONDS - time.monotonic()
            if left <= 0:
                self._end_with(self.timed_out())
            # The wait is short, since a waiter that Ctrl-C stops between these two lines never releases the lock.
            elif self._running.acquire(timeout=min(left, 0.25)):
                self._running.release()
        if (failure := self._outcomes[0]) is not None:
            # A copy is raised, since a raised error keeps its caller's frames, and their buffers, alive.
            raise type(failure)(str(failure), status=failure.status)

    def awaits_late_get(self) -> bool:
        """Whether this is a get that must not start yet, since one that has failed may still write to its buffer."""
        if self.is_put or not self.unposted or not _late_gets:
            return False
        _late_gets.difference_update([late for late in list(_late_gets) if not late.uses_buffer])
        return any(late.start < self.end and self.start < late.end for late in list(_late_gets))

    def timed_out(self) -> TransportError:
        cause = "The peer may be gone or stopped, or have closed its endpoint or revoked the key."
        if self.awaits_late_get():
            cause = "It did not start, since an earlier get that failed may still write there. Use another buffer."
        elif self.in_flight and not self.is_put:
            cause += " Its bytes may still arrive, so put nothing else in the buffer."
        return TransportError(
            f"{self.what} did not complete within {self._timeout:g} s. {cause}", status=errno.ETIMEDOUT
        )

    def _end_with(self, outcome: TransportError | None) -> None:
        if self.uses_buffer and not self.is_put:
            _late_gets.add(self)
        self._outcomes.append(outcome)

    def decide(self) -> None:
        """Make `failure`, or success if there is none, the outcome, and wake the waiters."""
        if not self.is_decided:
            self.is_decided = True
            self._end_with(self.failure)
            self._running.release()

    def describe(self) -> str:
        if not self._outcomes:
            return f"{self.what}, running"
        return f"{self.what}, {'failed' if self._outcomes[0] else 'complete'}"


class Transfer:
    """A put or get under way. It keeps its buffer alive and registered for as long as it is in use."""

    def __init__(self, state: TransferState) -> None:
        self._state = state

    @property
    def done(self) -> bool:
        """Whether it has succeeded or failed, so that `wait` returns or raises at once."""
        return self._state.done

    @property
    def uses_buffer(self) -> bool:
        """After a timeout this can stay true for a while: a slow peer may yet read or write the buffer."""
        return self._state.uses_buffer

    def wait(self) -> None:
        """Returns once the bytes have arrived. Raises `TransportError` on failure, or after the timeout."""
        self._state.wait()

    def __repr__(self) -> str:
        return f"<btl.Transfer: {self._state.describe()}>"
