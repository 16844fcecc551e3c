"""The one way into a device.

A thread brackets its work with `begin_call` and `end_call`. In between it is counted in `Cache.calls`, and teardown
waits until that count is zero, so a transport is never unloaded under a call. It also has the device's call lock,
unless the device is concurrent. It has the GIL if the calls go through the trampolines, and otherwise it does not.
"""

import ctypes
import errno

from leakcheck._spi import I32, I64, Role, Struct, c_struct
from mpool._kernels.cache.regions import drop_hold
from mpool._kernels.cache.routes import choose_route
from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import (
    address_of,
    at,
    atomic_add,
    bindings,
    call,
    load32,
    scratch,
    store32,
    tables,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import lock, note_at, region_at, require_no_lock, unlock
from mpool._kernels.core.bits import has_any, low_half
from mpool._kernels.core.call_lock import (
    device_of,
    holds_call_lock,
    release_call_lock,
    release_transports_lock,
    take_call_lock,
    take_call_lock_for_c,
)
from mpool._kernels.core.lists import list_remove
from mpool._kernels.core.slots import vacate_region
from mpool._kernels.core.tickets import hold_on
from mpool._native import layout
from mpool._native.layout import Cache, DeviceFunctions, Object, RegionIndex

REGISTERS = int(Role.REGISTERS)
BTL_MEMORY_HOST = 1


@c_struct
class DeviceRequest(Struct):
    """btl_request."""

    struct_size: I64
    address: I64
    nbytes: I64
    access: I32
    memory: I32
    memory_id: I32
    padding: I32


@c_struct
class Call(Struct):
    """One thread's stay in a cache."""

    cache: I64
    how: I64
    outer: I64  # The cache that the thread was in before.
    is_native: I64  # It calls the device's own functions, with no GIL.
    thread: I64  # The interpreter's state for it, while that is set aside.
    region: RegionIndex  # That which the device is being called for.
    key_form: I64
    error: Object  # What the device has just raised.


REQUEST_BYTES = ctypes.sizeof(DeviceRequest)


@builtin
def current_cache() -> int:
    """The address of the cache that this thread is in the middle of a call to, with IN_DEVICE; or 0."""
    return c.pthread_getspecific(bindings().thread_key)


@inlined
def cache_of(this_call: Call) -> Cache:
    return at(Cache, this_call.cache)


@inlined
def is_inherited(cache: Cache) -> bool:
    """Whether this is a forked child's copy. The ledger and the lock are then its parent's."""
    return cache.records != tables().records


@builtin
def is_in_device(cache: Cache) -> int:
    """Whether the device itself has brought this thread here, as through a finalizer."""
    current = current_cache()
    is_innermost = (
        has_any(current, layout.IN_DEVICE) and at(Cache, current - layout.IN_DEVICE).device == cache.device
    )
    return is_innermost or device_of(cache).caller == c.pthread_self()


@kernel
def may_call_from_here(cache: Cache) -> bool:
    """Our own threads never call a device with threading="caller"."""
    if device_of(cache).allows_any_thread:
        return True
    thread = c.PyLong_FromLongLong(c.pthread_self())
    is_ours = thread == 0 or c.PySet_Contains(bindings().own_threads, thread) != 0
    c.Py_DecRef(thread)
    return not is_ours


@builtin
def drop_objects(cache: Cache) -> None:
    """Drops the Python objects of the regions that have gone. Finalizers may run, so no lock is held."""
    while cache.gone.head != 0 and not is_inherited(cache):
        lock()
        index = cache.gone.head
        list_remove(cache.gone, index)
        region, note = region_at(index), note_at(index)
        key = Object(region.key_local) if (region.state & layout.KEY_FORM) == layout.OBJECT_KEY else 0
        objects = (key, note.released, note.loan, note.error, note.file)
        region.state &= ~layout.KEY_FORM
        note.released = note.loan = note.error = note.file = 0
        note.file_stamp = 0
        if cache.open:
            drop_hold(cache, hold_on(index, 0))
        else:
            vacate_region(index)
        if cache.gone.head == 0:
            cache.has_work &= ~layout.DROPS_DUE
        unlock()
        for each in objects:
            c.Py_DecRef(each)


@kernel
def end_call(this_call: Call) -> None:
    cache = cache_of(this_call)
    device = device_of(cache)
    if not device.is_concurrent:
        release_call_lock(device)
    c.pthread_setspecific(bindings().thread_key, this_call.outer)
    if this_call.thread != 0:
        c.PyEval_RestoreThread(this_call.thread)
    # The device may be gone from here on. But teardown, which needs the GIL, cannot yet see what a Python caller made.
    atomic_add(cache.address_of_calls, -1)
    if not has_any(this_call.how, layout.FROM_C) and device.lock != 0:
        release_transports_lock(device)


@kernel
def begin_call(cache: Cache, this_call: Call, how: int, patience: int) -> bool:
    """It fails if the cache is closed or the device stays busy, and then an exception may be set."""
    device, is_from_c = device_of(cache), has_any(how, layout.FROM_C)
    this_call.cache, this_call.how, this_call.outer = address_of(cache), how, current_cache()
    if is_inherited(cache) or (is_from_c and (this_call.outer != 0 or not cache.is_native)):
        return False
    if not (
        device.is_concurrent
        or (take_call_lock_for_c(cache, patience) if is_from_c else take_call_lock(cache, patience))
    ):
        return False
    # Closing sets its flag in the same word as the count, so either it sees this thread, or this thread sees it.
    is_closed = has_any(atomic_add(cache.address_of_calls, 1), layout.CLOSED_TO_CALLS)
    c.pthread_setspecific(bindings().thread_key, address_of(cache) | (this_call.outer & layout.IN_DEVICE))
    is_ready = cache.is_native != 0 if is_from_c else choose_route(cache) != 0
    if not is_ready or (is_closed and not has_any(how, layout.EVEN_IF_CLOSED)):
        end_call(this_call)
        return False
    this_call.is_native = is_from_c or (cache.is_native != 0 and not has_any(how, layout.THROUGH_PYTHON))
    if this_call.is_native and not is_from_c:
        this_call.thread = c.PyEval_SaveThread()
    return True


@kernel
def call_device(this_call: Call, index: RegionIndex, request: int) -> int:
    """Registers a region, or with no request deregisters it. Returns 0 or an errno; or RAISED, with `error` set."""
    cache = cache_of(this_call)
    device, trampolines = device_of(cache), scratch(DeviceFunctions)
    require_no_lock()
    require((cache.calls & ~layout.CLOSED_TO_CALLS) > 0, "every call to a device is counted")
    trampolines.register, trampolines.deregister = bindings().python_register, bindings().python_deregister
    trampolines.context, this_call.region = address_of(this_call), index
    functions = at(DeviceFunctions, device.functions) if this_call.is_native else trampolines
    function, key = (
        functions.register if request != 0 else functions.deregister,
        region_at(index).address_of_key_local,
    )
    if function == 0 or device.is_closed:
        return errno.EBADF
    marker = call(bindings().watcher_role, 0, 0, 0) if bindings().watcher_role != 0 else 0
    outer_role, outside = load32(marker) if marker != 0 else 0, current_cache()
    if marker != 0:
        store32(marker, REGISTERS)
    if not device.is_concurrent:
        require(holds_call_lock(device), "a device that takes one call at a time is called under its lock")
        device.caller = device.holder
        device.calls += 2 + (request == 0)
    c.pthread_setspecific(bindings().thread_key, outside | layout.IN_DEVICE)
    status = low_half(call(function, functions.context, request or key, key))
    c.pthread_setspecific(bindings().thread_key, outside)
    if not device.is_concurrent:
        device.caller = 0
        device.calls &= ~1
    if marker != 0:
        store32(marker, outer_role)
    return abs(status) if this_call.is_native else status


@inlined
def register_with_device(this_call: Call, index: RegionIndex, access: int) -> int:
    region, request = region_at(index), scratch(DeviceRequest)
    region.key_local = region.key_remote = region.key_handle = 0
    request.struct_size = REQUEST_BYTES
    request.address = region.start
    request.nbytes = region.end - region.start
    request.access = access
    request.memory = BTL_MEMORY_HOST
    return call_device(this_call, index, address_of(request))
