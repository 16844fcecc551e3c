"""The one release. A registration has a ticket, and a batch has an array of them. The GIL is held."""

from mpool._kernels.cache.deregistering import PATIENCE_NANOSECONDS, await_deregisters
from mpool._kernels.cache.device_calls import current_cache
from mpool._kernels.cache.regions import drop_one_hold, give_reason, withdraw
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import at, bindings
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import lock, new_reference, note_at, region_at, unlock
from mpool._kernels.core.bits import has_any, is_idle, phase_of
from mpool._kernels.core.callbacks import call_aside
from mpool._kernels.core.records import end_registration_record, is_held, set_handle
from mpool._kernels.core.tickets import hold_has, hold_in, hold_of, index_of, slot_of
from mpool._native import layout
from mpool._native.layout import Cache, HandleFields, Hold, IntList, Object, OwnerFields, OwnerObject, Ticket


@inlined
def release_hold(cache: Cache, hold: Hold, kept: Object, how: int) -> None:
    """The lock is held. If the region leaves now, it takes over the keeping of the memory."""
    index = index_of(hold)
    if has_any(how, layout.UNDO) and hold_has(hold, layout.FRESH):
        withdraw(cache, index, 0)
    drop_one_hold(cache, hold, has_any(how, layout.ONE_OF_MANY))
    if (
        has_any(how, layout.NOT_KEPT)
        and is_idle(region_at(index).state)
        and region_at(index).cache == cache.number
    ):
        give_reason(index, layout.OWNER_ENDED)
        withdraw(cache, index, 0)
    is_leaving = phase_of(region_at(index).state) >= layout.QUEUED and region_at(index).cache == cache.number
    if is_leaving and kept != 0 and kept != bindings().none and note_at(index).released == 0:
        note_at(index).released = new_reference(kept)


@inlined
def release_ticket(cache: Cache, ticket: Ticket, kept: Object, how: int) -> None:
    """The lock is held. The caller has a reference to the record's handle."""
    if is_held(ticket):
        index = slot_of(ticket)
        if cache.open and hold_of(ticket) != 0:
            release_hold(cache, hold_of(ticket), kept, how)
        end_registration_record(index)
        set_handle(index, bindings().none)


@builtin
def release_holds(cache: Cache, holds: IntList, kept: Object, how: int) -> None:
    """Empties a list of the holds that are in no record: a heap's, a plan's, or those of several segments."""
    for position in range(c.PyList_Size(holds) if cache.open else 0):
        hold = hold_in(holds, position)
        lock()
        release_hold(cache, hold, kept, how)
        unlock()
    c.PyList_SetSlice(holds, 0, c.PyList_Size(holds), 0)


@inlined
def pin_of(cache: Cache, owner: Object) -> Object:
    """A borrowed reference, or 0."""
    pins = at(OwnerFields, owner).pins
    return c.PyDict_GetItem(pins, cache.python) if pins != 0 else 0


@builtin
def end_pin(cache: Cache, owner: OwnerObject) -> int:
    """Returns whether the owner had one. Its regions are queued, unless others hold them."""
    value = new_reference(pin_of(cache, owner))
    if value == 0:
        return False
    pin = at(HandleFields, value)
    c.PyDict_DelItem(at(OwnerFields, owner).pins, cache.python)
    ticket, pin.ticket = pin.ticket, 0
    lock()
    release_ticket(cache, ticket, 0, layout.NOT_KEPT)
    unlock()
    if pin.parts != 0:
        release_holds(cache, pin.parts, 0, layout.NOT_KEPT)
    if cache.is_recorded:
        call_aside(bindings().observe_end, value, 0, True)
    c.Py_DecRef(value)
    return True


@kernel
def await_release(cache: Cache, start: int, end: int, revokes: bool) -> bool:
    """Another thread may have taken the deregisters that a release has brought due. Returns whether it saw them end."""
    if not (revokes or cache.by_address) or current_cache() != 0:
        return False
    patience = layout.FOR_EVER if revokes or cache.is_fenced else PATIENCE_NANOSECONDS
    return await_deregisters(cache, start, end, patience) != 0
