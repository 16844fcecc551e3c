"""The uring transport's register and deregister, compiled. btl has no compiler, so mpool lends it these.

They work on btl's `SlotTable`, and need no lock: a thread claims an empty slot with one atomic operation.
"""

import ctypes
import errno
from fcntl import F_GETSIG

from btl._spi import DESCRIPTOR_MARK, RING_SLOTS
from leakcheck._spi import I32, I64, Struct, layout
from mpool._kernels.cache.device_calls import DeviceKey, DeviceRequest
from mpool._kernels.compiler.decorators import CInt, builtin, entry_point, inlined, kernel
from mpool._kernels.compiler.intrinsics import (
    address_of,
    atomic_add,
    atomic_load,
    compare_exchange,
    load,
    scratch,
    store_release,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import append_int, last_errno
from mpool._native.layout import IntList, RingSlots

IO_URING_REGISTER, BUFFERS_UPDATE = 427, 16  # The same on every architecture.
CLAIMED = -1  # In place of a handle, while a slot is being filled or emptied.
HEADER_BYTES = ctypes.sizeof(RingSlots)
UPDATE_BYTES = 32


@layout
class SlotUpdate(Struct):
    """io_uring_rsrc_update2, and then the iovec that its `data` points to."""

    offset: I32
    reserved: I32
    data: I64
    tags: I64
    count: I32
    also_reserved: I32
    address: I64
    nbytes: I64


@inlined
def handle_word(slots: RingSlots, slot: int) -> int:
    return address_of(slots) + HEADER_BYTES + 8 * slot


@kernel
def set_slot(slots: RingSlots, slot: int, address: int, nbytes: int) -> int:
    """Returns 0 or a negative errno. The program may have closed our descriptor, and opened a ring of its own."""
    fd = atomic_load(slots.descriptor)
    if fd < 0 or c.fcntl(fd, F_GETSIG) != DESCRIPTOR_MARK:
        return -errno.EBADF
    update = scratch(SlotUpdate)
    update.offset = slot
    update.data = update.address_of_address
    update.count = 1
    update.address = address
    update.nbytes = nbytes
    if c.syscall(IO_URING_REGISTER, fd, BUFFERS_UPDATE, address_of(update), UPDATE_BYTES) < 0:
        return -last_errno()
    return 0


@kernel
def claim_slot(slots: RingSlots) -> int:
    """Returns -1 if all are in use."""
    first = slots.first_to_try
    for step in range(RING_SLOTS):
        slot = (first + step) & (RING_SLOTS - 1)
        if load(handle_word(slots, slot)) == 0 and compare_exchange(handle_word(slots, slot), 0, CLAIMED):
            slots.first_to_try = slot
            return slot
    return -1


@entry_point
def ring_register(slots: RingSlots, request: DeviceRequest, key: DeviceKey) -> CInt:
    slot = claim_slot(slots)
    if slot < 0:
        return -errno.ENOSPC
    status = set_slot(slots, slot, request.address, request.nbytes)
    key.local = slot
    key.handle = atomic_add(slots.address_of_last_handle, 1) + 1 if status == 0 else 0
    store_release(handle_word(slots, slot), key.handle)
    return status


@entry_point
def ring_deregister(slots: RingSlots, key: DeviceKey) -> CInt:
    is_slot = 0 <= key.local < RING_SLOTS and key.handle > 0
    if not (is_slot and compare_exchange(handle_word(slots, key.local), key.handle, CLAIMED)):
        return -errno.EINVAL
    status = set_slot(slots, key.local, 0, 0)
    store_release(handle_word(slots, key.local), 0 if status == 0 else key.handle)
    slots.first_to_try = key.local
    return status


@builtin
def fill_ring_slot(slots: RingSlots, address: int, nbytes: int, made: IntList) -> int:
    """`SlotTable.fill`."""
    request, key = scratch(DeviceRequest), scratch(DeviceKey)
    request.address = address
    request.nbytes = nbytes
    thread = c.PyEval_SaveThread()
    status = ring_register(slots, request, key)
    c.PyEval_RestoreThread(thread)
    if status == 0:
        append_int(made, key.local)
        append_int(made, key.handle)
    return -status


@builtin
def empty_ring_slot(slots: RingSlots, slot: int, handle: int) -> int:
    """`SlotTable.empty`."""
    key = scratch(DeviceKey)
    key.local = slot
    key.handle = handle
    thread = c.PyEval_SaveThread()
    status = ring_deregister(slots, key)
    c.PyEval_RestoreThread(thread)
    return -status
