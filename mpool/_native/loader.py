"""Loads the kernels' object code with llvmlite alone, and turns its functions into Python builtins."""

import ctypes
from collections.abc import Callable
from types import ModuleType
from typing import Any

BUILTIN_PREFIX = "builtin_"
SYMBOL_LIST = "mpool_symbols"
_FASTCALL, _KEYWORDS = 0x80, 0x2


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def interpreter_function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """A private prototype: `ctypes.pythonapi`'s own are shared with the whole process."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_add_reference = interpreter_function("Py_IncRef", None, ctypes.py_object)


def immortal(value: object) -> int:
    """Its address, which native code may use until the process ends, through the interpreter's shutdown too."""
    _add_reference(value)
    return id(value)


def target_machine() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Each section is mapped on its own, maybe on the far side of a large array, so 32-bit offsets would not do.
    return llvm.Target.from_default_triple().create_target_machine(reloc="static", codemodel="large", opt=2)


class Kernels(ModuleType):
    """The builtins, as attributes. It is empty until `load`."""

    def load(self, code: bytes) -> None:
        from llvmlite import binding as llvm

        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        immortal(engine)
        # All looked up now: llvmlite has one lock, which another thread may be holding when the process forks.
        symbols = ctypes.string_at(engine.get_global_value_address(SYMBOL_LIST)).decode().split()
        self._addresses = {symbol: int(engine.get_global_value_address(symbol)) for symbol in symbols}
        new = interpreter_function("PyCFunction_NewEx", ctypes.py_object, *[ctypes.c_void_p] * 3)
        for symbol in symbols:
            if (name := symbol.removeprefix(BUILTIN_PREFIX)) != symbol:
                setattr(self, name, new(self._define(name, symbol, _FASTCALL, ""), None, None))

    def address(self, symbol: str) -> int:
        return self._addresses[symbol]

    def method(self, cls: type, name: str, symbol: str, doc: str) -> object:
        new = interpreter_function("PyDescr_NewMethod", ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
        return new(cls, self._define(name, symbol, _FASTCALL | _KEYWORDS, doc))

    def _define(self, name: str, symbol: str, flags: int, doc: str) -> int:
        definition = _MethodDef(name.encode(), self.address(symbol), flags, doc.encode())
        immortal(definition)
        return ctypes.addressof(definition)


native: Any = Kernels("mpool kernels")
