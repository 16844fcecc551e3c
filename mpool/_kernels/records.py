"""Writing mpool's book of the ledger. The lock is held, except in builtins."""

from leakcheck._spi import FREED_BLOCK, GENERATION_MASK, GENERATION_SHIFT, KIND_MASK, REGISTRATION
from mpool._kernels import externals as c
from mpool._kernels.basics import append_int, book, lock, new_reference, record_at, unlock
from mpool._kernels.intrinsics import bindings, builtin, inlined, kernel, store_release, world
from mpool._native.layout import DAMAGED, INDEX_BITS, INDEX_MASK, ON_BLOCK, UNREPORTED, Cache, Object


@inlined
def ledger_has_room() -> bool:
    return book().first_vacant != 0 or book().used < book().limit


@inlined
def open_record(state: int, address: int, nbytes: int, site: int, owner: int, link: int) -> int:
    """Returns its ticket. The ledger has room."""
    header = book()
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
    record.owner = owner
    record.link = link
    record.end_site = 0
    generation = record.state >> GENERATION_SHIFT
    store_release(record.address_of_state, generation << GENERATION_SHIFT | state)
    header.total_made += 1
    header.total_bytes += nbytes
    if state & ON_BLOCK:
        world().block_holds += 1
    return generation << INDEX_BITS | index


@inlined
def open_registration_record(
    cache: Cache, flags: int, address: int, nbytes: int, site: int, link: int
) -> int:
    """Its `next` names its cache, which its owner does not: a pool that is loaded again has the same one."""
    ticket = open_record(REGISTRATION | flags, address, nbytes, site, cache.owner, link)
    record_at(ticket & INDEX_MASK).next = cache.number
    return ticket


@inlined
def is_held(ticket: int) -> bool:
    """Whether the ticket still stands for a registration."""
    index = ticket & INDEX_MASK
    if index >= book().used:
        return False
    state = record_at(index).state
    return state & KIND_MASK == REGISTRATION and state >> GENERATION_SHIFT == ticket >> INDEX_BITS


@inlined
def vacate_record(index: int) -> None:
    record = record_at(index)
    record.state = ((record.state >> GENERATION_SHIFT) + 1 & GENERATION_MASK) << GENERATION_SHIFT
    record.next = book().first_vacant
    book().first_vacant = index


@inlined
def end_registration_record(index: int) -> None:
    record = record_at(index)
    book().total_ended += 1
    if record.state & ON_BLOCK:
        world().block_holds -= 1
    if record.state & UNREPORTED:
        record.state = record.state & ~KIND_MASK | FREED_BLOCK  # No leak, but kept until its error is out.
    else:
        vacate_record(index)


@inlined
def set_handle(index: int, handle: Object) -> None:
    """Needs the GIL, not the lock. The caller has a reference of its own to any handle that this replaces."""
    c.PyList_SetItem(world().handles, index, new_reference(handle))


@kernel
def next_holder(cache_number: int, start: int, end: int, after: int) -> int:
    """The cache's next registration that has bytes in the range."""
    for index in range(after + 1, book().used):
        record = record_at(index)
        overlaps = (record.address < end) & (record.address + record.nbytes > start)
        if overlaps & (record.state & KIND_MASK == REGISTRATION) & (record.next == cache_number):
            return index
    return 0


@kernel
def damage_holders(cache_number: int, start: int, end: int, unmapped: bool) -> None:
    index = next_holder(cache_number, start, end, 0)
    while index != 0:
        record = record_at(index)
        if unmapped and not record.state & DAMAGED:
            record.state |= UNREPORTED
            world().unreported += 1
        record.state |= DAMAGED
        index = next_holder(cache_number, start, end, index)


@builtin
def list_holders(cache_number: int, start: int, end: int, found: Object) -> None:
    index = 0
    while True:
        lock()
        index = next_holder(cache_number, start, end, index)
        unlock()
        if index == 0:
            return
        append_int(found, index)


@builtin
def take_unreported(owner: int, found: Object) -> None:
    """Appends the address, size and site of each registration whose bytes were unmapped, once."""
    for index in range(1, book().used):
        record = record_at(index)
        if record.state & UNREPORTED and record.owner == owner:
            append_int(found, record.address)
            append_int(found, record.nbytes)
            append_int(found, record.site)
            lock()
            record.state &= ~UNREPORTED
            world().unreported -= 1
            if record.state & KIND_MASK == FREED_BLOCK:
                vacate_record(index)
            unlock()


@builtin
def forget_registrations(owner: int, handles: Object) -> None:
    """Vacates an owner's records once they are judged. Their handles move to `handles`, to die there."""
    for index in range(1, book().used):
        record = record_at(index)
        lock()
        is_ours = record.state & KIND_MASK == REGISTRATION and record.owner == owner
        if is_ours:
            world().block_holds -= record.state & ON_BLOCK != 0
            vacate_record(index)
        unlock()
        if is_ours:
            c.PyList_Append(handles, c.PyList_GetItem(world().handles, index))
            set_handle(index, bindings().none)
