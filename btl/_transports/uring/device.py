"""The uring device: it gives each region a slot in a ring's buffer table, and moves data through the slots.

Any thread may start a transfer, but all completions arrive on one queue. So each transfer has a ticket, and
whichever thread reads the queue files every result under its ticket. The lock is never held while a thread waits.
A transfer whose caller is interrupted is cancelled, since the kernel would otherwise still write to the buffer.
"""

import errno
import itertools
import operator
import select
import time
from array import array
from collections.abc import Iterable

from btl._core.descriptor import lost_error
from btl._core.device_state import DeviceState
from btl._core.errors import ExhaustedError, TransportError, closed_error, describe_memlock_limit, from_errno
from btl._core.interrupts import RLock
from btl._core.native_calls import NativeCalls
from btl._core.regions import Key, Request, check_range
from btl._transports.common.shipped import ShippedDevice, SingleDeviceComponent
from btl._transports.uring.ring import MAX_SLOT_BYTES, READ_FIXED, RING_SLOTS, WRITE_FIXED, Ring
from btl._transports.uring.slots import SlotTable

_NAME = "uring:0"
_CANCEL_SECONDS = 1.0
# Another thread can reap a waiter's completion just before it sleeps, so it never sleeps for long.
_POLL_MILLISECONDS = 10

_tickets = itertools.count(1)


