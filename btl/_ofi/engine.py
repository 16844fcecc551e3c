"""The thread behind an endpoint.

It alone opens, uses and closes the libfabric endpoint; other threads only queue transfers and ask it to stop.
So no call can race with close, no signal handler runs between two calls, and a provider that hangs (shm spins
on a lock that a killed peer held) hangs no caller. It also serves the peers, whose puts and gets move only
while the target makes progress.
"""

import contextlib
import errno
import os
import select
import threading
import time
from collections import deque

from .._contract import Key
from .._errors import TransportError
from . import abi
from .device import OfiDevice
from .lane import Lane
from .shared_memory import has_exited
from .signals import handlers_confined
from .transfer import Transfer
from .window import Peer

_PATIENCE_SECONDS = 3.0  # For the thread to stop. Below the runtime's default finalize_timeout.
_START_SECONDS = 60.0
_CHECK_SECONDS = 0.01  # Between looks at deadlines and at local peers.
_MAX_NAP_SECONDS = 0.001
_BUSY_SECONDS = 100e-6  # A call for progress that uses more processor time than this has served a peer.
_MAX_LANES = 16
_STOP_AT_CLOSE = ("tcp", "net", "sockets", "udp", "verbs")
_ADVICE = "The peer may be gone, or have closed its endpoint or revoked the key."

# Registrations of abandoned transfers, where the peer does the copying and so can outlast our endpoint; and
# lanes that failed to close, whose operations' contexts the provider may still write to.
_never_released: list[object] = []


def _peer_exited(transfer: Transfer) -> TransportError:
    return TransportError(f"{transfer._what} failed: that process has exited", status=errno.ECONNRESET)


def _cancelled(transfer: Transfer, reason: object) -> TransportError:
    return TransportError(f"{transfer._what} was cancelled: {reason}", status=errno.ECANCELED)


