"""The books of the native transport in mpool/cache/books.c."""

import ctypes
import sys
from contextlib import contextmanager

import btl

THREADING = {"caller": 0, "serialized": 2, "concurrent": 4}
_COUNTS = """flags is_open inside registers deregisters attempts calls_after_close calls_side_by_side wrong_keys
    register_errno deregister_errno is_stalled signal most_live deregister_microseconds logged"""


class Books(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in _COUNTS.split()),
        ("log", ctypes.c_long * 2 * (1 << 16)),
        ("live", ctypes.c_long * (1 << 16)),
    )

    def __init__(self, library, threading="caller"):
        super().__init__(flags=THREADING[threading])
        self.transport = btl.from_library(library, options=str(ctypes.addressof(self)))
        self.transport.books = self

    @property
    def calls(self):
        """An address and a size for each, which is negative for a deregister."""
        return [tuple(line) for line in self.log[: self.logged]]

    @property
    def faults(self):
        counts = {
            name: getattr(self, name) for name in ("calls_after_close", "calls_side_by_side", "wrong_keys")
        }
        counts["still_registered"] = self.registers - self.deregisters
        return {name: count for name, count in counts.items() if count}


@contextmanager
def python_calls_to_the_device():
    calls = []

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_qualname in (
            "_NativeDevice.register",
            "_NativeDevice.deregister",
        ):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)
