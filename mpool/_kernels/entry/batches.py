"""`register_many`: reading its objects, serving its ranges, and releasing their tickets."""

from mpool._kernels.cache.deregistering import finish_work
from mpool._kernels.cache.device_calls import is_inherited
from mpool._kernels.cache.hits import check_monitors, find, hit_kinds, needs_monitor_check, record_hit
from mpool._kernels.cache.keys import key_of
from mpool._kernels.cache.owners import as_owner, report_if_moved
from mpool._kernels.cache.regions import hint_for, hinted
from mpool._kernels.cache.releasing import await_release, release_holds, release_ticket
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, bindings, load, prefetch, scratch, store
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import ask, lock, new_reference, region_at, unlock
from mpool._kernels.core.bits import has_any
from mpool._kernels.core.callbacks import RaisedError, call_aside, restore_error, take_error
from mpool._kernels.core.records import set_handle
from mpool._kernels.core.tickets import hold_of, index_of, last_hold_of, region_of, slot_of
from mpool._kernels.entry.objects import Target, read_for
from mpool._kernels.entry.requests import serve_request
from mpool._native import layout
from mpool._native.layout import BatchTable, Cache, Object, Request, Ticket

LOOKAHEAD = 8


@builtin
def read_objects(cache: Cache, batch: BatchTable, values: Object, is_whole: int, access: int) -> None:
    """Goes on from `batch.next`, and stops at the first that needs Python. `access` is negative if none was given."""
    is_read = cache.fast_path != 0
    while is_read and batch.next < batch.count:
        target, offset = scratch(Target), 8 * batch.next
        target.kept = target.owner = 0
        is_read = read_for(cache, c.PyList_GetItem(values, batch.next), is_whole != 0, True, target)
        allowed = target.allowed & cache.access
        is_read = is_read and (access < 0 or not has_any(access, ~allowed))
        if is_read:
            store(batch.starts + offset, target.address)
            store(batch.sizes + offset, target.nbytes)
            store(batch.cover_starts + offset, target.start)
            store(batch.cover_ends + offset, target.end)
            store(batch.accesses + offset, allowed if access < 0 else access)
            c.PyList_SetItem(batch.kept, batch.next, target.kept)
            c.PyList_SetItem(batch.owners, batch.next, target.owner)
            batch.next += 1
        else:
            c.Py_DecRef(target.kept)
            c.Py_DecRef(target.owner)


@inlined
def ticket_at(batch: BatchTable, position: int) -> Ticket:
    return Ticket(load(batch.tickets + 8 * position))


@inlined
def request_at(batch: BatchTable, position: int) -> Request:
    request, offset = batch.common, 8 * position
    request.address = request.start = load(batch.starts + offset)
    request.nbytes = load(batch.sizes + offset)
    request.end = request.start + request.nbytes
    request.ticket = request.failure = 0
    if batch.owners != 0:
        request.start, request.end = load(batch.cover_starts + offset), load(batch.cover_ends + offset)
        request.access, request.owner = (
            load(batch.accesses + offset),
            c.PyList_GetItem(batch.owners, position),
        )
    return request


@kernel
def serve_hits(cache: Cache, batch: BatchTable) -> int:
    """In one pass, with one wait for unmap events at most. Returns how many ranges are left."""
    missed, believed, has_checked = 0, -1, False
    lock()
    for position in range(batch.count):
        if position + 2 * LOOKAHEAD < batch.count:
            prefetch(hint_for(cache, load(batch.starts + 8 * (position + 2 * LOOKAHEAD))))
            prefetch(address_of(region_at(hinted(cache, load(batch.starts + 8 * (position + LOOKAHEAD))))))
        request = request_at(batch, position)
        owner, kinds = as_owner(request.owner), hit_kinds(cache, request.mode, request.start)
        index = find(cache, request.start, request.end, request.access, kinds & believed, owner.number)
        if index != 0 and not has_checked and needs_monitor_check(cache, index, owner):
            has_checked, believed = True, check_monitors(believed, owner)
            index = find(cache, request.start, request.end, request.access, kinds & believed, owner.number)
        record_hit(cache, request, index)
        store(batch.tickets + 8 * position, int(request.ticket))
        if request.ticket != 0:
            set_handle(slot_of(request.ticket), request.handle)
        else:
            missed += 1
    unlock()
    return missed


