"""All of the package's Python that depends on CPython's version or on its private names.

Each difference is chosen by "older than", so a version that is newer than we know takes the newest path. The
watcher's counterpart is `_watcher/c/ledger/cpython.c`.
"""

import ctypes
import sys
from sys import _current_frames, _getframe
from types import FrameType
from typing import Any

# These are aliases and not wrappers, so they add no frame of their own.
frame_at_depth = _getframe
frames_by_thread = _current_frames

_CO_OPTIMIZED = 1  # As in `inspect`, which is slow to import. It marks the code of a function.
_PYBUF_FULL_RO = 0x11C  # The request that any buffer can meet.
_PyBuffer = ctypes.c_size_t * 10  # As large as a Py_buffer, whose first field is the address.


def own_annotations(cls: type) -> dict[str, Any]:
    """Returns the annotations in the body of this class, in order."""
    if sys.version_info < (3, 14):
        return dict(vars(cls).get("__annotations__", {}))
    # From 3.14 they are evaluated on demand, and are no longer in the class's dictionary.
    return dict(cls.__annotations__)


def local_variables(frame: FrameType) -> dict[str, Any]:
    """Returns a function's variables, without making them live any longer. Other frames have none."""
    code = frame.f_code
    if not (code.co_flags & _CO_OPTIMIZED):
        return {}
    variables = dict(frame.f_locals)
    # Before 3.13, reading f_locals leaves a copy on the frame, which would keep the program's objects alive.
    # Empty it, unless a debugger or the program's own locals() is using it.
    if sys.version_info < (3, 13) and frame.f_trace is None and sys.getrefcount(frame.f_locals) == 2:
        copy = frame.f_locals
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
    return variables


def address_of(view: memoryview) -> int:
    """Returns where a view starts, even a read-only or strided one. Raises ValueError if it was released."""
    # A view that is exported cannot be released, and another thread may try to. So a copy is exported.
    with memoryview(view) as copy:
        buffer = _PyBuffer()
        ctypes.pythonapi["PyObject_GetBuffer"](ctypes.py_object(copy), buffer, _PYBUF_FULL_RO)
        address: int = buffer[0]
        ctypes.pythonapi["PyBuffer_Release"](buffer)
    return address


def wait_for_other_threads() -> None:
    """Waits for every thread that is not a daemon, as the interpreter does when it exits."""
    from threading import _shutdown  # type: ignore[attr-defined]

    _shutdown()
