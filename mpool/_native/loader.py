"""Loads the kernels' object code with llvmlite alone, so that a warm start never imports Numba."""

import ctypes
from types import ModuleType
from typing import cast

from mpool._native.cpython import builtin_function, check_interpreter, immortal
from mpool._native.functions import CompiledFunctions
from mpool._native.layout import Bindings
from mpool._native.target import BUILTIN_PREFIX, SYMBOL_LIST, target_machine

# The interpreter looks up a module's attributes faster than any other object's. It is empty until `load_kernels`.
native = cast(CompiledFunctions, ModuleType("mpool kernels"))
_addresses: dict[str, int] = {}


def symbol_address(name: str) -> int:
    """The address of an entry point or a global of the kernels."""
    return _addresses[f"mpool_{name}"]


def link(code: bytes) -> dict[str, int]:
    """Maps the object code, and returns the address of each symbol that it exports."""
    from llvmlite import binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    immortal(engine)
    # All are looked up now: llvmlite has one lock, which another thread may be holding when the process forks.
    symbols = ctypes.string_at(engine.get_global_value_address(SYMBOL_LIST)).decode().split()
    return {symbol: int(engine.get_global_value_address(symbol)) for symbol in symbols}


def load_kernels() -> bool:
    """Returns whether this call loaded them. A forked child has its parent's. One thread calls it at a time."""
    if hasattr(native, "bindings"):
        return False
    check_interpreter()
    from mpool._native.object_code import object_code

    _addresses.update(link(object_code()))
    for symbol, address in _addresses.items():
        if (name := symbol.removeprefix(BUILTIN_PREFIX)) != symbol:
            setattr(native, name, builtin_function(name, address))
    native.bindings = Bindings.from_address(symbol_address("bindings"))
    return True
