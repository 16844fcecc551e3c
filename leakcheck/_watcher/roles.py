"""How a library that keeps its own table, such as mpool, tells the watcher what a thread is doing.

Without this, what the library registers would be counted twice: in its table and in the watcher's. The watcher
exports a marker for each thread, and reads it at every call that it intercepts.
"""

import ctypes
import functools
from collections.abc import Callable
from enum import IntEnum
from typing import ParamSpec, TypeVar

from leakcheck._support.libc import libc

_MARKER_SYMBOL = "leakcheck_watcher_role"
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Role(IntEnum):
    PROGRAM = 0
    OPENS_OR_CLOSES = 1  # What a transport pins for itself is counted, and is no leak of the program's.
    REGISTERS = 2  # What is pinned is in the library's own table, so the watcher does not count it.


def role_finder() -> int:
    """For compiled code: the address of the C function that returns this thread's marker, or 0 with no watcher."""
    return ctypes.cast(getattr(libc, _MARKER_SYMBOL, None) or 0, ctypes.c_void_p).value or 0


def in_role(role: Role) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Marks the thread while the decorated function runs. With no watcher, the function is left as it is."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        if not hasattr(libc, _MARKER_SYMBOL):
            return function
        # PYFUNCTYPE keeps the GIL, which so short a call has no reason to give up.
        find_marker = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int))((_MARKER_SYMBOL, libc))

        @functools.wraps(function)
        def marked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            marker = find_marker().contents
            outer = marker.value
            try:
                marker.value = role
                return function(*arguments, **keywords)
            finally:
                marker.value = outer  # An assignment and not a call, so Ctrl-C cannot come before it.

        return marked

    return decorate
