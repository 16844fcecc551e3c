"""The kernels' part in `mpool._state.waits`: counting calls until the next poll, and asking for one."""

from mpool._kernels.compiler.decorators import builtin, inlined, kernel, outlined
from mpool._kernels.compiler.intrinsics import bindings, tables
from mpool._kernels.core import externals as c
from mpool._native.layout import Object


@outlined
def count_towards_poll() -> bool:
    left = tables().calls_until_poll
    tables().calls_until_poll = left - 1
    if left > 1:
        return True
    result = c.PyObject_CallNoArgs(bindings().poll_due)
    if result == 0:  # Ctrl-C may have come before it asked for the next poll.
        tables().calls_until_poll = 1
    c.Py_DecRef(result)
    return result != 0


@inlined
def poll_if_due() -> bool:
    """Each register and alloc begins with this. Returns False with an exception set."""
    return tables().calls_until_poll == 0 or count_towards_poll()


@kernel
def poll_at_next_call(waiter: Object) -> None:
    if c.PySet_Add(bindings().due, waiter) != 0:
        c.PyErr_Clear()
    tables().calls_until_poll = 1


@builtin
def count_call() -> None:
    """The same for a method that no kernel stands in for."""
    poll_if_due()
