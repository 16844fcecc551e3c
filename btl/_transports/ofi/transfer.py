"""One put or get. The engine works on a `TransferState`, and the program gets a `Transfer` that shows it."""

import threading
import time
from collections.abc import Iterator
from typing import Any

from btl._core.errors import TransportError
from btl._core.fork import in_each_child
from btl._transports.common.transfer import Progress
from btl._transports.ofi.window import Peer, Span

# The engine normally reports a timeout. This much later the waiter does, in case a provider has hung it.
_GRACE_SECONDS = 1.0
# The gets that have failed, but whose bytes a slow peer may yet send. They would land on those of a later get.
_late_gets: set["TransferState"] = set()
in_each_child.append(_late_gets.clear)

# What one libfabric operation moves: the local address and segment, the remote address and key, and the size.
Piece = tuple[int, Any, int, int, int]


class TransferState(Progress):
    """`hold` is the registration that keeps its local buffer pinned."""

    def __init__(
        self,
        what: str,
        is_put: bool,
        peer: Peer,
        hold: Any,
        spans: list[Span],
        pieces: Iterator[Piece],
        timeout: float,
    ) -> None:
        super().__init__(what, timeout)
        self.is_put, self.peer = is_put, peer
        self.keys, self.remote_keys = {each.key for each in hold.segments}, {each.key for each in spans}
        self.start, self.end = hold.address, hold.address + hold.nbytes
        self._running = threading.Lock()  # Released once, by the engine, to wake the waiters.
        self._running.acquire()
        # The rest belongs to the engine, once it is submitted.
        self.hold = hold
        self.later_pieces = (
            pieces  # Each is made when its turn comes, since a strided view can have millions.
        )
        self.unposted = next(pieces, None)  # The first piece that libfabric has not accepted yet.
        self.in_flight = 0  # How many pieces it has accepted and not completed.
        self.failure: TransportError | None = None
        self.is_decided = False

    def _look(self) -> None:
        if time.monotonic() > self.deadline + _GRACE_SECONDS:
            self._end_with(self.timed_out())

    @property
    def uses_buffer(self) -> bool:
        return self.hold is not None

    def _await_outcome(self) -> None:
        while not self.is_done():
            # The wait is short, since a waiter that Ctrl-C stops between these two lines never releases the lock.
            if self._running.acquire(timeout=0.25):
                self._running.release()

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
        return self._late(cause)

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
