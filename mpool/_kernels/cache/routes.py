"""Whether a device's own functions are called, or the trampolines, which let Python hear of each call. The GIL is held.

A thread that has the GIL decides this before each call. A C thread cannot, so it goes by the last decision.
"""

from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import bindings
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import ask, is_tracing, type_of
from mpool._kernels.core.call_lock import device_of
from mpool._native.layout import Cache, Object


@inlined
def is_logged(cache: Cache) -> int:
    """Whether the logger takes debug messages, or -1 with an exception set. Python is asked only if it may."""
    levels = bindings().log_levels
    if levels != 0:
        is_quiet = c.PyDict_GetItem(levels, bindings().debug_level) == bindings().false
    else:
        is_quiet = c.PyDict_GetItem(bindings().modules, bindings().name_logging) == 0
    return 0 if is_quiet else ask(bindings().wants_debug, cache.python, 0)


@kernel
def is_method_of(device: Object, name: Object, function: Object) -> bool:
    """Whether this function is still behind the device's method. A program that wraps one must see every call."""
    method = c.PyObject_GetAttr(device, name)
    is_same = (
        method != 0 and type_of(method) == bindings().method_type and c.PyMethod_Function(method) == function
    )
    c.Py_DecRef(method)
    return is_same


@builtin
def choose_route(cache: Cache) -> int:
    """Returns False with an exception set."""
    device, logged = device_of(cache), is_logged(cache)
    if logged < 0:
        return False
    is_fit = (
        device.functions != 0
        and not (logged or is_tracing())
        and is_method_of(device.python, bindings().name_register, device.register_method)
        and is_method_of(device.python, bindings().name_deregister, device.deregister_method)
    )
    # No Python runs in these three lines, so no other thread can add a callback meanwhile.
    has_callbacks = c.PyList_Size(cache.callbacks) != 0
    cache.is_native = is_fit and not has_callbacks
    cache.is_overheard = logged or has_callbacks or cache.is_fenced
    # A Ctrl-C that is waiting is raised now. At the first line of a device's deregister, it would cost the region.
    return c.PyErr_Occurred() == 0 and (cache.is_native or c.Py_MakePendingCalls() == 0)
