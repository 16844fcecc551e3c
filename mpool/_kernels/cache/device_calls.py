"""Calling a native device from a kernel, with no GIL and without the lock.

This is the gate's compiled half. A kernel counts itself in `Cache.native_calls` before it touches the device, and
teardown waits until that count is zero, so a transport is never unloaded under a call.
"""

import ctypes
import errno

from leakcheck._spi import I32, I64, Role, Struct, layout
from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import (
    address_of,
    at,
    atomic_add,
    atomic_load,
    bindings,
    call,
    load32,
    scratch,
    store32,
)
from mpool._kernels.core.basics import require_no_lock
from mpool._kernels.core.bits import has_any, low_half
from mpool._kernels.core.call_lock import holds_call_lock
from mpool._native.layout import CLOSED_TO_CALLS, Cache, Device, DeviceFunctions, Region

REGISTERS = int(Role.REGISTERS)
BTL_MEMORY_HOST = 1


@layout
class DeviceRequest(Struct):
    """btl_request."""

    struct_size: I64
    address: I64
    nbytes: I64
    access: I32
    memory: I32
    memory_id: I32
    padding: I32


@layout
class DeviceKey(Struct):
    """btl_key."""

    local: I64
    remote: I64
    handle: I64


REQUEST_BYTES = ctypes.sizeof(DeviceRequest)


@inlined
def end_native_calls(cache: Cache) -> None:
    """The device may be gone from here on."""
    atomic_add(cache.address_of_native_calls, -1)


@inlined
def begin_native_calls(cache: Cache) -> bool:
    """Closing sets its flag in the same word as the count, so either it sees this thread, or this thread sees it."""
    if not cache.may_call_device:
        return False
    if has_any(atomic_add(cache.address_of_native_calls, 1), CLOSED_TO_CALLS):
        end_native_calls(cache)
        return False
    return True


@builtin
def count_native_calls(cache: Cache) -> int:
    return atomic_load(cache.address_of_native_calls) & ~CLOSED_TO_CALLS


@inlined
def functions_of(cache: Cache) -> DeviceFunctions:
    return at(DeviceFunctions, at(Device, cache.device).functions)


@kernel
def call_device(cache: Cache, function: int, first: int, second: int) -> int:
    """Returns 0 or an errno."""
    require_no_lock()
    require((cache.native_calls & ~CLOSED_TO_CALLS) > 0, "every call to a device is counted")
    device = at(Device, cache.device)
    if function == 0:
        return errno.EBADF
    marker = call(bindings().watcher_role, 0, 0, 0) if bindings().watcher_role != 0 else 0
    outer_role = load32(marker) if marker != 0 else 0
    if marker != 0:
        store32(marker, REGISTERS)
    if not device.is_concurrent:
        require(holds_call_lock(device), "a device that takes one call at a time is called under its lock")
        device.caller = device.holder
    status = low_half(call(function, functions_of(cache).context, first, second))
    if not device.is_concurrent:
        device.caller = 0
    if marker != 0:
        store32(marker, outer_role)
    return abs(status)


@inlined
def register_with_device(cache: Cache, start: int, end: int, access: int, key: DeviceKey) -> int:
    request = scratch(DeviceRequest)
    request.struct_size = REQUEST_BYTES
    request.address = start
    request.nbytes = end - start
    request.access = access
    request.memory = BTL_MEMORY_HOST
    return call_device(cache, functions_of(cache).register, address_of(request), address_of(key))


@inlined
def deregister_from_device(cache: Cache, region: Region) -> int:
    return call_device(cache, functions_of(cache).deregister, region.address_of_key_local, 0)
