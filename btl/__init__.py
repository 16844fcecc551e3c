"""Transports: what registers memory with a device, and how one is found, loaded and unloaded."""

import typing as _typing

from ._contract import Access, Component, Device, Key, Request
from ._errors import ExhaustedError, TransportError, UnavailableError
from ._functions import from_functions, from_status_functions
from ._native import from_library, get_include
from ._registry import find, names, select

if _typing.TYPE_CHECKING:
    from ._discovery import Hints
    from ._query import Offer, query
    from ._simulated import Simulated
else:
    # Most programs need none of these, so they do not pay for the imports.
    _ON_DEMAND = {
        "Hints": "_discovery",
        "Offer": "_query",
        "Simulated": "_simulated",
        "query": "_query",
    }

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'btl' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"btl.{_ON_DEMAND[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Access",
    "Component",
    "Device",
    "ExhaustedError",
    "Hints",
    "Key",
    "Offer",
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
    "query",
    "select",
]
