"""The one table of what compiled code serves, and of the Python objects that it needs.

A kernel stands in for each method below. It serves the common call without entering Python, and hands any other to
the Python method that it replaced. A method that the program has wrapped or replaced is left as the program made it.
"""

import _tracemalloc
import sys
import threading
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple, TypeGuard

import btl
from leakcheck._spi import role_finder
from mpool._api import c_table
from mpool._api.allocating import Allocating
from mpool._api.block import Block, after_free
from mpool._api.element_order import order_of
from mpool._api.pins import Pin
from mpool._api.pool import Pool
from mpool._api.registration import Registration
from mpool._base.settings import CACHE_MODES
from mpool._cache import owner_ends
from mpool._cache.cache import Cache
from mpool._cache.index import MODE_NUMBERS
from mpool._cache.segments import Segment
from mpool._freshness import owners, storages
from mpool._heap import arrays, views
from mpool._heap.arena import free_automatic
from mpool._heap.borrowed import lies_under_a_heap
from mpool._heap.lease import AutomaticBlock, Lease
from mpool._native.cpython import TUPLE_HASH_OFFSET, builtin_method, export_buffers, immortal
from mpool._native.handles import Owner
from mpool._native.layout import Bindings
from mpool._native.loader import native, symbol_address
from mpool._state.call_sites import call_sites
from mpool._state.log import DEBUG
from mpool._state.operations import deferred, own_threads
from mpool._state.waits import due, poller


class Served(NamedTuple):
    cls: type
    method: str
    kernel: str  # An entry point. If `Bindings` has a field of this name, the Python method goes there.


SERVED_METHODS = [
    Served(Allocating, "alloc", "heap_alloc"),
    Served(Allocating, "try_alloc", "heap_try_alloc"),
    Served(Allocating, "empty", "heap_empty"),
    Served(Pool, "register", "pool_register"),
    Served(Pool, "register_range", "pool_register_range"),
    Served(Pool, "pin", "pool_pin"),
    Served(Registration, "release", "registration_release"),
    Served(Registration, "__enter__", "handle_enter"),
    Served(Registration, "__exit__", "registration_exit"),
    Served(Block, "free", "block_free"),
    Served(Block, "__enter__", "handle_enter"),
    Served(Block, "__exit__", "block_exit"),
    Served(Lease, "__del__", "end_lease"),  # These have no Python method.
    Served(AutomaticBlock, "__del__", "end_automatic"),
    Served(owners.ArrayLoan, "__del__", "end_loan"),
    Served(Owner, "__call__", "owner_died"),
]
# For a property, the kernel is a builtin that stands in for its getter.
SERVED_PROPERTIES = [
    Served(Block, "key", "block_key"),
    *(
        Served(Registration, name, f"registration_{name}")
        for name in ("address", "generation", "key", "offset", "runs", "segments")
    ),
]


def _telling(event: str) -> Callable[[Any, int], None]:
    """What the kernels call for a runtime that is being recorded. A forked child has no observer."""

    def tell(handle: Any, number: int) -> None:
        if observer := handle._parent.context.observer:
            getattr(observer, event)(handle, number)

    return tell


