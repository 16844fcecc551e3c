"""One libfabric endpoint, with its address vector and completion queue. Only an engine's thread touches it."""

import contextlib
import ctypes
import errno
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from .._errors import TransportError
from . import abi, shared_memory
from .device import OfiDevice
from .transfer import Piece, Transfer
from .window import MAX_ADDRESS_BYTES, Peer

_BATCH = 64


class Lane:
    def __init__(self, device: OfiDevice) -> None:
        self._name = f"an endpoint of {device._full_name}"
        self._opened: list[int] = []
        self._peers: dict[Peer, int] = {}
        self._connected: set[Peer] = set()
        self._is_local = device._is_local
        self._completed = (c_void_p * _BATCH)()
        # By the address of its context, which the provider may write to until the operation completes.
        self.in_flight: dict[int, tuple[Transfer, abi.fi_msg_rma, abi.fi_context2]] = {}
        self.wait_descriptor: int | None = None
        try:
            self._open(device)
        except BaseException:
            self.close()
            raise

    def _create(self, create: Any, domain: int, attributes: object) -> int:
        created = c_void_p()
        abi.check(create(domain, attributes, created, None), f"{self._name} cannot be opened")
        self._opened.append(created.value or 0)
        return self._opened[-1]

    def _open_queue(self, device: OfiDevice, create: Any) -> int:
        attributes = abi.fi_cq_attr(format=abi.FI_CQ_FORMAT_CONTEXT, wait_obj=abi.FI_WAIT_NONE)
        if device.fabric and not self._is_local:
            try:
                attributes.wait_obj, descriptor = abi.FI_WAIT_FD, c_int()
                queue = self._create(create, device.domain, ctypes.byref(attributes))
            except TransportError:
                attributes.wait_obj = abi.FI_WAIT_NONE
            else:
                if not abi.operations(queue).control(queue, abi.FI_GETWAIT, ctypes.byref(descriptor)):
                    self.wait_descriptor, self._fabric = descriptor.value, device.fabric
                    self._try_wait = abi.fid_fabric.from_address(device.fabric).ops.contents.trywait
                return queue
        return self._create(create, device.domain, ctypes.byref(attributes))

    def _open(self, device: OfiDevice) -> None:
        calls = abi.fid_domain.from_address(device.domain).ops.contents
        self._vector = self._create(calls.av_open, device.domain, ctypes.byref(abi.fi_av_attr()))
        self._queue = self._open_queue(device, calls.cq_open)
        self._endpoint = endpoint = self._create(calls.endpoint, device.domain, device.info)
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

    def _number_of(self, transfer: Transfer) -> int:
        if (peer := transfer._peer) not in self._peers:
            # Padded: the provider takes no length, and reads as much as an address of its own would have.
            address, number = ctypes.create_string_buffer(peer.address, 2 * MAX_ADDRESS_BYTES), c_uint64()
            insert = abi.fid_av.from_address(self._vector).ops.contents.insert
            if (status := insert(self._vector, address, 1, number, 0, None)) != 1:
                what = f"{transfer._what} cannot use the peer's address"
                raise abi.error_from(what, status or errno.EADDRNOTAVAIL)
            self._peers[peer] = number.value
        return self._peers[peer]

    def post(self, transfer: Transfer, piece: Piece) -> bool:
        """False if the provider is busy or still connecting, so that it must be asked again."""
        context = abi.fi_context2()
        message = abi.fi_msg_rma(
            msg_iov=ctypes.pointer(abi.iovec(piece.address, piece.remote.nbytes)),
            desc=ctypes.pointer(c_void_p(piece.key.local)),
            iov_count=1,
            addr=self._number_of(transfer),
            rma_iov=ctypes.pointer(abi.fi_rma_iov(*piece.remote)),
            rma_iov_count=1,
            context=ctypes.addressof(context),
        )
        if transfer._is_put:
            # Otherwise a put completes once it is sent, and a refused one looks like a success.
            status = self._write(self._endpoint, message, abi.FI_COMPLETION | abi.FI_DELIVERY_COMPLETE)
        else:
            status = self._read(self._endpoint, message, abi.FI_COMPLETION)
        if status == -errno.EAGAIN:
            return False
        abi.check(status, f"{transfer._what} cannot start")
        self._connected.add(transfer._peer)
        self.in_flight[ctypes.addressof(context)] = (transfer, message, context)
        return True

    def progress(self) -> Iterator[tuple[Transfer, int]]:
        """Serves the peers, and gives each finished operation's transfer and status."""
        count = self._queue_calls.read(self._queue, self._completed, _BATCH)
        if count == -errno.EAGAIN:
            return
        if count == -abi.FI_EAVAIL:
            entry = abi.fi_cq_err_entry()
            was_read = self._queue_calls.readerr(self._queue, entry, 0) > 0
            finished = [(entry.op_context, entry.err or errno.EIO)] * was_read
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

    def transfers(self) -> set[Transfer]:
        return {transfer for transfer, *_ in self.in_flight.values()}

    def _awaits_an_answer(self) -> bool:
        return self._is_local and any(map(shared_memory.is_listening, self._peers.keys() - self._connected))

    def is_needed_by_a_peer(self) -> bool:
        """For shm: whether a live peer may yet act on something that it was sent from here."""
        peers = {transfer._peer for transfer in self.transfers()}
        return self._awaits_an_answer() or not all(map(shared_memory.has_exited, peers))

    def close(self) -> None:
        with shared_memory.file_kept(self.address) if self._awaits_an_answer() else contextlib.nullcontext():
            while self._opened:
                abi.close(self._opened.pop(), self._name)
