"""What the caches do when the object that some of their regions were made for ends. The GIL is held.

This runs on the thread that frees or resizes the object, and for an array or a storage, before its memory goes. That
thread did not ask to call a transport, and another may be waiting for it with the transport's lock held. So the device
is called here only where that was asked for: by its trait `by_address`, or by cache="owner", which has no thread to do
it. Even then, a deregister that could close a cycle waits for the next call if it can. The memory waits with it.
"""

from mpool._kernels.cache.deregistering import PATIENCE_NANOSECONDS, await_deregisters, deregister_all
from mpool._kernels.cache.device_calls import current_cache, drop_objects, is_in_device, may_call_from_here
from mpool._kernels.cache.releasing import end_pin
from mpool._kernels.cache.staleness import end_owned_regions, leave_to_reaper
from mpool._kernels.compiler.decorators import builtin, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, bindings, scratch, tables
from mpool._kernels.core import callbacks
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import lock, new_reference, unlock
from mpool._kernels.core.bits import has_bit
from mpool._kernels.core.call_lock import device_of
from mpool._kernels.core.callbacks import RaisedError
from mpool._native import layout
from mpool._native.layout import Cache, HandleFields, Object, OwnerFields, OwnerObject


@builtin
def begin_loan(loan: Object, value: OwnerObject) -> None:
    """The owner is an array or a guarded storage, whose memory has not been freed yet."""
    owner = at(OwnerFields, value)
    at(HandleFields, loan).owner = new_reference(value)
    at(HandleFields, loan).address = owner.start
    at(HandleFields, loan).nbytes = owner.end - owner.start
    owner.loans += 1


@kernel
def is_only_thread() -> bool:
    """Then nobody can be holding the transport's lock and waiting for us. Only `threading`'s threads are counted."""
    others = c.PyDict_Size(bindings().active_threads) - 1
    return c.pthread_self() == bindings().main_thread and others <= c.PySet_Size(bindings().own_threads)


@kernel
def deregister_for_owner(cache: Cache, start: int, end: int, can_wait: bool) -> bool:
    """Returns whether the regions have gone. It may set an exception."""
    device = device_of(cache)
    if (
        is_in_device(cache)
        or not may_call_from_here(cache)
        or (current_cache() != 0 and not cache.by_address)
    ):
        return False
    may_cycle = (device.functions | device.is_concurrent | int(device.lock)) == 0
    if can_wait and may_cycle and not is_only_thread():
        return False
    patience = PATIENCE_NANOSECONDS if device.lock == 0 else 0 if can_wait else cache.longest_stall
    is_done = deregister_all(cache, 0, patience)
    if is_done and not can_wait:
        await_deregisters(cache, start, end, layout.FOR_EVER if cache.is_fenced else patience)
    return is_done


@kernel
def end_regions_in(cache: Cache, value: Object, number: int, may_lend: bool) -> None:
    owner, window = at(OwnerFields, value), 0
    was_pinned = end_pin(cache, value)
    if cache.is_recorded:
        callbacks.call_aside(bindings().owner_ended, cache.python, number, True)
    if owner.memory != 0:
        answer = callbacks.ask_aside(bindings().window_of, cache.python, int(value), True)
        window = c.PyLong_AsLongLong(answer) if answer != 0 else -1
        c.Py_DecRef(answer)
    if window < 0:
        return
    start, end, loan = window + owner.start, window + owner.end, 0
    if may_lend and cache.by_address:
        loan = c.PyType_GenericAlloc(bindings().loan_type, 0)
        if loan != 0:
            begin_loan(loan, value)
        c.PyErr_Clear()
    lock()
    kinds, device = end_owned_regions(cache, start, end, number, loan), device_of(cache)
    # This thread may hold a plain lock of the transport's, which the deregister of a pin would then wait for.
    is_prompt = has_bit(kinds, layout.OWNED) or (was_pinned and not device.may_hide_a_lock)
    has_regions = kinds != 0 or was_pinned != 0
    is_urgent = has_regions and (cache.by_address or (is_prompt and device.allows_any_thread))
    if has_regions and not is_urgent:
        leave_to_reaper(cache)
    unlock()
    c.Py_DecRef(loan)
    if is_urgent:
        is_done = deregister_for_owner(cache, start, end, loan != 0 or not cache.by_address)
        if c.PyErr_Occurred() != 0:  # Ctrl-C must not leave the region behind, so it is raised later.
            error = scratch(RaisedError)
            callbacks.take_error(error)
            is_done = deregister_for_owner(cache, start, end, loan != 0 or not cache.by_address)
            c.PyErr_Clear()
            callbacks.postpone_error(value, error)
        drop_objects(cache)
        if not is_done or cache.has_work != 0:
            callbacks.call_aside(bindings().after_owner_end, cache.python, is_done, True)


@kernel
def end_regions_of(value: Object, number: int, may_lend: bool) -> None:
    """With `may_lend`, its allocator has yet to free its memory, and will ask us first."""
    earlier, last = scratch(RaisedError), layout.EVERYTHING
    callbacks.take_error(earlier)
    while True:  # Caches may open and close during a call, so the list is searched anew for each.
        cache, each = at(Cache, 0), at(Cache, tables().first_cache)
        while address_of(each) != 0:
            if each.number < last and (address_of(cache) == 0 or each.number > cache.number):
                cache = each
            each = at(Cache, each.next_cache)
        if address_of(cache) == 0:
            break
        last, python = cache.number, new_reference(cache.python)
        end_regions_in(cache, value, number, may_lend)
        c.Py_DecRef(python)
    callbacks.restore_error(earlier)