class Engine:
    def __init__(self, device: OfiDevice) -> None:
        self._device = device
        self._name = f"this endpoint of {device._full_name}"
        self._is_local = device._is_local
        # Guards `_refusal`, `_transfers`, `_users`, additions to `_submitted`, and the doorbell's lifetime.
        # Nothing is waited for while it is held.
        self._lock = threading.RLock()
        self._refusal: TransportError | None = None
        self._submitted: deque[Transfer] = deque()
        self._transfers: dict[Transfer, None] = {}  # All that hold a registration.
        self._users: dict[Key, set[Transfer]] = {}  # Not counts, which a `submit` cut short would spoil.
        self._doorbell = -1
        self._nudge = threading.Lock()  # The doorbell's stand-in for naps below a millisecond.
        self._started, self._lanes_closed = threading.Event(), threading.Event()
        self._close_failure: TransportError | None = None
        # These belong to the thread. The first lane has our address.
        self._lanes: list[Lane] = []
        self._outgoing: Lane | None = None
        self._waiting: dict[Peer, deque[Transfer]] = {}
        self._thread = threading.Thread(target=self._run, name=f"btl {device._full_name}", daemon=True)

    def start(self) -> bytes:
        """Returns the endpoint's address."""
        try:
            with self._device._lock:
                self._device._add_engine(self)
                self._thread.start()
            if not self._started.wait(_START_SECONDS):
                raise TransportError(f"{self._name} did not open in time", status=errno.ETIMEDOUT)
            self.check_open()
        except BaseException:
            self.stop()
            raise
        return self._address

    def check_open(self) -> None:
        if refusal := self._refusal:
            raise TransportError(str(refusal), status=refusal.status)

    def submit(self, transfer: Transfer) -> None:
        with self._lock:
            self.check_open()
            self._transfers[transfer] = None
            for key in transfer._keys:
                self._users.setdefault(key, set()).add(transfer)
            self._submitted.append(transfer)
            self._ring()

    def has(self, transfer: Transfer) -> bool:
        """Whether it is up to the engine to release the transfer's registration."""
        return transfer in self._transfers or not transfer.uses_buffer

    def uses(self, key: Key) -> bool:
        return key in self._users and (not self._lanes_closed.is_set() or self._close_failure is not None)

    def _ring(self) -> None:
        if self._doorbell >= 0:
            os.eventfd_write(self._doorbell, 1)
        else:
            with contextlib.suppress(RuntimeError):  # It was nudged already.
                self._nudge.release()

    def _refuse(self, refusal: TransportError) -> None:
        with self._lock:
            self._refusal = self._refusal or refusal
            self._ring()

    def stop(self) -> None:
        """Fails what is in flight, closes the libfabric endpoint and joins the thread."""
        self._refuse(TransportError(f"{self._name} is closed", status=errno.ENODEV))
        if self._thread is threading.current_thread():
            if not self._lanes_closed.is_set():
                raise TransportError(f"{self._name} cannot be closed by its thread", status=errno.EDEADLK)
        elif self._thread.ident is not None:
            # The event decides, since after Ctrl-C in `join` a running thread can count as stopped.
            if not self._lanes_closed.wait(_PATIENCE_SECONDS):
                raise TransportError(f"{self._name} is stuck inside libfabric", status=errno.EBUSY)
            if self._thread.is_alive():
                self._thread.join(_PATIENCE_SECONDS)
        if self._close_failure:
            raise self._close_failure
        with contextlib.suppress(ValueError):
            self._device._engines.remove(self)

    def forget(self) -> None:
        """In a forked child, where the thread does not exist."""
        self._lock, self._lanes_closed = threading.RLock(), threading.Event()
        self._lanes_closed.set()
        self._refusal = TransportError(f"{self._name} belongs to the parent process", status=errno.ENODEV)
        self._close_doorbell()

    def _close_doorbell(self) -> None:
        with self._lock:
            doorbell, self._doorbell = self._doorbell, -1
            if doorbell >= 0:
                os.close(doorbell)

    def _run(self) -> None:
        try:
            self.check_open()  # A `stop` that came before the thread had started did not wait for it.
            self._open()
            self._started.set()
            self._serve()
        except TransportError as error:
            self._refuse(error)
        except BaseException as error:
            self._refuse(TransportError(f"{self._name} failed: {error!r}", status=errno.EIO))
        finally:
            self._started.set()
            self._shut_down()

    def _open(self) -> None:
        with handlers_confined() if self._is_local else contextlib.nullcontext():
            self._lanes.append(lane := Lane(self._device))
        self._address = lane.address
        # shm sends on lanes of their own, which can be closed when they block.
        self._outgoing = None if self._is_local else lane
        if lane.wait_descriptor is not None:
            with self._lock:
                self._doorbell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            self._poller = select.poll()
            for descriptor in (lane.wait_descriptor, self._doorbell):
                self._poller.register(descriptor, select.POLLIN)

    def _serve(self) -> None:
        last_work = last_check = time.monotonic()
        while not self._refusal:
            has_worked = self._post()
            before = time.thread_time()
            has_worked |= self._progress()
            now = time.monotonic()
            if has_worked or time.thread_time() - before > _BUSY_SECONDS:
                last_work = now
            if now - last_check > _CHECK_SECONDS:
                last_check = now
                self._expire(now)
            if not has_worked:
                self._sleep(now - last_work)

    def _sleep(self, idle_seconds: float) -> None:
        if self._doorbell < 0:
            self._nudge.acquire(timeout=min(idle_seconds / 8, _MAX_NAP_SECONDS))
        elif self._lanes[0].may_sleep():
            # Connecting goes on by the clock, and shows nothing on the descriptor.
            self._poller.poll(1000 * (_MAX_NAP_SECONDS if self._waiting else _CHECK_SECONDS))
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self._doorbell)

    def _admit(self) -> None:
        while self._submitted:
            transfer = self._submitted.popleft()
            # Asked after `submit` listed its keys: an unload is either seen here, or sees them and stops us.
            if all(map(self._device._is_live, transfer._keys)):
                self._waiting.setdefault(transfer._peer, deque()).append(transfer)
            else:
                self._fail(transfer, _cancelled(transfer, "the transport is being unloaded"))

    def _post(self) -> bool:
        self._admit()
        has_posted = False
        # A queue for each peer, so that one which cannot be reached delays no other.
        for peer, queue in list(self._waiting.items()):
            is_gone = self._is_local and has_exited(peer)
            while queue:
                transfer = queue[0]
                try:
                    if is_gone and transfer._unposted:
                        raise _peer_exited(transfer)
                    while transfer._unposted and not transfer.done and self._post_piece(transfer):
                        has_posted = True
                except TransportError as error:
                    self._fail(transfer, error)
                if transfer._unposted:
                    break
                queue.popleft()
            if not queue:
                del self._waiting[peer]
        return has_posted

    def _post_piece(self, transfer: Transfer) -> bool:
        if self._outgoing is None:
            self._outgoing = Lane(self._device)
            self._lanes.append(self._outgoing)
        if is_posted := self._outgoing.post(transfer, transfer._unposted[0]):
            transfer._unposted.popleft()
            transfer._in_flight += 1
        return is_posted

    def _progress(self) -> bool:
        has_finished = False
        for lane in self._lanes:
            for transfer, status in lane.progress():
                has_finished = True
                transfer._in_flight -= 1
                if status:
                    self._fail(transfer, abi.error_from(f"{transfer._what} failed", status, _ADVICE))
                else:
                    self._settle(transfer)
        return has_finished

    def _fail(self, transfer: Transfer, failure: TransportError) -> None:
        transfer._failure = transfer._failure or failure
        transfer._unposted.clear()
        self._settle(transfer)

    def _settle(self, transfer: Transfer) -> None:
        """Ends a transfer that has nothing left to do. Its waiter wakes after the release."""
        if transfer._in_flight or transfer._unposted or not transfer.uses_buffer:
            return
        hold, transfer._hold = transfer._hold, None
        self._dismiss(transfer)
        try:
            hold.release()
        except Exception as error:
            failure = TransportError(
                f"{transfer._what} cannot release its registration: {error}", status=errno.EIO
            )
            transfer._failure = transfer._failure or failure
        transfer._decide()

    def _dismiss(self, transfer: Transfer) -> None:
        with self._lock:
            del self._transfers[transfer]
            for key in transfer._keys:
                users = self._users.get(key, set())
                users.discard(transfer)
                if not users:
                    self._users.pop(key, None)

    def _expire(self, now: float) -> None:
        running = [transfer for transfer in list(self._transfers) if not transfer._is_decided]
        gone = set(filter(has_exited, {transfer._peer for transfer in running})) if self._is_local else set()
        if gone:
            self._progress()  # A peer may have finished its part just before it exited.
        ended = [
            each for each in running if not each._is_decided and (each._peer in gone or now > each._deadline)
        ]
        for transfer in ended:
            self._fail(transfer, _peer_exited(transfer) if transfer._peer in gone else transfer._timed_out())
        if self._is_local:
            # shm completes operations in order, and never answers one with a bad key or a dead peer.
            if self._outgoing and not self._outgoing.transfers().isdisjoint(ended):
                self._outgoing = None
            self._close_spent_lanes()
        for transfer in ended:
            transfer._decide()

    def _close_spent_lanes(self) -> None:
        for lane in self._lanes[1:]:
            if lane is not self._outgoing and (
                len(self._lanes) > _MAX_LANES or not lane.is_needed_by_a_peer()
            ):
                lane.close()
                self._lanes.remove(lane)
                for transfer, *_ in lane.in_flight.values():
                    self._abandon(transfer, 1, _cancelled(transfer, "an earlier one blocked it"))

    def _abandon(self, transfer: Transfer, operations: int, failure: TransportError) -> None:
        """Ends a transfer that had so many operations on a lane that is now closed."""
        if self._is_local:
            have_stopped = has_exited(transfer._peer)
        else:
            have_stopped = self._device._provider.partition(";")[0] in _STOP_AT_CLOSE
        if have_stopped and not self._close_failure:
            transfer._in_flight -= operations
        self._fail(transfer, failure)
        transfer._decide()

    def _shut_down(self) -> None:
        for lane in reversed(self._lanes):
            try:
                lane.close()
            except TransportError as error:
                self._close_failure = error
                _never_released.append(lane)
        self._lanes_closed.set()
        self._close_doorbell()
        for transfer in list(self._transfers):
            self._abandon(transfer, transfer._in_flight, _cancelled(transfer, self._refusal))
        _never_released.extend(transfer._hold for transfer in self._transfers)
        self._lanes, self._outgoing = [], None
        self._waiting.clear()
        self._submitted.clear()
