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

# Registrations of abandoned transfers, where the peer does the copying and so can outlast our endpoint.
_never_released: list[object] = []


def _has_exited(peer: Peer) -> bool:
    try:
        with open(f"/proc/{peer.pid}/stat", "rb", buffering=0) as status:
            return status.read(256).rpartition(b") ")[2][:1] in (b"Z", b"X")
    except (FileNotFoundError, ProcessLookupError):
        return True


class Engine:
    def __init__(self, device: OfiDevice) -> None:
        self._device = device
        self._name = f"this endpoint of {device._full_name}"
        self._is_local = "network" not in device.capabilities
        # Guards `_refusal`, additions to `_submitted` and `_transfers`, and the doorbell's lifetime. Nothing
        # is waited for while it is held.
        self._lock = threading.RLock()
        self._refusal: TransportError | None = None
        self._submitted: deque[Transfer] = deque()
        self._transfers: dict[Transfer, None] = {}  # All that hold a registration.
        self._doorbell = -1
        self._nudge = threading.Lock()  # The doorbell's stand-in for naps below a millisecond.
        self._started, self._let_go = threading.Event(), threading.Event()
        self._close_failure: TransportError | None = None
        # These two belong to the thread. The first lane has our address, and the last takes new transfers.
        self._lanes: list[Lane] = []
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
            self._submitted.append(transfer)
            self._ring()

    def has(self, transfer: Transfer) -> bool:
        """Whether it is up to the engine to release the transfer's registration."""
        return transfer in self._transfers or transfer._is_decided or transfer._hold is None

    def uses(self, key: Key) -> bool:
        return not self._let_go.is_set() and any(key in each._keys for each in list(self._transfers))

    def _ring(self) -> None:
        if self._doorbell >= 0:
            os.eventfd_write(self._doorbell, 1)
        elif self._nudge.locked():
            self._nudge.release()

    def _refuse(self, refusal: TransportError) -> None:
        with self._lock:
            self._refusal = self._refusal or refusal
            self._ring()

    def stop(self) -> None:
        """Fails what is in flight, closes the libfabric endpoint and joins the thread."""
        self._refuse(TransportError(f"{self._name} is closed", status=errno.ENODEV))
        if self._thread is threading.current_thread():
            if not self._let_go.is_set():
                raise TransportError(
                    f"{self._name} cannot be closed from its own thread", status=errno.EDEADLK
                )
            return
        if self._thread.is_alive():
            self._thread.join(_PATIENCE_SECONDS)
        if self._thread.is_alive() and not self._let_go.is_set():
            raise TransportError(f"{self._name} is stuck inside libfabric", status=errno.EBUSY)
        if self._close_failure:
            raise self._close_failure
        with contextlib.suppress(ValueError):
            self._device._engines.remove(self)

    def forget(self) -> None:
        """In a forked child, where the thread does not exist."""
        self._lock = threading.RLock()
        self._refusal = TransportError(f"{self._name} belongs to the parent process", status=errno.ENODEV)
        self._close_doorbell()

    def _close_doorbell(self) -> None:
        with self._lock:
            doorbell, self._doorbell = self._doorbell, -1
            if doorbell >= 0:
                os.close(doorbell)

    def _run(self) -> None:
        try:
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
        self._lanes.append(lane := Lane(self._device))
        self._address = lane.address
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

    def _post(self) -> bool:
        while self._submitted:
            transfer = self._submitted.popleft()
            self._waiting.setdefault(transfer._peer, deque()).append(transfer)
        has_posted = False
        # A queue for each peer, so that one which cannot be reached delays no other.
        for peer, queue in list(self._waiting.items()):
            is_gone = self._is_local and _has_exited(peer)
            while queue:
                transfer = queue[0]
                try:
                    if is_gone:
                        raise self._peer_exited(transfer)
                    while transfer._unposted and not transfer.done:
                        if not self._lanes[-1].post(transfer, transfer._unposted[0]):
                            break
                        transfer._unposted.popleft()
                        transfer._in_flight += 1
                        has_posted = True
                except TransportError as error:
                    self._fail(transfer, error)
                if transfer._unposted:
                    break
                queue.popleft()
            if not queue:
                del self._waiting[peer]
        return has_posted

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

    def _peer_exited(self, transfer: Transfer) -> TransportError:
        return TransportError(f"{transfer._what} failed: that process has exited", status=errno.ECONNRESET)

    def _fail(self, transfer: Transfer, failure: TransportError) -> None:
        transfer._failure = transfer._failure or failure
        transfer._unposted.clear()
        self._settle(transfer)

    def _settle(self, transfer: Transfer) -> None:
        """Ends a transfer that has nothing left to do. Its waiter wakes after the release."""
        if transfer._in_flight <= 0 and not transfer._unposted:
            self._transfers.pop(transfer, None)
            hold, transfer._hold = transfer._hold, None
            try:
                if hold is not None:
                    hold.release()
            finally:
                transfer._decide(transfer._failure)

    def _expire(self, now: float) -> None:
        transfers = list(self._transfers)
        peers = {transfer._peer for transfer in transfers} if self._is_local else set()
        gone = set(filter(_has_exited, peers))
        for transfer in transfers:
            if transfer._peer in gone:
                transfer._in_flight = 0  # The peer does the copying, so the buffer is free now.
                self._fail(transfer, self._peer_exited(transfer))
            elif now > transfer._deadline and not transfer._is_decided:
                self._fail(transfer, transfer._timed_out())
                transfer._decide(transfer._failure)
        if self._is_local:
            self._replace_blocked_lane()

    def _replace_blocked_lane(self) -> None:
        """shm completes operations in order, and never answers one with a bad key or a dead peer."""
        if any(transfer._is_decided for transfer, *_ in self._lanes[-1].in_flight.values()):
            self._lanes.append(Lane(self._device))
        for lane in self._lanes[1:-1]:
            if len(self._lanes) > _MAX_LANES or not any(
                each.uses_buffer for each, *_ in lane.in_flight.values()
            ):
                self._lanes.remove(lane)
                lane.close()
                for transfer, *_ in lane.in_flight.values():
                    self._abandon(transfer, transfer._timed_out())

    def _abandon(self, transfer: Transfer, failure: TransportError) -> None:
        """Ends a transfer whose lane is closed."""
        stops_at_close = self._device.provider.partition(";")[0] in _STOP_AT_CLOSE and not self._close_failure
        transfer._failure = transfer._failure or failure
        if transfer._in_flight > 0 and transfer.uses_buffer and not stops_at_close:
            _never_released.append(transfer._hold)
            self._transfers.pop(transfer, None)
            transfer._unposted.clear()
            transfer._decide(transfer._failure)
        else:
            transfer._in_flight = 0
            self._fail(transfer, failure)

    def _shut_down(self) -> None:
        for lane in reversed(self._lanes):
            try:
                lane.close()
            except TransportError as error:
                self._close_failure = error
        self._close_doorbell()
        if not self._close_failure:
            self._let_go.set()
        for transfer in list(self._transfers):
            cancelled = f"{transfer._what} was cancelled: {self._refusal}"
            self._abandon(transfer, TransportError(cancelled, status=errno.ECANCELED))
        self._lanes.clear()
        self._waiting.clear()
        self._submitted.clear()
