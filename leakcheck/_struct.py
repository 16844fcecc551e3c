"""Binary layouts, declared once as annotated classes that Python, Numba and C all agree on."""

import ctypes
from typing import Annotated, TypeVar, get_args

# Signed throughout: Numba turns a mix of signed and unsigned integers into floats.
I32 = Annotated[int, ctypes.c_int32]
I64 = Annotated[int, ctypes.c_int64]

Struct = ctypes.Structure
_Layout = TypeVar("_Layout", bound=type[ctypes.Structure])


def layout(cls: _Layout) -> _Layout:
    """Turn the annotations of a `Struct` into its fields, in order."""
    cls._fields_ = [(name, get_args(hint)[1]) for name, hint in cls.__annotations__.items()]
    return cls
