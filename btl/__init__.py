"""Transports: what registers memory with a device, and how one is found, loaded and unloaded."""

from ._contract import Access, Component, Device, Key, Request
from ._errors import ExhaustedError, TransportError, UnavailableError
from ._functions import from_functions, from_status_functions
from ._registry import find, names, select

__all__ = [
    "Access",
    "Component",
    "Device",
    "ExhaustedError",
    "Key",
    "Request",
    "TransportError",
    "UnavailableError",
    "find",
    "from_functions",
    "from_status_functions",
    "names",
    "select",
]
