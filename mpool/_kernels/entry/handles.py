"""Making and ending Registration and Block objects, each in one step that no signal can split."""

from leakcheck._spi import ADDRESS_READ, VIEWED
from mpool._kernels.cache.regions import add_hold
from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import builtin, entry_point, inlined
from mpool._kernels.compiler.intrinsics import address_of, at, bindings
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import append_int, lock, new_reference, record_at, unlock
from mpool._kernels.core.bits import has_any
from mpool._kernels.core.callbacks import call_aside
from mpool._kernels.core.polls import poll_at_next_call
from mpool._kernels.core.records import is_held, set_handle
from mpool._kernels.core.tickets import hold_in, hold_of, index_of, record_of, region_of, slot_of
from mpool._kernels.heap.blocks import allocate, end_block, poison_block, recycle_block
from mpool._kernels.heap.spans import chunk_of_record
from mpool._native import layout
from mpool._native.layout import Cache, HandleFields, HandleObject, Heap, IntList, Object, Ticket


@inlined
def bind(handle: HandleFields, table: int, ticket: Ticket) -> None:
    record = record_of(ticket)
    require(handle.ticket == 0 and handle.parent != 0, "a handle has a parent, and gets one record")
    handle.table = table
    handle.ticket = ticket
    handle.address = record.address
    handle.nbytes = record.nbytes
    handle.site = record.site
    set_handle(slot_of(ticket), Object(address_of(handle)))


@builtin
def add_record_flags(ticket: Ticket, flags: int) -> None:
    """For a registration, if it is still held."""
    lock()
    if is_held(ticket):
        record_of(ticket).state |= flags
    unlock()


@builtin
def hold_again(value: Object, holds: IntList) -> None:
    """Takes one more hold on each region of a registration, if it is held."""
    handle = at(HandleFields, value)
    cache = at(Cache, handle.table)
    if handle.ticket == 0 or not cache.open:
        return
    link = hold_of(handle.ticket)
    for position in range(c.PyList_Size(handle.parts) if link == 0 else 1):
        hold = link or hold_in(handle.parts, position)
        lock()
        is_intact = region_of(hold).cache == cache.number
        hold = (
            add_hold(cache, index_of(hold), handle.address, handle.address + handle.nbytes)
            if is_intact
            else 0
        )
        unlock()
        if hold != 0:
            append_int(holds, int(hold))


@builtin
def read_address(value: HandleObject) -> int:
    """A block's address, for the program: from now on C may hold it."""
    handle = at(HandleFields, value)
    if handle.ticket != 0 and at(Heap, handle.table).open:
        record_of(handle.ticket).state |= ADDRESS_READ
    return handle.address


@builtin
def bind_block(
    value: HandleObject,
    arena: Object,
    heap: Heap,
    nbytes: int,
    alignment: int,
    red_zone: int,
    flags: int,
    site: int,
    label: int,
) -> Ticket:
    """Allocates memory for a new Block or AutomaticBlock. Returns its ticket, or why there is none."""
    ticket = allocate(heap, nbytes, alignment, red_zone, flags, site) if heap.open else 0
    if ticket > 0:
        handle, index = at(HandleFields, value), slot_of(ticket)
        handle.parent = new_reference(arena)
        bind(handle, address_of(heap), ticket)
        record_at(index).label = label
        if has_any(
            flags, layout.AUTOMATIC_BLOCK
        ):  # Only its views may keep it alive, and it keeps their memory.
            set_handle(index, bindings().none)
            handle.parts = new_reference(chunk_of_record(index).mapping)
            handle.flags = label
        if heap.is_recorded:
            call_aside(bindings().observe_alloc, value, alignment, False)
    return ticket


@builtin
def free_block(value: HandleObject, site: int, poison: int) -> int:
    """Returns 0 if it was freed already, or its heap is closed. With leases, the last of them recycles it."""
    handle = at(HandleFields, value)
    heap = at(Heap, handle.table)
    if handle.ticket == 0 or not heap.open:
        return 0
    index = slot_of(handle.ticket)
    handle.ticket = 0
    handle.end_site = site
    is_reused = (handle.leases | heap.fence_at | heap.checking) == 0
    end_block(heap, index, site, is_reused)
    if handle.leases == 0 and not is_reused:
        recycle_block(heap, index)
    elif handle.leases != 0:
        handle.freed_record = index
        if handle.leases >= layout.VIEW_LEASE:
            record_at(index).state |= VIEWED
        if poison and heap.fence_at == 0:  # Otherwise the GPU may be reading it.
            poison_block(heap, index)
    if heap.is_recorded:
        call_aside(bindings().observe_end, value, 0, False)
    return 1


@builtin
def begin_lease(lease: HandleObject, block: HandleObject) -> None:
    at(HandleFields, lease).parent = new_reference(block)
    at(HandleFields, lease).table = at(HandleFields, block).table
    at(HandleFields, lease).address = at(HandleFields, block).address
    at(HandleFields, lease).nbytes = at(HandleFields, block).nbytes
    at(HandleFields, block).leases += at(HandleFields, lease).leases


@builtin
def new_lease(block: Object, share: int) -> Object:
    """A lease on a live block of an open heap, or else None."""
    handle = at(HandleFields, block)
    lease = c.PyType_GenericAlloc(bindings().lease_type, 0)
    if lease == 0:
        return 0
    if handle.ticket == 0 or not at(Heap, handle.table).open:
        c.Py_DecRef(lease)
        return new_reference(bindings().none)
    at(HandleFields, lease).parts = new_reference(chunk_of_record(slot_of(handle.ticket)).mapping)
    at(HandleFields, lease).leases = share
    begin_lease(lease, block)
    return lease


@inlined
def leave_work_to_next_call(heap: Heap) -> None:
    """A finalizer calls no device. The next call may be to another heap, since this one may be closed."""
    if heap.open and heap.has_work:
        poll_at_next_call(heap.arena)


@entry_point
def end_lease(lease: Object, arguments: int, count: int, names: Object) -> Object:
    """A lease's `__del__`."""
    handle = at(HandleFields, at(HandleFields, lease).parent)
    if address_of(handle) != 0:
        require(handle.leases > 0, "a block's count of leases never falls below zero")
        handle.leases -= at(HandleFields, lease).leases
        if handle.leases < layout.VIEW_LEASE and handle.freed_record != 0 and at(Heap, handle.table).open:
            record_at(handle.freed_record).state &= ~VIEWED
            if handle.leases == 0:
                recycle_block(at(Heap, handle.table), handle.freed_record)
                leave_work_to_next_call(at(Heap, handle.table))
        if handle.leases == 0:
            handle.freed_record = 0
    return new_reference(bindings().none)
