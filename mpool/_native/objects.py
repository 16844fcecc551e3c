"""Python classes whose fields the kernels read and write directly, and whose hot methods they stand in for."""

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from mpool._native.layout import Bindings, HandleFields, OwnerFields
from mpool._native.loader import immortal, interpreter_function, native

Method = TypeVar("Method", bound=Callable[..., Any])

_LONG_LONG = 17
_MEMBERS_SLOT = 72
_MAY_BE_SUBCLASSED = 1 << 10
_WORD = ctypes.c_ssize_t


class _Member(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("offset", _WORD),
        ("flags", ctypes.c_int),
        ("doc", _WORD),
    )


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.c_void_p),
    )


def _base_class(fields: Any) -> type:
    """A class that lies in memory as `fields` says. Each field is an attribute with a leading underscore."""
    integers = [name for name, kind in fields._fields_[2:] if kind is not ctypes.c_void_p]
    objects = [name for name, kind in fields._fields_ if kind is ctypes.c_void_p]
    assert objects == sorted(objects), "the interpreter lays slots out in alphabetical order"
    members = (_Member * (len(integers) + 1))(
        *(_Member(f"_{name}".encode(), _LONG_LONG, getattr(fields, name).offset) for name in integers)
    )
    slots = (_WORD * 4)(_MEMBERS_SLOT, ctypes.addressof(members))
    size = getattr(fields, objects[0]).offset
    spec = _TypeSpec(b"mpool._Integers", size, 0, _MAY_BE_SUBCLASSED, ctypes.addressof(slots))
    immortal((members, spec))
    base = interpreter_function("PyType_FromSpec", ctypes.py_object, ctypes.c_void_p)(ctypes.addressof(spec))
    return type(f"_{fields.__name__}", (base,), {"__slots__": [f"_{name}" for name in objects]})


if TYPE_CHECKING:

    class Handle:
        _table: int
        _ticket: int
        _address: int
        _nbytes: int
        _site: int
        _end_site: int
        _flags: int
        _revokes: int
        _leases: int
        _kept: object
        _owner: Any
        _parts: Any

    class Owner:
        _cache_table: int
        _heap_table: int
        _heap: object

else:
    Handle = _base_class(HandleFields)
    Owner = _base_class(OwnerFields)

_accelerated: list[tuple[type, str, str]] = []


def accelerate(cls: type, **kernels: str) -> None:
    """Once they are loaded, these kernels stand in for these methods, and hand them what they cannot serve."""
    _accelerated.extend((cls, name, kernel) for name, kernel in kernels.items())


def _docstring(function: Any) -> str:
    """With the header from which `inspect.signature` reads a builtin's parameters."""
    code, defaults = function.__code__, function.__kwdefaults__ or {}
    words = ["$self", *code.co_varnames[1 : code.co_argcount]]
    if defaults:
        words += ["*", *(f"{name}={value!r}" for name, value in defaults.items())]
    return f"{function.__name__}({', '.join(words)})\n--\n\n{function.__doc__ or ''}"


def install_fast_methods(bindings: Bindings) -> None:
    while _accelerated:
        cls, name, kernel = _accelerated[-1]
        function = vars(cls).get(name)
        if hasattr(function, "__code__") and hasattr(bindings, kernel):
            setattr(bindings, kernel, immortal(function))
        if function is None or hasattr(function, "__code__"):
            setattr(
                cls,
                name,
                native.method(cls, name, f"mpool_{kernel}", _docstring(function) if function else ""),
            )
        _accelerated.pop()
