"""Calling Python from where no exception can go: a C caller, or the deallocation of an object.

A signal handler may run during such a call and raise. Dropping its exception would lose a Ctrl-C or a SIGTERM, so it
is raised again as soon as the main thread is back in Python.
"""

from leakcheck._spi import Struct, c_struct
from mpool._kernels.compiler.decorators import builtin, entry_point, kernel
from mpool._kernels.compiler.intrinsics import bindings, entry_address, scratch
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import call_with_two, type_of
from mpool._native.layout import Object


@c_struct
class RaisedError(Struct):
    kind: Object
    value: Object
    traceback: Object


@entry_point
def raise_again(error: Object) -> int:
    c.PyErr_SetObject(type_of(error), error)
    c.Py_DecRef(error)
    return -1


@kernel
def take_error(error: RaisedError) -> None:
    c.PyErr_Fetch(error.address_of_kind, error.address_of_value, error.address_of_traceback)


@kernel
def restore_error(error: RaisedError) -> None:
    c.PyErr_Restore(error.kind, error.value, error.traceback)


@kernel
def postpone_error(function: Object, error: RaisedError) -> None:
    """Signal handlers run on the main thread only, so on any other the error is just shown."""
    if c.pthread_self() != bindings().main_thread:
        c.PyErr_Restore(error.kind, error.value, error.traceback)
        c.PyErr_WriteUnraisable(function)
        return
    c.PyErr_NormalizeException(error.address_of_kind, error.address_of_value, error.address_of_traceback)
    c.Py_DecRef(error.kind)
    c.Py_DecRef(error.traceback)
    if c.Py_AddPendingCall(entry_address("raise_again"), error.value) != 0:
        c.Py_DecRef(error.value)


@kernel
def ask_aside(function: Object, argument: Object, number: int, must_finish: bool) -> Object:
    """Returns `function(argument, number)`, or 0 if it failed. An exception that was being raised is left as it was.

    With `must_finish`, a call that a signal handler cut short is made once more.
    """
    earlier, error = scratch(RaisedError), scratch(RaisedError)
    take_error(earlier)
    boxed = c.PyLong_FromLongLong(number)
    result = call_with_two(function, argument, boxed) if boxed != 0 else 0
    if result == 0:
        take_error(error)
        if must_finish and boxed != 0:
            result = call_with_two(function, argument, boxed)
            c.PyErr_Clear()
        postpone_error(function, error)
    c.Py_DecRef(boxed)
    c.PyErr_Restore(earlier.kind, earlier.value, earlier.traceback)
    return result


@kernel
def call_aside(function: Object, argument: Object, number: int, must_finish: bool) -> None:
    """The same for a function that returns None, and for a caller that may not have the GIL."""
    state = c.PyGILState_Ensure()
    c.Py_DecRef(ask_aside(function, argument, number, must_finish))
    c.PyGILState_Release(state)


@builtin
def call_to_the_end(function: Object, argument: Object) -> None:
    """Lets a weak reference's callback run `function(argument, 0)`, and lose no Ctrl-C."""
    call_aside(function, argument, 0, True)
