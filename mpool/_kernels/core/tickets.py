"""What a hold and a ticket stand for."""

from leakcheck._spi import Record
from mpool._kernels.compiler.decorators import inlined
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import record_at, region_at
from mpool._native import layout
from mpool._native.layout import Hold, Object, Region, RegionIndex, Ticket


@inlined
def hold_on(index: RegionIndex, flags: int) -> Hold:
    return Hold((int(index) << layout.HOLD_SHIFT) | flags)


@inlined
def index_of(hold: Hold) -> RegionIndex:
    return RegionIndex(int(hold) >> layout.HOLD_SHIFT)


@inlined
def region_of(hold: Hold) -> Region:
    return region_at(index_of(hold))


@inlined
def hold_has(hold: Hold, flag: int) -> bool:
    return (int(hold) & flag) != 0


@inlined
def hold_in(holds: Object, position: int) -> Hold:
    return Hold(c.PyLong_AsLongLong(c.PyList_GetItem(holds, position)))


@inlined
def ticket_for(slot: int, generation: int) -> Ticket:
    return Ticket((generation << layout.INDEX_BITS) | slot)


@inlined
def slot_of(ticket: Ticket) -> int:
    return int(ticket) & layout.INDEX_MASK


@inlined
def record_of(ticket: Ticket) -> Record:
    return record_at(slot_of(ticket))


@inlined
def hold_of(ticket: Ticket) -> Hold:
    """For a registration. It is 0 if that has several segments."""
    return Hold(record_of(ticket).link)


@inlined
def last_hold_of(ticket: Ticket) -> Hold:
    """The same where the record may be another's by now, as after teardown. The index stays within the table."""
    return Hold(record_of(ticket).link & ((layout.INDEX_MASK << layout.HOLD_SHIFT) | layout.FRESH))
