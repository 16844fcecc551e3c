"""Transports: what registers memory with a device, and how one is found, loaded and unloaded.

The package has two layers. _core/ says what a transport is. Above it, and apart from each other, are _transports/
(the shipped ones, and how to add one), _adapters/ (transports made from the user's code) and _names/ (the name
service). _spi.py lists the private names that mpool may use.
"""

import sys as _sys
import typing as _typing

if _sys.platform != "linux":
    raise ImportError(f"btl runs on Linux only, and this is {_sys.platform}.")

from btl import _transports
from btl._adapters.functions import from_functions, from_status_functions
from btl._core import registry as _registry
from btl._core.contract import Component, Device
from btl._core.errors import ExhaustedError, TransportError, UnavailableError
from btl._core.regions import Access, Key, Request
from btl._core.registry import find, names, select

if _typing.TYPE_CHECKING:
    from btl._adapters.native import from_library, get_include
    from btl._core.discovery import Hints
    from btl._core.query import Offer, query
    from btl._names.client import NameClient
    from btl._names.server import NameServer
    from btl._transports.common.transfer import Transfer
    from btl._transports.cuda.device import Cuda
    from btl._transports.nixl.component import Nixl
    from btl._transports.ofi.component import Ofi
    from btl._transports.ofi.endpoint import Endpoint
    from btl._transports.ofi.window import Window
    from btl._transports.simulated.component import Simulated
    from btl._transports.ucx import Ucx
    from btl._transports.verbs import Verbs
else:
    # Most programs need none of these, so they do not pay for the imports.
    _ON_DEMAND = {
        "Cuda": "_transports.cuda.device",
        "Endpoint": "_transports.ofi.endpoint",
        "Hints": "_core.discovery",
        "NameClient": "_names.client",
        "NameServer": "_names.server",
        "Nixl": "_transports.nixl.component",
        "Offer": "_core.query",
        "Ofi": "_transports.ofi.component",
        "Simulated": "_transports.simulated.component",
        "Transfer": "_transports.common.transfer",
        "Ucx": "_transports.ucx",
        "Verbs": "_transports.verbs",
        "Window": "_transports.ofi.window",
        "from_library": "_adapters.native",
        "get_include": "_adapters.native",
        "query": "_core.query",
    }

    def __getattr__(name):
        return _registry.on_demand(__name__, _ON_DEMAND, name)

    def __dir__():
        return sorted({*globals(), *__all__})


_registry.set_sources(_transports.SHIPPED, _transports.BY_NAME_ONLY, "btl._adapters.native:from_library")

__all__ = [
    "Access",
    "Component",
    "Cuda",
    "Device",
    "Endpoint",
    "ExhaustedError",
    "Hints",
    "Key",
    "NameClient",
    "NameServer",
    "Nixl",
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
