"""Loads the kernels' shared library, which was compiled when the package was built."""

import ctypes
import functools
from types import ModuleType
from typing import cast

from mpool._base.errors import MpoolError
from mpool._native.cpython import builtin_function, check_interpreter
from mpool._native.functions import CompiledFunctions
from mpool._native.layout import PAGE, Bindings
from mpool._native.target import BUILTIN_PREFIX, SYMBOL_TABLE, is_checked_build, kernels_library

# The interpreter looks up a module's attributes faster than any other object's. It is empty until `load_kernels`.
native = cast(CompiledFunctions, ModuleType("mpool kernels"))
_addresses: dict[str, int] = {}


def symbol_address(name: str) -> int:
    """The address of an entry point or a global of the kernels."""
    return _addresses[f"mpool_{name}"]


@functools.cache
def kernels_handle() -> ctypes.CDLL:
    is_checked = is_checked_build()
    library = kernels_library(PAGE, is_checked=is_checked)
    if not (problem := library.problem("build-checked" if is_checked else "build")):
        try:
            return ctypes.CDLL(library.path)
        except OSError as error:
            problem = str(error)
    which = "checked kernels, which MPOOL_DEBUG asks for and only a checkout has" if is_checked else "kernels"
    raise MpoolError(f"cannot load mpool's {which}: {problem}.")


def load_kernels() -> bool:
    """Returns whether this call loaded them. A forked child has its parent's. One thread calls it at a time."""
    if hasattr(native, "bindings"):
        return False
    check_interpreter()
    table = ctypes.pointer(ctypes.c_size_t.in_dll(kernels_handle(), SYMBOL_TABLE))
    place = 0
    while table[place]:
        symbol, address = ctypes.string_at(table[place]).decode(), table[place + 1]
        _addresses[symbol] = address
        if (name := symbol.removeprefix(BUILTIN_PREFIX)) != symbol:
            setattr(native, name, builtin_function(name, address))
        place += 2
    native.bindings = Bindings.from_address(symbol_address("bindings"))
    return True