# By their names in `Bindings`.
_OBJECTS: dict[str, object] = {
    "none": None,
    "true": True,
    "int_type": int,
    "key_type": btl.Key,
    "registration_type": Registration,
    "pin_type": Pin,
    "order_of": order_of,
    "segment_type": Segment,
    "block_type": Block,
    "is_tracing": _tracemalloc.is_tracing,
    "intern_site": lambda frame, depth: call_sites().intern(frame, depth),
    "wants_debug": lambda cache, _: cache.log.wants(DEBUG),
    "debug_level": DEBUG,
    "modules": sys.modules,
    "method_type": MethodType,
    "request_for": Cache.request_for,
    "after_register": Cache.after_register,
    "before_deregister": lambda cache, index: cache.queue.before_deregister(index),
    "catch_up": lambda cache, patient: cache.queue.catch_up(patient),
    "refuse": Cache.refuse,
    "window_of": owner_ends.window_of,
    "owner_ended": owner_ends.owner_ended,
    "plan": lambda handle, request: handle._plan(request),
    "keep_for_teardown": lambda handle, _: handle._parent.queue.keep_for_teardown(
        getattr(handle, "_kept", None)
    ),
    "observe_register": _telling("registered"),
    "observe_end": _telling("ended"),
    "observe_alloc": _telling("allocated"),
    "deferred": deferred,
    "own_threads": own_threads,
    "loan_type": owners.ArrayLoan,
    "request_type": btl.Request,
    "accesses": tuple(map(btl.Access, range(btl.Access.ALL + 1))),
    "host": "host",
    "exception_type": Exception,
    "after_free": after_free,
    "due": due,
    "poll_due": lambda: poller().poll(),
    "c_miss": c_table.serve_miss,
    "c_catch_up": c_table.catch_up,
    "bytes_type": bytes,
    "bytearray_type": bytearray,
    "memoryview_type": memoryview,
    "lease_type": Lease,
    "owner_type": Owner,
    "raw_owner": owners.RAW,
    "unknown_owner": owners.UNKNOWN,
    "owners": owners.live_owners,
    "active_threads": vars(threading)["_active"],
    "array_handlers": owners.array_handlers,
    "wrap_array_handler": owners.wrap_array_handler,
    "adopt_owner": owners.adopt,
    "after_owner_end": owner_ends.after_owner_end,
    **{name: sys.intern(name.removeprefix("name_")) for name in vars(Bindings) if name.startswith("name_")},
    "access_type": btl.Access,
    "refusal_types": (BufferError, RuntimeError, TypeError, ValueError),
    "modes": {mode: MODE_NUMBERS[mode] for mode in CACHE_MODES},
    "false": False,
    "zero": 0,
    "float_type": float,
    "str_type": str,
    "automatic_type": AutomaticBlock,
    "free_automatic": free_automatic,
    "exporter_of": views.exporter_of,
    "tensor_over": views.tensor_over,
    "item_types": arrays.item_types,
    "pooled_arrays": arrays.pooled_arrays,
    "array_source": arrays.array_source,
    "make_array_room": arrays.make_array_room,
}


def _is_the_original(function: Any, served: Served) -> TypeGuard[FunctionType]:
    """Judged by its code, since a wrapper made with `functools.wraps` has the original's names."""
    return (
        isinstance(function, FunctionType)
        and function.__code__.co_qualname == f"{served.cls.__name__}.{served.method}"
        and function.__globals__.get("__name__") == served.cls.__module__
    )


def _docstring(function: FunctionType) -> str:
    """Its docstring, under the header from which `inspect.signature` reads a builtin's parameters."""
    code, defaults = function.__code__, function.__kwdefaults__ or {}
    words = ["$self", *code.co_varnames[1 : code.co_argcount]]
    if defaults:
        words += ["*", *(f"{name}={value!r}" for name, value in defaults.items())]
    return f"{function.__name__}({', '.join(words)})\n--\n\n{function.__doc__ or ''}"


def install() -> None:
    """Every new runtime calls this. It changes nothing that is in place already, so an interrupted call does no
    harm."""
    bindings = native.bindings
    bindings.tuple_hash_offset = TUPLE_HASH_OFFSET
    bindings.main_thread = threading.main_thread().ident or 0
    bindings.watcher_role = role_finder()
    bindings.python_register = symbol_address("python_register")
    bindings.python_deregister = symbol_address("python_deregister")
    storages.holder_checks[:] = [lies_under_a_heap, owner_ends.is_held]
    for name, value in _OBJECTS.items():
        if not getattr(bindings, name):
            setattr(bindings, name, immortal(value))
    export_buffers(Block, symbol_address("get_buffer"), symbol_address("release_buffer"))
    for cls in (Lease, AutomaticBlock):
        export_buffers(cls, symbol_address("get_buffer"), 0)
    for served in SERVED_PROPERTIES:
        getter = getattr(vars(served.cls).get(served.method), "fget", None)
        if _is_the_original(getter, served):
            setattr(bindings, served.kernel, immortal(getter))
            setattr(served.cls, served.method, property(getattr(native, served.kernel), doc=getter.__doc__))
    for served in SERVED_METHODS:
        function, doc = vars(served.cls).get(served.method), ""
        if _is_the_original(function, served):
            doc = _docstring(function)
            if hasattr(bindings, served.kernel):
                setattr(bindings, served.kernel, immortal(function))
        elif function is not None:
            continue
        # The interpreter has a short cut for a method that belongs to the object's very class, so each gets its own.
        heirs = Allocating.__subclasses__() if served.cls is Allocating else []
        for kind in [served.cls, *(heir for heir in heirs if served.method not in vars(heir))]:
            setattr(
                kind, served.method, builtin_method(kind, served.method, symbol_address(served.kernel), doc)
            )
