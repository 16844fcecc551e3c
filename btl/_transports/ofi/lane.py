"""A lane is one libfabric endpoint, with its address vector and completion queue.

Only an engine's thread touches it.
"""

import contextlib
import ctypes
import errno
import time
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from btl._core.errors import TransportError
from btl._transports.ofi import abi, connections, shared_memory
from btl._transports.ofi.domain import Domain
from btl._transports.ofi.transfer import Piece, TransferState
from btl._transports.ofi.window import MAX_ADDRESS_BYTES, Peer

_BATCH = 64
_END_GETS_SECONDS = 2.0  # This is below the time that the engine's thread has to stop.


class Lane:
    def __init__(self, domain: Domain) -> None:
        domain.check_open()
        self._domain, self._fabric = domain.fid_domain.value or 0, domain.fid_fabric.value or 0
        self._name = f"an endpoint of {domain.full_name}"
        self._opened: list[int] = []
        self._peers: dict[Peer, int] = {}
        self._connected: set[Peer] = set()
        self._is_local = domain.is_local
        self._must_end_gets = connections.crashes_on_closing_a_get(domain.core_provider)
        self._epoll: int | None = None
        self._completed = (c_void_p * _BATCH)()
        # Each operation is kept under the address of its context, which the provider may write to until it ends.
        self.in_flight: dict[int, tuple[TransferState, abi.fi_msg_rma, abi.fi_context2]] = {}
        self.wait_descriptor: int | None = None
        try:
            self._open(domain.info)
        except BaseException:
            self.close()
            raise

    def _create(self, create: Any, attributes: object) -> int:
        created = c_void_p()
        abi.check(create(self._domain, attributes, created, None), f"{self._name} cannot be opened")
        self._opened.append(created.value or 0)
        return self._opened[-1]

    def _open_queue(self, create: Any) -> int:
        attributes = abi.fi_cq_attr(format=abi.FI_CQ_FORMAT_CONTEXT, wait_obj=abi.FI_WAIT_NONE)
        if (self._fabric or self._must_end_gets) and not self._is_local:
            try:
                attributes.wait_obj, descriptor = abi.FI_WAIT_FD, c_int()
                queue = self._create(create, ctypes.byref(attributes))
            except TransportError:
                attributes.wait_obj = abi.FI_WAIT_NONE
            else:
                if not abi.operations(queue).control(queue, abi.FI_GETWAIT, ctypes.byref(descriptor)):
                    self._epoll = descriptor.value
                if self._fabric:
                    self.wait_descriptor = self._epoll
                    self._try_wait = abi.fid_fabric.from_address(self._fabric).ops.contents.trywait
                return queue
        return self._create(create, ctypes.byref(attributes))

    def _open(self, info: int) -> None:
        calls = abi.fid_domain.from_address(self._domain).ops.contents
        self._vector = self._create(calls.av_open, ctypes.byref(abi.fi_av_attr()))
        self._queue = self._open_queue(calls.cq_open)
        self._endpoint = endpoint = self._create(calls.endpoint, info)
        common, failed = abi.operations(endpoint), f"{self._name} cannot be enabled"
        abi.check(common.bind(endpoint, self._vector, 0), failed)
        abi.check(common.bind(endpoint, self._queue, abi.FI_SEND | abi.FI_RECV), failed)
        abi.check(common.control(endpoint, abi.FI_ENABLE, None), failed)
        tables = abi.fid_ep.from_address(endpoint)
        address, size = ctypes.create_string_buffer(MAX_ADDRESS_BYTES), c_size_t(MAX_ADDRESS_BYTES)
        abi.check(tables.cm.contents.getname(endpoint, address, size), failed)
        self.address = address.raw[: size.value]
        self._write, self._read = tables.rma.contents.writemsg, tables.rma.contents.readmsg
        self._queue_calls = abi.fid_cq.from_address(self._queue).ops.contents

    def _number_of(self, transfer: TransferState) -> int:
        """Return the peer's `fi_addr_t`, adding the peer to the address vector at first use."""
        if (peer := transfer.peer) not in self._peers:
            # The address is padded, since the provider takes no length and reads as much as its own would have.
            address, number = ctypes.create_string_buffer(peer.address, 2 * MAX_ADDRESS_BYTES), c_uint64()
            insert = abi.fid_av.from_address(self._vector).ops.contents.insert
            if (status := insert(self._vector, address, 1, number, 0, None)) != 1:
                what = f"{transfer.what} cannot use the peer's address"
                raise abi.error_from(what, status or errno.EADDRNOTAVAIL)
            self._peers[peer] = number.value
        return self._peers[peer]

    def post(self, transfer: TransferState, piece: Piece) -> bool:
        """Starts one operation. Returns False if the provider is busy or connecting, and must be asked again."""
        (address, segment, remote_address, remote_key, nbytes), context = piece, abi.fi_context2()
        message = abi.fi_msg_rma(
            msg_iov=ctypes.pointer(abi.iovec(address, nbytes)),
            desc=ctypes.pointer(c_void_p(segment.key.local)),
            iov_count=1,
            addr=self._number_of(transfer),
            rma_iov=ctypes.pointer(abi.fi_rma_iov(remote_address, nbytes, remote_key)),
            rma_iov_count=1,
            context=ctypes.addressof(context),
        )
        if transfer.is_put:
            # Otherwise a put completes once it is sent, and a refused one looks like a success.
            status = self._write(self._endpoint, message, abi.FI_COMPLETION | abi.FI_DELIVERY_COMPLETE)
        else:
            status = self._read(self._endpoint, message, abi.FI_COMPLETION)
        if status == -errno.EAGAIN:
            return False
        abi.check(status, f"{transfer.what} cannot start")
        self._connected.add(transfer.peer)
        self.in_flight[ctypes.addressof(context)] = (transfer, message, context)
        return True

    def progress(self) -> Iterator[tuple[TransferState, int]]:
        """Serves the peers, and gives each finished operation's transfer and status."""
        count = self._queue_calls.read(self._queue, self._completed, _BATCH)
        if count == -errno.EAGAIN:
            return
        if count == -abi.FI_EAVAIL:
            entry = abi.fi_cq_err_entry()
            was_read = self._queue_calls.readerr(self._queue, entry, 0) > 0
            finished = [(entry.op_context, entry.err or errno.EIO)] if was_read else []
        elif count < 0:
            raise abi.error_from(f"{self._name} failed", count)
        else:
            finished = [(context, 0) for context in self._completed[:count]]
        for context, status in finished:
            # An error that a peer's operation caused has no context of ours.
            if operation := self.in_flight.pop(context, None):
                yield operation[0], status

    def may_sleep(self) -> bool:
        """Whether `wait_descriptor` will show the next event."""
        return not self._try_wait(self._fabric, c_void_p(self._queue), 1)

    def transfers(self) -> set[TransferState]:
        return {transfer for transfer, *_ in self.in_flight.values()}

    def _awaits_an_answer(self) -> bool:
        return self._is_local and any(map(shared_memory.is_listening, self._peers.keys() - self._connected))

    def is_needed_by_a_peer(self) -> bool:
        """Whether a live shm peer may yet act on something that it was sent from here."""
        peers = {transfer.peer for transfer in self.transfers()}
        return self._awaits_an_answer() or not all(map(shared_memory.has_exited, peers))

    def _has_gets(self) -> bool:
        return any(not transfer.is_put for transfer, *_ in self.in_flight.values())

    def _end_gets(self) -> None:
        """Makes the gets in flight fail. The caller cancels their transfers, so the results are dropped."""
        if self._epoll is not None:
            connections.break_connections(self._epoll)
        deadline = time.monotonic() + _END_GETS_SECONDS
        while self._has_gets():
            if not list(self.progress()) and time.monotonic() > deadline:
                raise TransportError(
                    f"{self._name} stays open, since libfabric before 1.18 can crash if it is closed during a get",
                    status=errno.EBUSY,
                )

    def close(self) -> None:
        if self._must_end_gets and self._has_gets():
            self._end_gets()
        with shared_memory.file_kept(self.address) if self._awaits_an_answer() else contextlib.nullcontext():
            while self._opened:
                abi.close(self._opened.pop(), self._name)
