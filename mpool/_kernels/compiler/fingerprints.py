"""Sums up all that Numba reads when it compiles one kernel, so that a rebuild compiles only the kernels that changed.

A kernel calls others by symbol, so it depends on their signatures and not on their bodies. It can reach a struct's
field, or a module's member, only by naming it.
"""

import ctypes
import hashlib
import importlib.util
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Annotated, Any, get_origin

import llvmlite
import numba

from mpool._kernels.compiler import assertions, decorators, intrinsics, structs
from mpool._kernels.compiler.decorators import KERNELS, Kernel
from mpool._kernels.compiler.words import word_type


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _fields() -> dict[str, list[str]]:
    """For each name, what it means in every struct that has a field of that name."""
    fields: dict[str, list[str]] = {}
    for layout in _subclasses(ctypes.Structure):
        for name, kind, *_ in vars(layout).get("_fields_", ()):
            meaning = f"{layout.__name__} {getattr(layout, name).offset} {kind.__name__}"
            fields.setdefault(name, []).append(
                f"{meaning} {word_type(inspect.get_annotations(layout).get(name))}"
            )
    return fields


def _names_in(code: CodeType) -> list[str]:
    inner = (name for value in code.co_consts if isinstance(value, CodeType) for name in _names_in(value))
    return [*code.co_names, *inner]


def _is_namesake(member: Any) -> bool:
    """A kernel cannot call a plain function or class, so one such as `mmap.mmap` only shares a name that it uses."""
    return inspect.isfunction(member) or (
        isinstance(member, type) and not issubclass(member, ctypes.Structure)
    )


def _describe(value: Any, names: list[str]) -> object:
    """Leaves out line numbers, so a kernel that has only moved is the same. `names` are those that it uses."""
    match value:
        case None | int() | float() | str() | bytes():
            return value
        case tuple() if type(value) is tuple:
            return [_describe(each, names) for each in value]
        case BuiltinFunctionType():
            return value.__module__, value.__qualname__
        case CodeType():
            return value.co_code, value.co_names, _describe(value.co_consts, names)
        case ModuleType():
            members = (name for name in names if name in vars(value) and not _is_namesake(vars(value)[name]))
            return {name: _describe(vars(value)[name], [n for n in names if n != name]) for name in members}
        case numba.types.ExternalFunction():
            return value.symbol, str(value.sig)
        case type() if issubclass(value, ctypes.Structure):
            return value.__name__, ctypes.sizeof(value)
        case _ if get_origin(value) is Annotated:
            return repr(value)
    for module in (assertions, intrinsics):
        for name, member in vars(module).items():
            if member is value:
                return module.__name__, name
    return os.urandom(16)  # Nothing is known of this kind of value, so the kernel is compiled every time.


def _compiler() -> object:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("[!.]*.py"))]
    modules = (assertions, decorators, intrinsics, structs)
    constants = [item for module in modules for item in vars(module).items() if isinstance(item[1], int)]
    versions = numba.__version__, llvmlite.__version__, importlib.util.MAGIC_NUMBER
    return sources, constants, versions


def fingerprints() -> dict[str, bytes]:
    """Returns each kernel's, by its name."""
    fields, compiler = _fields(), hashlib.sha256(repr(_compiler()).encode()).digest()

    def fingerprint(kernel: Kernel) -> bytes:
        function = kernel.function
        names = _names_in(function.__code__)
        cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
        used = tuple(function.__globals__.get(name) for name in names)
        named_fields = [sorted(fields.get(name.removeprefix(structs.ADDRESS_OF), ())) for name in names]
        inputs = _describe((function.__name__, str(kernel.signature), function.__code__, cells, used), names)
        return hashlib.sha256(repr((compiler, inputs, named_fields)).encode()).digest()

    return {name: fingerprint(kernel) for name, kernel in KERNELS.items()}
