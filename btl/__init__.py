"""Transports: what registers memory with a device, and how one is found, loaded and unloaded."""

import typing as _typing

from ._contract import Access, Component, Device, Key, Request
from ._errors import ExhaustedError, TransportError, UnavailableError
from ._functions import from_functions, from_status_functions
from ._native import from_library, get_include
from ._registry import find, names, select

if _typing.TYPE_CHECKING:
    from ._simulated import Simulated
else:

    def __getattr__(name):
        # Only tests and replays need it, so other programs do not pay for its import.
        if name == "Simulated":
            from ._simulated import Simulated

            return Simulated
        raise AttributeError(f"module 'btl' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Access",
    "Component",
    "Device",
    "ExhaustedError",
    "Key",
    "Request",
    "Simulated",
    "TransportError",
    "UnavailableError",
    "find",
    "from_functions",
    "from_library",
    "from_status_functions",
    "get_include",
    "names",
    "select",
]
