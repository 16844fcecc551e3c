"""Transports: what registers memory with a device, and how one is found, loaded and unloaded."""

from ._contract import Access, Component, Device, Key, Request
from ._errors import ExhaustedError, TransportError, UnavailableError
from ._functions import from_functions, from_status_functions
from ._native import from_library, get_include
from ._registry import find, names, select
from ._simulated import Simulated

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
