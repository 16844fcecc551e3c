"""The two functions of a device that is written in Python, or whose calls Python is to hear of. The GIL is held."""

from mpool._kernels.cache.device_calls import Call, DeviceRequest, cache_of
from mpool._kernels.cache.keys import key_of, store_key
from mpool._kernels.compiler.decorators import CInt, entry_point, kernel
from mpool._kernels.compiler.intrinsics import address_of, bindings, scratch
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import (
    call_method,
    call_with_two,
    is_tracing,
    new_reference,
    new_tuple,
    region_at,
)
from mpool._kernels.core.call_lock import device_of
from mpool._kernels.core.callbacks import RaisedError, restore_error, take_error
from mpool._native.layout import HOST_LIMIT, RAISED, REGION_DOMAIN, Object


@kernel
def keep_error(this_call: Call) -> CInt:
    """One that is no Exception, such as KeyboardInterrupt, is no answer of the device's. It also stays raised."""
    is_answer, error = c.PyErr_ExceptionMatches(bindings().exception_type), scratch(RaisedError)
    take_error(error)
    c.PyErr_NormalizeException(error.address_of_kind, error.address_of_value, error.address_of_traceback)
    this_call.error = new_reference(error.value)
    if error.traceback != 0:
        c.PyException_SetTraceback(error.value, error.traceback)
    restore_error(error)
    if is_answer:
        c.PyErr_Clear()
    else:
        device_of(cache_of(this_call)).was_interrupted = 1
    return RAISED


@kernel
def new_request(this_call: Call, request: DeviceRequest) -> Object:
    if request.address >= HOST_LIMIT:  # Only Python knows which memory a window stands for.
        index = c.PyLong_FromLongLong(int(this_call.region))
        asked = call_with_two(bindings().request_for, cache_of(this_call).python, index) if index != 0 else 0
        c.Py_DecRef(index)
        return asked
    asked = new_tuple(bindings().request_type, 4)
    if asked != 0:
        c.PyTuple_SetItem(asked, 0, c.PyLong_FromLongLong(request.address))
        c.PyTuple_SetItem(asked, 1, c.PyLong_FromLongLong(request.nbytes))
        c.PyTuple_SetItem(asked, 2, new_reference(c.PyTuple_GetItem(bindings().accesses, request.access)))
        c.PyTuple_SetItem(asked, 3, new_reference(bindings().host))
    return asked


@entry_point
def python_register(this_call: Call, request: DeviceRequest, unused: int) -> CInt:
    device, asked = device_of(cache_of(this_call)).python, new_request(this_call, request)
    key = call_method(bindings().name_register, device, asked, 0) if asked != 0 else 0
    c.Py_DecRef(asked)
    if key == 0:
        return keep_error(this_call)
    region = region_at(this_call.region)
    this_call.key_form = store_key(region, key)
    c.Py_DecRef(key)
    if is_tracing():  # By the slot, since regions may share an address.
        c.PyTraceMalloc_Track(REGION_DOMAIN, address_of(region), request.nbytes)
    return 0


@entry_point
def python_deregister(this_call: Call, unused: int, also_unused: int) -> CInt:
    device, key = device_of(cache_of(this_call)).python, key_of(this_call.region)
    result = call_method(bindings().name_deregister, device, key, 0) if key != 0 else 0
    c.Py_DecRef(key)
    if result == 0:
        return keep_error(this_call)
    c.Py_DecRef(result)
    if is_tracing():
        c.PyTraceMalloc_Untrack(REGION_DOMAIN, address_of(region_at(this_call.region)))
    return 0
