"""Transports: what registers memory with a device, and how one is found, loaded and unloaded."""

import sys as _sys
import typing as _typing

if _sys.platform != "linux":
    raise ImportError(f"btl runs on Linux only, and this is {_sys.platform}.")

from ._contract import Access, Component, Device, Key, Request
from ._errors import ExhaustedError, TransportError, UnavailableError
from ._functions import from_functions, from_status_functions
from ._native import from_library, get_include
from ._registry import find, names, select

if _typing.TYPE_CHECKING:
    from ._discovery import Hints
    from ._names.client import NameClient
    from ._names.server import NameServer
    from ._ofi.component import Ofi
    from ._ofi.endpoint import Endpoint
    from ._ofi.transfer import Transfer
    from ._ofi.window import Window
    from ._query import Offer, query
    from ._simulated import Simulated
    from ._ucx import Ucx
    from ._verbs import Verbs
else:
    # Most programs need none of these, so they do not pay for the imports.
    _ON_DEMAND = {
        "Endpoint": "_ofi.endpoint",
        "Hints": "_discovery",
        "NameClient": "_names.client",
        "NameServer": "_names.server",
        "Offer": "_query",
        "Ofi": "_ofi.component",
        "Simulated": "_simulated",
        "Transfer": "_ofi.transfer",
        "Ucx": "_ucx",
        "Verbs": "_verbs",
        "Window": "_ofi.window",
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
    "Endpoint",
    "ExhaustedError",
    "Hints",
    "Key",
    "NameClient",
    "NameServer",
    "Offer",
    "Ofi",
    "Request",
    "Simulated",
    "Transfer",
    "TransportError",
    "Ucx",
    "UnavailableError",
    "Verbs",
    "Window",
    "find",
    "from_functions",
    "from_library",
    "from_status_functions",
    "get_include",
    "names",
    "query",
    "select",
]
