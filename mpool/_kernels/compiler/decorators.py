"""The decorators that make a function a kernel, or declare one of C's.

Each kernel is compiled alone, with the signature that its annotations give, and calls the others by symbol.
That keeps the build short; LLVM inlines across them once they are linked.
"""

import ctypes
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_origin

from numba import types

from mpool._kernels.compiler.structs import StructAt
from mpool._kernels.compiler.words import word_type

Function = TypeVar("Function", bound=Callable[..., Any])
CInt = Annotated[int, ctypes.c_int32]

KERNEL_PREFIX = "mpool_"
EXTERNAL_PREFIX = "external_"  # Numba declares some of the same functions itself, with other types.


def _numba_type(hint: Any) -> Any:
    if get_origin(hint) is Annotated:
        return types.int32 if hint == CInt else word_type(hint)
    return {int: types.int64, bool: types.int64, float: types.float64, None: types.void}.get(
        hint
    ) or StructAt(hint)


def declare(prefix: str, function: Callable[..., Any]) -> Any:
    hints = inspect.get_annotations(function)
    result = _numba_type(hints.pop("return"))
    return types.ExternalFunction(prefix + function.__name__, result(*map(_numba_type, hints.values())))


class Kernel(NamedTuple):
    function: Callable[..., Any]
    signature: Any
    role: str


KERNELS: dict[str, Kernel] = {}
EXTERNALS: list[str] = []
LOCK_CHANGES: dict[str, bool] = {}  # For the kernels that take or drop the lock, whether they return with it.


def _register(role: str, function: Function) -> Function:
    declared = declare(KERNEL_PREFIX, function)
    assert function.__name__ not in KERNELS, f"two kernels are named {function.__name__}"
    KERNELS[function.__name__] = Kernel(function, declared.sig, role)
    return cast(Function, declared)


def kernel(function: Function) -> Function:
    """Called by other kernels only."""
    return _register("internal", function)


def inlined(function: Function) -> Function:
    """A kernel on a hit path, always compiled into its callers."""
    return _register("inlined", function)


def outlined(function: Function) -> Function:
    """The slow side of a hit path, never compiled into it."""
    return _register("outlined", function)


def builtin(function: Function) -> Function:
    """Also called from Python, with the GIL: structs by address, and a returned `Object` is a new reference."""
    return _register("builtin", function)


def entry_point(function: Function) -> Function:
    """Called through its address, by C or by the interpreter."""
    return _register("entry point", function)


def takes_lock(function: Function) -> Function:
    """Marks a kernel that is called without the lock, and returns with it. It goes above the other decorator."""
    LOCK_CHANGES[cast(Any, function).symbol.removeprefix(KERNEL_PREFIX)] = True
    return function


def drops_lock(function: Function) -> Function:
    """The opposite. A kernel that drops the lock and takes it again needs no mark."""
    LOCK_CHANGES[cast(Any, function).symbol.removeprefix(KERNEL_PREFIX)] = False
    return function


def declare_externals(module: dict[str, Any]) -> None:
    """Makes each function that a module defines stand for the one of that name in libc or the interpreter."""
    for name, function in module.items():
        if inspect.isfunction(function) and function.__globals__ is module:
            EXTERNALS.append(name)
            module[name] = declare(EXTERNAL_PREFIX, function)