@kernel
def end_batch(cache: Cache, batch: BatchTable, how: int) -> None:
    """It may set an exception. A second call does nothing."""
    # Raw ranges share one owner, so one report stands for them all.
    for position in range(batch.count if batch.owners != 0 else min(batch.count, 1)):
        owner = c.PyList_GetItem(batch.owners, position) if batch.owners != 0 else batch.common.owner
        if not is_inherited(cache):
            report_if_moved(owner, cache, ticket_at(batch, position))
    if not cache.open and not is_inherited(cache):
        call_aside(bindings().keep_for_teardown, batch.common.handle, 0, True)
    count, batch.count = 0 if is_inherited(cache) else batch.count, 0
    if count == 0:
        return
    kept = new_reference(batch.kept)  # Python may run below, and another thread then drop the batch's.
    lock()
    for position in range(count):
        if position + LOOKAHEAD < count:
            prefetch(address_of(region_of(last_hold_of(ticket_at(batch, position + LOOKAHEAD)))))
        release_ticket(
            cache, ticket_at(batch, position), kept, how | layout.ONE_OF_MANY * (not cache.is_recorded)
        )
    unlock()
    for position in range(c.PyList_Size(batch.parts)):
        release_holds(cache, c.PyList_GetItem(batch.parts, position), kept, how)
    if cache.is_recorded:
        call_aside(bindings().observe_end, batch.common.handle, 0, False)
    revokes = batch.common.mode == layout.OFF_MODE
    if cache.has_work != 0:
        finish_work(cache, revokes)
    for offset in range(0, 8 * count if cache.deregistering != 0 else 0, 8):
        start = load(batch.starts + offset)
        if not await_release(cache, start, start + load(batch.sizes + offset), revokes):
            break
    c.Py_DecRef(kept)


@builtin
def release_many(cache: Cache, batch: BatchTable) -> None:
    end_batch(cache, batch, 0)


@builtin
def serve_many(cache: Cache, batch: BatchTable) -> None:
    """All or nothing. The tickets are zero at first."""
    # A recording lists the ranges one by one, and its replay must evict the same regions.
    missed = serve_hits(cache, batch) if cache.open and not cache.is_recorded else batch.count
    for position in range(batch.count if missed != 0 else 0):
        if ticket_at(batch, position) == 0 and c.PyErr_Occurred() == 0:
            batch.next = position
            serve_request(cache, request_at(batch, position))
            store(batch.tickets + 8 * position, int(batch.common.ticket))
    for position in range(batch.count if cache.is_recorded else 0):
        if c.PyErr_Occurred() == 0:
            ask(bindings().observe_register, batch.common.handle, address_of(request_at(batch, position)))
    if c.PyErr_Occurred() == 0:
        finish_work(cache, False)
    if c.PyErr_Occurred() != 0:
        error = scratch(RaisedError)
        take_error(error)
        end_batch(cache, batch, layout.UNDO)
        restore_error(error)


@builtin
def keys_of_many(cache: Cache, batch: BatchTable, keys: Object) -> None:
    """Appends each range's key, and stops at the first that is several segments or was revoked."""
    for position in range(batch.count):
        if batch.count == 0 or not cache.open:  # Making a key may have let another thread run.
            return
        index = index_of(hold_of(ticket_at(batch, position)))
        key = key_of(index) if region_at(index).cache == cache.number else 0
        if key == 0:
            return
        c.PyList_Append(keys, key)
        c.Py_DecRef(key)
