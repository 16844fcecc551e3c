"""Writing mpool's table of records in the ledger. The lock is held, except in builtins."""

from typing import Annotated

from leakcheck._spi import (
    FREED_BLOCK,
    GENERATION_MASK,
    GENERATION_SHIFT,
    GROUPS,
    GROUPS_OFFSET,
    KIND_MASK,
    REGISTRATION,
    RUN_SLOTS,
)
from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import bindings, store, store_release, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import (
    append_int,
    lock,
    new_reference,
    record_at,
    records_header,
    require_lock,
    unlock,
)
from mpool._kernels.core.bits import has_any
from mpool._kernels.core.holders import flag_new_holder, next_holder, unindex_holder
from mpool._kernels.core.tickets import record_of, slot_of, ticket_for
from mpool._native import layout
from mpool._native.layout import Cache, IntList, Object, Ticket


@inlined
def ledger_has_room() -> bool:
    return records_header().first_vacant != 0 or records_header().used < records_header().limit


@inlined
def open_record(state: int, address: int, nbytes: int, site: int, owner: int, link: int) -> Ticket:
    """Returns its ticket. The ledger has room."""
    require_lock()
    require(ledger_has_room(), "a record is opened only where there is room")
    header = records_header()
    index = header.first_vacant
    if index != 0:
        header.first_vacant = record_at(index).next
    else:
        index = header.used
        header.used = index + 1
    record = record_at(index)
    record.address = address
    record.nbytes = nbytes
    record.site = site
    record.epoch = header.epoch
    store(tables().records + GROUPS_OFFSET + 8 * (index // RUN_SLOTS % GROUPS), record.epoch)
    record.label = 0
    record.owner = owner
    record.link = link
    record.end_site = 0
    generation = record.state >> GENERATION_SHIFT
    store_release(record.address_of_state, (generation << GENERATION_SHIFT) | state)
    header.total_made += 1
    header.total_bytes += nbytes
    if has_any(state, layout.ON_BLOCK):
        tables().block_holds += 1
    return ticket_for(index, generation)


@inlined
def open_registration_record(
    cache: Cache, flags: int, address: int, nbytes: int, site: int, link: int
) -> Ticket:
    """Its `next` names its cache, which its owner does not: a pool that is loaded again has the same one."""
    ticket = open_record(REGISTRATION | flags, address, nbytes, site, cache.ledger_owner, link)
    record_of(ticket).next = cache.number
    flag_new_holder(slot_of(ticket))
    return ticket


@inlined
def is_held(ticket: Ticket) -> bool:
    """Whether the ticket still stands for a registration."""
    index = slot_of(ticket)
    if index >= records_header().used:
        return False
    state = record_at(index).state
    return (state & KIND_MASK) == REGISTRATION and (state >> GENERATION_SHIFT) == (
        int(ticket) >> layout.INDEX_BITS
    )


@inlined
def vacate_record(index: int) -> None:
    record = record_at(index)
    require_lock()
    require(has_any(record.state, KIND_MASK), "a record is vacated once")
    record.state = (((record.state >> GENERATION_SHIFT) + 1) & GENERATION_MASK) << GENERATION_SHIFT
    record.next = records_header().first_vacant
    records_header().first_vacant = index


@inlined
def end_registration_record(index: int) -> None:
    record = record_at(index)
    records_header().total_ended += 1
    if has_any(record.state, layout.INDEXED):
        unindex_holder(index)
    if has_any(record.state, layout.ON_BLOCK):
        tables().block_holds -= 1
    if has_any(record.state, layout.UNREPORTED):
        record.state = (record.state & ~KIND_MASK) | FREED_BLOCK  # No leak, but kept until its error is out.
    else:
        vacate_record(index)


@inlined
def set_handle(index: int, handle: Object) -> None:
    """Needs the GIL, not the lock. The caller has a reference of its own to any handle that this replaces."""
    c.PyList_SetItem(tables().handles, index, new_reference(handle))


@kernel
def damage_record(index: int, unmapped: bool) -> None:
    record = record_at(index)
    if unmapped and not has_any(record.state, layout.DAMAGED | layout.PINNED):
        record.state |= layout.UNREPORTED
        tables().unreported += 1
    record.state |= layout.DAMAGED


@kernel
def damage_holders(cache_number: int, start: int, end: int, unmapped: bool) -> None:
    index = next_holder(cache_number, start, end, 0)
    while index != 0:
        damage_record(index, unmapped)
        index = next_holder(cache_number, start, end, index)


@builtin
def list_holders(cache_number: int, start: int, end: int, found: IntList) -> None:
    """Fills an empty list with tickets. If C releases the last one while the lock is dropped, it steps back."""
    while True:
        count = c.PyList_Size(found)
        last = Ticket(c.PyLong_AsLongLong(c.PyList_GetItem(found, count - 1))) if count != 0 else 0
        lock()
        is_gone = last != 0 and not is_held(last)
        index = 0 if is_gone else next_holder(cache_number, start, end, slot_of(last))
        ticket = ticket_for(index, record_at(index).state >> GENERATION_SHIFT)
        unlock()
        if is_gone:
            c.PyList_SetSlice(found, count - 1, count, 0)
        elif index == 0:
            return
        else:
            append_int(found, int(ticket))


@builtin
def take_unreported(owner: int, found: IntList) -> None:
    """Appends the address, size and site of each registration whose bytes were unmapped, once."""
    for index in range(1, records_header().used):
        record = record_at(index)
        if has_any(record.state, layout.UNREPORTED) and record.owner == owner:
            append_int(found, record.address)
            append_int(found, record.nbytes)
            append_int(found, record.site)
            lock()
            record.state &= ~layout.UNREPORTED
            tables().unreported -= 1
            if (record.state & KIND_MASK) == FREED_BLOCK:
                vacate_record(index)
            unlock()


@builtin
def forget_registrations(owner: int, handles: Annotated[Object, "list[object]"]) -> None:
    """Vacates an owner's records once they are judged. Their handles move to `handles`, to die there."""
    for index in range(1, records_header().used):
        record = record_at(index)
        lock()
        is_ours = (record.state & KIND_MASK) == REGISTRATION and record.owner == owner
        if is_ours:
            tables().block_holds -= has_any(record.state, layout.ON_BLOCK)
            if has_any(record.state, layout.INDEXED):
                unindex_holder(index)
            vacate_record(index)
        unlock()
        if is_ours:
            c.PyList_Append(handles, c.PyList_GetItem(tables().handles, index))
            set_handle(index, bindings().none)