class UringDevice(ShippedDevice[DeviceState]):
    """A key's `local` is its slot (an entry's `buf_index`); its `handle` differs each time a slot is reused."""

    max_region_bytes = MAX_SLOT_BYTES
    max_regions = RING_SLOTS
    threading = "concurrent"
    needs_writable = True
    _charges_the_user = True

    def __init__(self) -> None:
        # Guards everything below, and is never held while a transfer waits. It is re-entrant, because
        # garbage collection or a signal handler may deregister in the middle of a transfer.
        self._lock = RLock()
        self._ring = Ring()
        self._results: dict[int, int | None] = {}  # By ticket; None while the transfer is in flight.
        self._is_submitting = False
        super().__init__(DeviceState(_NAME))
        try:
            self._ring.open()
            self._slots = SlotTable(self._ring)
        except BaseException:
            self._ring.close()
            raise

    def fileno(self) -> int:
        """The ring's descriptor. /proc/self/fdinfo lists its slots."""
        if self._state.is_closed:
            raise closed_error(_NAME)
        with self._lock:
            fd = self._ring.descriptor.fileno()
            self._check_not_lost()
        return fd

    def _is_lost(self) -> bool:
        """Whether the ring's descriptor was found closed. If so, this ends the ring, which drops all its pins."""
        if self._ring.descriptor.fileno(check_inode=False) < 0 and self._ring.descriptor.is_lost:
            self._ring.close()  # Its mapped queues would keep it alive.
        return self._ring.descriptor.is_lost

    def _check_not_lost(self) -> None:
        if self._is_lost():
            raise lost_error(_NAME)

    def register(self, request: Request) -> Key:
        address, nbytes, _, _ = request
        check_range(address, nbytes)
        made = array("Q", [0, 0, 0])
        try:
            with self._lock:
                if (
                    failure := errno.EBADF
                    if self._state.is_closed
                    else self._slots.fill(address, nbytes, made)
                ):
                    raise self._register_error(request, failure)
            return Key(*made)
        except BaseException:
            with self._lock:
                if made[2] and not self._state.is_closed and self._slots.empty(made[0], made[2]):
                    self._slots.forget(made[0])
            raise

    def _register_error(self, request: Request, number: int) -> TransportError:
        if self._state.is_closed:
            return closed_error(_NAME)
        with self._lock:
            if self._is_lost():
                return lost_error(_NAME)
        if number == errno.ENOSPC:
            return ExhaustedError(f"{_NAME} has all {RING_SLOTS} slots in use", status=number)
        advice = ""
        if number == errno.ENOMEM:
            advice = (
                f"{describe_memlock_limit()} for all of this user's processes. Raise it with `ulimit -l`."
            )
        elif request.nbytes > MAX_SLOT_BYTES:
            advice = "One region holds at most 1 GiB."
        elif number in (errno.EFAULT, errno.EOPNOTSUPP):
            advice = "io_uring pins only mapped, writable memory that is not a shared mapping of a disk file."
            advice += " The transport mlock takes any."
        return from_errno(
            f"{_NAME} cannot pin {request.nbytes} bytes at {request.address:#x}", number, advice
        )

    def deregister(self, key: Key) -> None:
        with self._lock:
            self._finish_deregister(key, self._slots.empty(self._slot_of(key), key.handle))

    def _finish_deregister(self, key: Key, failure: int) -> None:
        with self._lock:
            if failure and not self._is_lost():
                raise from_errno(f"{_NAME} cannot empty slot {key.local}", failure)
            if failure:
                self._slots.forget(key.local)

    def _resume_deregister(self, key: Key) -> None:
        """Finishes a deregister that was interrupted, however far it got."""
        with self._lock:
            if self._slots.holds(key.local, key.handle):
                self.deregister(key)

    def _native_calls(self) -> NativeCalls:
        return NativeCalls(self._slots.functions, self._register_error, self._finish_deregister, *_METHODS)

    def _slot_of(self, key: Key) -> int:
        if self._state.is_closed:
            raise closed_error(_NAME)
        if not (isinstance(key, Key) and key.remote == 0 and self._slots.holds(key.local, key.handle)):
            raise TransportError(f"{key!r} is not registered with {_NAME}", status=errno.EINVAL)
        return key.local

    def read_fixed(self, fd: int, address: int, nbytes: int, key: Key, *, offset: int = 0) -> int:
        """Read from `fd` into the pages that `key` pinned. Returns the count, which may be short."""
        return self._transfer(READ_FIXED, fd, address, nbytes, key, offset)

    def write_fixed(self, fd: int, address: int, nbytes: int, key: Key, *, offset: int = 0) -> int:
        """Write the pages that `key` pinned to `fd`. Returns the count, which may be short."""
        return self._transfer(WRITE_FIXED, fd, address, nbytes, key, offset)

    def _transfer(self, opcode: int, fd: int, address: int, nbytes: int, key: Key, offset: int) -> int:
        fd, address, nbytes, offset = map(operator.index, (fd, address, nbytes, offset))
        check_range(address, nbytes)
        if nbytes > MAX_SLOT_BYTES:
            raise ValueError(f"{nbytes} bytes is more than the 1 GiB that one key can cover")
        if not 0 <= fd < (1 << 31):
            raise ValueError(f"{fd} is not a file descriptor")
        if not -1 <= offset < (1 << 63):
            raise ValueError(
                f"offset must be a position in the file, or -1 for the current one, not {offset}"
            )
        ticket = next(_tickets)
        try:
            with self._lock:
                self._submit(opcode, fd, offset % (1 << 64), address, nbytes, ticket, self._slot_of(key))
            while (result := self._result_of(ticket)) is None:
                self._sleep()
        except BaseException as error:
            # Left running, a read would land in memory that the caller believes is its own again.
            self._cancel([ticket])
            if self._state.is_closed and isinstance(
                error, ValueError
            ):  # A signal handler unmapped the queues.
                raise closed_error(_NAME) from None
            raise
        finally:
            self._results.pop(ticket, None)
        if result >= 0:
            return result
        if self._state.is_closed:
            raise closed_error(_NAME)
        with self._lock:
            self._check_not_lost()
        verb = "read" if opcode == READ_FIXED else "write"
        advice = "The range must lie inside the key's region." if result == -errno.EFAULT else ""
        raise from_errno(f"{_NAME} cannot {verb} {nbytes} bytes at {address:#x} on fd {fd}", -result, advice)

    def _submit(
        self, opcode: int, fd: int, offset: int, address: int, nbytes: int, ticket: int, slot: int
    ) -> None:
        if self._is_submitting:
            # The ring has one entry: this transfer would run twice, and the one that it interrupted never.
            raise TransportError(
                f"{_NAME} cannot start a transfer from a signal handler or finalizer that interrupted the "
                "start of another",
                status=errno.EDEADLK,
            )
        if self._ring.descriptor.fileno(check_inode=False) < 0:
            self._check_not_lost()
        try:
            self._is_submitting = True
            self._results[ticket] = None
            if failure := self._ring.submit(opcode, fd, offset, address, nbytes, ticket, slot):
                self._results[ticket] = -failure
        finally:
            self._is_submitting = False

    def _result_of(self, ticket: int) -> int | None:
        with self._lock:
            if is_open := self._ring.descriptor.fileno(check_inode=False) >= 0:
                self._ring.reap(self._results)
            result = self._results.get(ticket, -errno.ECANCELED)
            return -errno.ECANCELED if result is None and not is_open else result

    def _sleep(self) -> None:
        if (fd := self._ring.descriptor.fileno()) >= 0:
            poller = select.poll()
            poller.register(fd, select.POLLIN)
            poller.poll(_POLL_MILLISECONDS)

    def _cancel(self, tickets: Iterable[int]) -> None:
        with self._lock:
            running = [ticket for ticket in tickets if self._results.get(ticket, 0) is None]
            for ticket in running:
                if self._result_of(ticket) is None:
                    self._ring.cancel(ticket)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while any(self._result_of(ticket) is None for ticket in running) and time.monotonic() < deadline:
            self._sleep()

    def close(self) -> None:
        with self._lock:
            self._state.is_closed = True
        try:
            self._cancel(list(self._results))
        finally:
            with self._lock:
                self._ring.unpin_all()
                self._ring.close()

    def _forget(self) -> None:
        # A child shares its parent's table, so an ordinary close would unpin the parent's regions.
        self._lock = RLock()
        self._state.is_closed = True
        self._ring.close()


_METHODS = UringDevice.register, UringDevice.deregister  # As they were before any program could wrap them.


class UringComponent(SingleDeviceComponent):
    name = "uring"
    _device_class = UringDevice
