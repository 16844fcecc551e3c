"""All that mpool's Python and kernels assume of the interpreter, and the check of it when the kernels load.

The kernels call CPython's public C functions, and touch only three things directly: an object's header, the fields of
our own classes with their buffer functions, and the hash that a new tuple caches. No version number is listed here.
The facts themselves are checked, so a later CPython works as long as they hold.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from mpool._base.errors import MpoolError

_WORD_BYTES = 8
_OBJECT_HEADER_BYTES = 2 * _WORD_BYTES  # A reference count and a type.
_TUPLE_HEADER_BYTES = _OBJECT_HEADER_BYTES + _WORD_BYTES  # And a length.

# From 3.14 a tuple caches its hash after its length. -1 means "not computed yet", so a tuple that a kernel has
# allocated as zeroes must be given that value. 0 where there is no such field.
TUPLE_HASH_OFFSET = _TUPLE_HEADER_BYTES if tuple.__basicsize__ > _TUPLE_HEADER_BYTES else 0

FASTCALL, KEYWORDS = 0x80, 0x2
_LONG_LONG_MEMBER = 17
_GET_BUFFER_SLOT, _MEMBERS_SLOT = 1, 72
_BUFFER_PROCEDURES_OFFSET = 20 * _WORD_BYTES  # Of a class's `tp_as_buffer`.
_MAY_BE_SUBCLASSED = 1 << 10


_prototype = functools.cache(ctypes.PYFUNCTYPE)  # Making one takes longer than making a builtin with it.


def interpreter_function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Makes a private prototype, because `ctypes.pythonapi`'s own are shared with the whole process."""
    return _prototype(result, *arguments)((name, ctypes.pythonapi))


_add_reference = interpreter_function("Py_IncRef", None, ctypes.py_object)
capsule_pointer = interpreter_function(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)
new_capsule = interpreter_function(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)


def immortal(value: object) -> int:
    """Keeps an object until the process ends, through the interpreter's shutdown too. Returns its address."""
    _add_reference(value)
    return id(value)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _MemberDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("offset", ctypes.c_ssize_t),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.c_void_p),
    )


def _define(name: str, code: int, flags: int, doc: str) -> int:
    definition = _MethodDef(name.encode(), code, flags, doc.encode())
    immortal(definition)
    return ctypes.addressof(definition)


def builtin_function(name: str, code: int) -> object:
    new = interpreter_function("PyCFunction_NewEx", ctypes.py_object, *[ctypes.c_void_p] * 3)
    return new(_define(name, code, FASTCALL, ""), None, None)


def builtin_method(cls: type, name: str, code: int, doc: str) -> object:
    new = interpreter_function("PyDescr_NewMethod", ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
    return new(cls, _define(name, code, FASTCALL | KEYWORDS, doc))


def export_buffers(cls: type, get: int, release: int) -> None:
    """Gives a class these two C functions as its buffer protocol. Before 3.12 a class cannot define one in Python."""

    def procedures(of: type) -> int:
        return ctypes.c_size_t.from_address(id(of) + _BUFFER_PROCEDURES_OFFSET).value

    slot = interpreter_function("PyType_GetSlot", ctypes.c_size_t, ctypes.py_object, ctypes.c_int)
    is_in_class = id(cls) < procedures(cls) < id(cls) + type.__basicsize__
    if not is_in_class or ctypes.c_size_t.from_address(procedures(bytes)).value != slot(
        bytes, _GET_BUFFER_SLOT
    ):
        raise unsupported("it lays out classes in a way that mpool does not know")
    (ctypes.c_size_t * 2).from_address(procedures(cls))[:] = [get, release]


_laid_out: dict[type, Any] = {}


def _object_fields(fields: Any) -> list[str]:
    return [name for name, kind in fields._fields_ if kind is ctypes.c_void_p]


def class_laid_out_as(fields: Any) -> type:
    """Makes a class whose instances lie in memory as the struct says. Field `x` is the attribute `_x`.

    The struct has the object's header, then its integers, and then its objects in alphabetical order, which is how
    the interpreter lays out `__slots__`.
    """
    objects = _object_fields(fields)
    integers = [name for name, _ in fields._fields_[2:] if name not in objects]
    # A free-threaded build has a longer header. `check_interpreter` refuses it, but the import makes a few instances
    # before that, and their integers must not lie on the header.
    extra = object.__basicsize__ - _OBJECT_HEADER_BYTES
    members = (_MemberDef * (len(integers) + 1))(
        *(
            _MemberDef(f"_{name}".encode(), _LONG_LONG_MEMBER, getattr(fields, name).offset + extra)
            for name in integers
        )
    )
    slots = (ctypes.c_ssize_t * 4)(_MEMBERS_SLOT, ctypes.addressof(members))
    size = getattr(fields, objects[0]).offset + extra
    spec = _TypeSpec(b"mpool._Integers", size, 0, _MAY_BE_SUBCLASSED, ctypes.addressof(slots))
    immortal((members, spec))
    base = interpreter_function("PyType_FromSpec", ctypes.py_object, ctypes.c_void_p)(ctypes.addressof(spec))
    cls = type(f"_{fields.__name__}", (base,), {"__slots__": [f"_{name}" for name in objects]})
    _laid_out[cls] = fields
    return cls


def _lies_as_declared(cls: type, fields: Any) -> bool:
    instance, values = cls(), {name: object() for name in _object_fields(fields)}
    for name, value in values.items():
        setattr(instance, f"_{name}", value)
    seen = fields.from_address(id(instance))
    return seen.type == id(cls) and all(getattr(seen, name) == id(value) for name, value in values.items())


def _tuples_lie_as_assumed() -> bool:
    if not TUPLE_HASH_OFFSET:
        return True
    fresh = tuple(range(3))
    cached = ctypes.c_ssize_t.from_address(id(fresh) + TUPLE_HASH_OFFSET)
    is_one_field_larger = tuple.__basicsize__ == TUPLE_HASH_OFFSET + _WORD_BYTES
    return is_one_field_larger and cached.value == -1 and hash(fresh) == cached.value


def remembered_levels(logger: object) -> dict[int, bool] | None:
    """The dict in which a plain logger notes whether it takes each level. `logging` empties it at any change."""
    levels = getattr(logger, "_cache", None)
    return levels if type(logger) is sys.modules["logging"].Logger and type(levels) is dict else None


def unsupported(missing: str) -> MpoolError:
    version = ".".join(map(str, sys.version_info[:2]))
    return MpoolError(f"mpool cannot run on this build of Python {version}: {missing}.")


def check_interpreter() -> None:
    """Raises, before any kernel has run, where the kernels would misread the interpreter's objects."""
    if "t" in sys.abiflags:
        raise unsupported("it is free-threaded, and mpool needs the ordinary build, which has the GIL")
    if object.__basicsize__ != _OBJECT_HEADER_BYTES:
        raise unsupported(f"its objects have a header of {object.__basicsize__} bytes, and mpool needs 16")
    if not all(_lies_as_declared(cls, fields) for cls, fields in _laid_out.items()):
        raise unsupported("it lays out `__slots__` in a way that mpool does not know")
    if not _tuples_lie_as_assumed():
        raise unsupported("it lays out tuples in a way that mpool does not know")
