"""The thread behind an endpoint.

libfabric moves data only while someone calls it, on the target's side too. A call that races with closing the
endpoint crashes, and a provider can hang for good: shm spins on a lock that a killed peer held.

So one thread alone opens, uses and closes the libfabric endpoint, and serves the peers. Other threads only queue
transfers, wait for them with a time limit, and ask the thread to stop. No call can race with close, no signal
handler runs between two calls, and a provider that hangs takes no caller with it.
"""

import contextlib
import errno
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable

from btl._core.descriptor import Descriptor, lost_error
from btl._core.errors import TransportError
from btl._core.interrupts import RLock
from btl._core.regions import Key
from btl._transports.ofi import abi
from btl._transports.ofi.domain import Domain
from btl._transports.ofi.lane import Lane
from btl._transports.ofi.shared_memory import ExposedKeys, are_exposed, has_exited
from btl._transports.ofi.signals import handlers_confined
from btl._transports.ofi.transfer import TransferState
from btl._transports.ofi.window import Peer

_STOP_SECONDS = 3.0  # How long the thread may take to stop. It is below the default finalize_timeout.
_START_SECONDS = 60.0
_CHECK_SECONDS = 0.01  # How often deadlines and local peers are checked.
_MAX_NAP_SECONDS = 0.001
_BUSY_SECONDS = 100e-6  # A call for progress that uses more processor time than this has served a peer.
_MAX_LANES = 16
# These providers no longer touch a buffer once its endpoint is closed.
_STOP_AT_CLOSE = ("tcp", "net", "sockets", "udp", "verbs")
_ADVICE = "The peer may be gone, or have closed its endpoint or revoked the key."

# Two things are kept alive for good. One is the registration of an abandoned transfer whose peer does the
# copying, which can outlast our endpoint. The other is a lane that failed to close, since the provider may still
# write to its operations' contexts.
_never_released: list[object] = []


def _peer_exited(transfer: TransferState) -> TransportError:
    return transfer.error("failed: that process has exited", errno.ECONNRESET)


def _revoked(transfer: TransferState) -> TransportError:
    return transfer.error(f"failed: its key is not valid. {_ADVICE}", errno.EKEYREVOKED)


def _cancelled(transfer: TransferState, reason: object) -> TransportError:
    return transfer.error(f"was cancelled: {reason}", errno.ECANCELED)


def _becomes_true(flag: Callable[[], bool], seconds: float) -> bool:
    """A `threading.Event` has a lock that Ctrl-C could leave held, so this polls."""
    deadline = time.monotonic() + seconds
    while not flag() and time.monotonic() < deadline:
        time.sleep(0.0005)
    return flag()


