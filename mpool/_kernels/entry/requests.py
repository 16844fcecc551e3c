"""Serving a request of Python's, and releasing it. Every public method that does either comes here.

A hit or an ordinary miss ends in a kernel. Python plans any other, in `operate`, and the kernels carry the plan out.
"""

from leakcheck._spi import PERMANENT
from mpool._kernels.cache.deregistering import finish_work
from mpool._kernels.cache.device_calls import Call, begin_call, end_call, is_inherited
from mpool._kernels.cache.hits import hit_kinds, lock_and_find, pin_kinds, record_hit, record_request
from mpool._kernels.cache.owners import as_owner, is_instance, report_if_moved
from mpool._kernels.cache.registering import serve_ordinary_miss, take_error_of
from mpool._kernels.cache.releasing import await_release, release_holds, release_ticket
from mpool._kernels.cache.storages import owner_for_addresses
from mpool._kernels.compiler.decorators import builtin, inlined, outlined
from mpool._kernels.compiler.intrinsics import address_of, at, bindings, scratch
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import ask, lock, unlock
from mpool._kernels.core.bits import has_any
from mpool._kernels.core.callbacks import RaisedError, call_aside, restore_error, take_error
from mpool._kernels.core.records import is_held, ledger_has_room, set_handle
from mpool._kernels.core.tickets import hold_in, record_of, slot_of
from mpool._native import layout
from mpool._native.layout import (
    AnyObject,
    Cache,
    HandleFields,
    HandleObject,
    IntList,
    Object,
    Request,
    Ticket,
)


@builtin
def operate(cache: Cache, holds: IntList, work: Object, how: int) -> AnyObject:
    """Calls `work()` as one call in flight, under the device's lock. If it fails, `holds` are undone.

    The kernels add each hold that `work` takes to that list themselves. So however it ends, even by KeyboardInterrupt,
    the list says what to undo.
    """
    this_call, error = scratch(Call), scratch(RaisedError)
    if not begin_call(cache, this_call, layout.THROUGH_PYTHON | how, layout.FOR_EVER):
        if c.PyErr_Occurred() == 0:
            ask(bindings().refuse, cache.python, 0)
        return 0
    result = c.PyObject_CallNoArgs(work)
    if result == 0:
        take_error(error)
        release_holds(cache, holds, 0, layout.UNDO)
        restore_error(error)
    end_call(this_call)
    return result


@builtin
def record_planned(cache: Cache, request: Request, holds: IntList) -> Ticket:
    """Gives a request its record, which takes over a single hold. Returns 0 if the ledger must grow first."""
    hold = hold_in(holds, 0) if c.PyList_Size(holds) == 1 else 0
    lock()
    if ledger_has_room():
        record_request(cache, request, hold)
    unlock()
    if request.ticket != 0 and request.handle != 0:
        set_handle(slot_of(request.ticket), request.handle)
    if request.ticket != 0 and hold != 0:
        c.PyList_SetSlice(holds, 0, 1, 0)
    return request.ticket


@outlined
def serve_miss(cache: Cache, request: Request) -> None:
    """Afterwards the request has a ticket, or an exception is set, or both."""
    # Until the record has its handle, a check on another thread would take it for a leak. A permanent one is none.
    borrowed_flags = PERMANENT & ~request.flags
    request.flags |= PERMANENT
    serve_ordinary_miss(cache, request, 0, layout.FOR_EVER)
    request.flags &= ~borrowed_flags
    if request.ticket != 0 and not is_inherited(cache) and is_held(request.ticket):
        set_handle(slot_of(request.ticket), request.handle)
        lock()
        record_of(request.ticket).state &= ~borrowed_flags
        unlock()
    elif c.PyErr_Occurred() == 0:
        request.ticket = 0
        ask(bindings().plan, request.handle, address_of(request))
    c.Py_DecRef(take_error_of(request))
    if c.PyErr_Occurred() == 0:  # A Ctrl-C from during the device's call is raised while it can be undone.
        c.PyErr_CheckSignals()


@inlined
def serve_request(cache: Cache, request: Request) -> bool:
    """Returns whether it was a hit. If not, an exception may be set."""
    if cache.by_address:
        request.owner = Object(owner_for_addresses(request.owner))
    kinds = hit_kinds(cache, request.mode, request.start) if cache.open else 0
    if kinds != 0 and has_any(request.flags, PERMANENT) and is_instance(request.handle, bindings().pin_type):
        kinds = pin_kinds(cache, request.mode, request.start)
    if kinds != 0:
        index = lock_and_find(
            cache, request.start, request.end, request.access, kinds, as_owner(request.owner)
        )
        record_hit(cache, request, index)
        unlock()
    if request.ticket == 0:
        serve_miss(cache, request)
        return False
    set_handle(slot_of(request.ticket), request.handle)
    return True


@inlined
def end_registration(value: Object, site: int, how: int) -> bool:
    """Returns False if it was released already. It may set an exception."""
    handle = at(HandleFields, value)
    cache = at(Cache, handle.table)
    if handle.ticket != 0 and not is_inherited(cache):
        report_if_moved(handle.owner, cache, handle.ticket)
        if not cache.open:
            call_aside(bindings().keep_for_teardown, value, 0, True)
    ticket, kept = handle.ticket, handle.kept  # Read again, since Python code may have run.
    handle.ticket = 0
    if ticket == 0 or is_inherited(cache):
        return ticket != 0
    handle.end_site, handle.kept = site, 0
    lock()
    release_ticket(cache, ticket, kept, how)
    unlock()
    if handle.parts != 0:
        release_holds(cache, handle.parts, kept, how)
    if cache.is_recorded:
        call_aside(bindings().observe_end, value, 0, False)
    if cache.has_work != 0:
        finish_work(cache, handle.revokes != 0)
    if cache.deregistering != 0:
        await_release(cache, handle.address, handle.address + handle.nbytes, handle.revokes != 0)
    c.Py_DecRef(kept)
    return True


@builtin
def release(value: HandleObject, site: int) -> int:
    return end_registration(value, site, 0)


@outlined
def abandon(value: Object) -> None:
    """Ends a registration that its caller will never get, however far it came. The exception stays set."""
    error, cache = scratch(RaisedError), at(Cache, at(HandleFields, value).table)
    take_error(error)
    if not end_registration(value, 0, layout.UNDO) and not is_inherited(cache):
        finish_work(cache, False)
    restore_error(error)


@inlined
def complete_registration(value: Object, request: Request) -> bool:
    """Gives its regions and its record to a new Registration. Returns False with an exception set."""
    handle, cache = at(HandleFields, value), at(Cache, request.cache)
    handle.table, handle.site, handle.revokes = request.cache, request.site, request.mode == layout.OFF_MODE
    handle.address, handle.nbytes = request.address, request.nbytes
    request.handle, request.owner = value, handle.owner
    is_hit = serve_request(cache, request)
    handle.ticket = request.ticket
    if is_hit and (cache.has_work | cache.is_recorded) == 0:
        return True
    if cache.is_recorded and c.PyErr_Occurred() == 0:
        ask(bindings().observe_register, value, address_of(request))
    if c.PyErr_Occurred() == 0:
        finish_work(cache, False)
    if c.PyErr_Occurred() == 0:
        return True
    abandon(value)
    return False


@builtin
def complete(value: HandleObject, request: Request) -> None:
    """For a request whose arguments Python has read."""
    complete_registration(value, request)