class Engine:
    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        self._name = f"this endpoint of {domain.full_name}"
        self._is_local = domain.is_local
        # Guards `_refusal`, `_transfers`, `_users`, additions to `_submitted`, and our descriptors' lifetimes.
        # Nothing is waited for while it is held.
        self._lock = RLock()
        self._refusal: TransportError | None = None  # Why new transfers are refused, once they are.
        self._submitted: deque[TransferState] = deque()
        self._transfers: dict[TransferState, None] = {}  # Every transfer that holds a registration.
        # The transfers that use each key. Counts would go wrong if Ctrl-C cut a `submit` short.
        self._users: dict[Key, set[TransferState]] = {}
        # An eventfd that wakes the thread, if the provider lets it sleep in poll.
        self._doorbell = Descriptor()
        self._nudge = threading.Lock()  # Otherwise the thread naps on this, for at most a millisecond.
        self._exposed: ExposedKeys | None = None  # Only over shm.
        self._has_started = self._are_lanes_closed = False
        self._close_failure: TransportError | None = None
        # These belong to the thread. The first lane has our address.
        self._lanes: list[Lane] = []
        self._outgoing: Lane | None = None
        self._waiting: dict[Peer, deque[TransferState]] = {}
        self._thread = threading.Thread(target=self._run, name=f"btl {domain.full_name}", daemon=True)

    def start(self) -> bytes:
        """Starts the thread, waits for the endpoint to open, and returns its address."""
        try:
            with self._domain.lock:
                self._domain.add_engine(self)
                self._thread.start()
            if not _becomes_true(lambda: self._has_started, _START_SECONDS):
                raise TransportError(f"{self._name} did not open in time", status=errno.ETIMEDOUT)
            self.check_open()
        except BaseException:
            self.stop()
            raise
        return self._address

    @property
    def is_closed(self) -> bool:
        return self._refusal is not None

    def check_open(self) -> None:
        if refusal := self._refusal:
            raise TransportError(str(refusal), status=refusal.status)

    def submit(self, transfer: TransferState) -> None:
        with self._lock:
            self.check_open()
            self._transfers[transfer] = None
            for key in transfer.keys:
                self._users.setdefault(key, set()).add(transfer)
            self._submitted.append(transfer)
            self._wake()

    def has(self, transfer: TransferState) -> bool:
        """Whether it is up to the engine to release the transfer's registration."""
        return transfer in self._transfers or not transfer.uses_buffer

    def uses(self, key: Key) -> bool:
        """Whether the provider may still touch the key's region for a transfer of ours."""
        return key in self._users and (not self._are_lanes_closed or self._close_failure is not None)

    def expose(self, key: Key) -> None:
        with self._lock:
            if self._exposed:
                self._exposed.add(key.remote)

    def withdraw(self, key: Key) -> None:
        """Is called before a key is deregistered."""
        with self._lock:
            if self._exposed:
                self._exposed.discard(key.remote)

    def _is_revoked(self, transfer: TransferState) -> bool:
        """Whether the peer has revoked a key, where the provider would not say so."""
        return self._exposed is not None and not are_exposed(transfer.peer, transfer.remote_keys)

    def _wake(self) -> None:
        if (doorbell := self._doorbell.fileno()) >= 0:
            os.eventfd_write(doorbell, 1)
        else:
            with contextlib.suppress(RuntimeError):  # It was nudged already.
                self._nudge.release()

    def _refuse(self, refusal: TransportError) -> None:
        with self._lock:
            self._refusal = self._refusal or refusal
            self._wake()

    def stop(self) -> None:
        """Fails what is in flight, closes the libfabric endpoint and joins the thread."""
        self._refuse(TransportError(f"{self._name} is closed", status=errno.ENODEV))
        if self._thread is threading.current_thread():
            if not self._are_lanes_closed:
                raise TransportError(f"{self._name} cannot be closed by its thread", status=errno.EDEADLK)
        elif self._thread.ident is not None:
            # The flag decides, since after Ctrl-C in `join` a running thread can count as stopped.
            if not _becomes_true(lambda: self._are_lanes_closed, _STOP_SECONDS):
                raise TransportError(f"{self._name} is stuck inside libfabric", status=errno.EBUSY)
            if self._thread.is_alive():
                self._thread.join(_STOP_SECONDS)
        if self._close_failure:
            raise self._close_failure
        self._domain.remove_engine(self)

    def forget(self) -> None:
        """Becomes closed in a forked child, where the thread does not exist."""
        self._lock, self._are_lanes_closed = RLock(), True
        self._refusal = TransportError(f"{self._name} belongs to the parent process", status=errno.ENODEV)
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        with self._lock:
            self._doorbell.close()
            if self._exposed:
                self._exposed.close()

    def _check_descriptors(self) -> None:
        """A program that closed our descriptor has closed libfabric's too, so the lanes must not be touched again."""
        if self._doorbell.fileno() < 0 and self._doorbell.is_lost:
            raise lost_error(self._name)

    def _run(self) -> None:
        try:
            self.check_open()  # A `stop` that came before the thread had started did not wait for it.
            self._open()
            self._has_started = True
            self._serve()
        except TransportError as error:
            self._refuse(error)
        except BaseException as error:
            self._refuse(TransportError(f"{self._name} failed: {error!r}", status=errno.EIO))
        finally:
            self._has_started = True
            self._shut_down()

    def _open(self) -> None:
        with handlers_confined() if self._is_local else contextlib.nullcontext():
            self._lanes.append(lane := Lane(self._domain))
        self._address = lane.address
        if self._domain.provider == "shm":
            self._exposed = ExposedKeys(lane.address)
        # shm sends on lanes of their own, which can be closed when they block.
        self._outgoing = None if self._is_local else lane
        if lane.wait_descriptor is not None:
            with self._lock:
                self._doorbell = Descriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
            self._poller = select.poll()
            for descriptor in (lane.wait_descriptor, self._doorbell.fileno()):
                self._poller.register(descriptor, select.POLLIN)

    def _serve(self) -> None:
        last_work = last_check = time.monotonic()
        while not self._refusal:
            self._check_descriptors()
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
        if self._lanes[0].wait_descriptor is None:
            self._nudge.acquire(timeout=min(idle_seconds / 8, _MAX_NAP_SECONDS))
        elif self._lanes[0].may_sleep():
            # Connecting goes on by the clock, and shows nothing on the descriptor.
            self._poller.poll(1000 * (_MAX_NAP_SECONDS if self._waiting else _CHECK_SECONDS))
            if (doorbell := self._doorbell.fileno()) >= 0:
                with contextlib.suppress(BlockingIOError):
                    os.eventfd_read(doorbell)

    def _admit(self) -> None:
        """Moves submitted transfers to their peers' queues, unless one of their keys is being revoked."""
        while self._submitted:
            transfer = self._submitted.popleft()
            # `submit` has listed the keys, so an unload is either seen here, or sees them and stops the engine.
            if all(map(self._domain.is_live, transfer.keys)):
                self._waiting.setdefault(transfer.peer, deque()).append(transfer)
            else:
                self._fail(transfer, _cancelled(transfer, "the transport is being unloaded"))

    def _post(self) -> bool:
        """Hands libfabric as many waiting pieces as it takes. Returns whether it took any."""
        self._admit()
        has_posted = False
        # Each peer has its own queue, so that one which cannot be reached delays no other.
        for peer, queue in list(self._waiting.items()):
            is_gone = self._is_local and has_exited(peer)
            while queue:
                transfer = queue[0]
                try:
                    if is_gone and transfer.unposted:
                        raise _peer_exited(transfer)
                    if transfer.unposted and self._is_revoked(transfer):
                        raise _revoked(transfer)
                    if transfer.awaits_late_get():
                        break
                    while transfer.unposted and not transfer.is_done() and self._post_piece(transfer):
                        has_posted = True
                except TransportError as error:
                    self._fail(transfer, error)
                if transfer.unposted:
                    break
                queue.popleft()
            if not queue:
                del self._waiting[peer]
        return has_posted

    def _post_piece(self, transfer: TransferState) -> bool:
        if self._outgoing is None:
            self._outgoing = Lane(self._domain)
            self._lanes.append(self._outgoing)
        assert transfer.unposted
        if is_posted := self._outgoing.post(transfer, transfer.unposted):
            transfer.unposted = next(transfer.later_pieces, None)
            transfer.in_flight += 1
        return is_posted

    def _progress(self) -> bool:
        has_finished = False
        for lane in self._lanes:
            for transfer, status in lane.progress():
                has_finished = True
                transfer.in_flight -= 1
                if status:
                    self._fail(transfer, abi.error_from(f"{transfer.what} failed", status, _ADVICE))
                # A get's key is looked at again, in case it was revoked on the way. A put's is not: its target may
                # have seen the bytes arrive, and rightly let go of them.
                elif not (transfer.is_put or transfer.in_flight) and self._is_revoked(transfer):
                    self._fail(transfer, _revoked(transfer))
                else:
                    self._finish_if_idle(transfer)
        return has_finished

    def _fail(self, transfer: TransferState, failure: TransportError) -> None:
        transfer.failure = transfer.failure or failure
        transfer.unposted, transfer.later_pieces = None, iter(())
        self._finish_if_idle(transfer)

    def _finish_if_idle(self, transfer: TransferState) -> None:
        """Ends a transfer that has nothing left to do. Its waiter wakes after the release."""
        if transfer.in_flight or transfer.unposted or not transfer.uses_buffer:
            return
        hold, transfer.hold = transfer.hold, None
        self._unlist(transfer)
        try:
            hold.release()
        except Exception as error:
            failure = transfer.error(f"cannot release its registration: {error}", errno.EIO)
            transfer.failure = transfer.failure or failure
        transfer.decide()

    def _unlist(self, transfer: TransferState) -> None:
        with self._lock:
            del self._transfers[transfer]
            for key in transfer.keys:
                users = self._users.get(key, set())
                users.discard(transfer)
                if not users:
                    self._users.pop(key, None)

    def _expire(self, now: float) -> None:
        """Fails the transfers that are past their deadline, or whose local peer has exited."""
        running = [transfer for transfer in list(self._transfers) if not transfer.is_decided]
        gone = set(filter(has_exited, {transfer.peer for transfer in running})) if self._is_local else set()
        if gone:
            self._progress()  # A peer may have finished its part just before it exited.
        ended = [
            each for each in running if not each.is_decided and (each.peer in gone or now > each.deadline)
        ]
        for transfer in ended:
            self._fail(transfer, _peer_exited(transfer) if transfer.peer in gone else transfer.timed_out())
        if self._is_local:
            # shm completes operations in order, and never answers one with a bad key or a dead peer.
            if self._outgoing and not self._outgoing.transfers().isdisjoint(ended):
                self._outgoing = None
            self._close_spent_lanes()
        for transfer in ended:
            transfer.decide()

    def _close_spent_lanes(self) -> None:
        for lane in self._lanes[1:]:
            if lane is not self._outgoing and (
                len(self._lanes) > _MAX_LANES or not lane.is_needed_by_a_peer()
            ):
                lane.close()
                self._lanes.remove(lane)
                for transfer, *_ in lane.in_flight.values():
                    self._abandon(transfer, 1, _cancelled(transfer, "an earlier one blocked it"))

    def _abandon(self, transfer: TransferState, operations: int, failure: TransportError) -> None:
        """Fails a transfer that had this many operations on a lane that is now closed.

        Its registration is released only if those operations are sure to have stopped.
        """
        have_stopped = self._domain.core_provider in _STOP_AT_CLOSE or (
            self._is_local and has_exited(transfer.peer)
        )
        if have_stopped and not self._close_failure:
            transfer.in_flight -= operations
        self._fail(transfer, failure)
        transfer.decide()

    def _shut_down(self) -> None:
        for lane in reversed(self._lanes):
            try:
                self._check_descriptors()
                lane.close()
            except TransportError as error:
                self._close_failure = error
                _never_released.append(lane)
        self._are_lanes_closed = True
        self._close_descriptors()
        for transfer in list(self._transfers):
            self._abandon(transfer, transfer.in_flight, _cancelled(transfer, self._refusal))
        _never_released.extend(transfer.hold for transfer in self._transfers)
        self._lanes, self._outgoing = [], None
        self._waiting.clear()
        self._submitted.clear()
