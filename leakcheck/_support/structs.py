"""Binary layouts, declared once as annotated classes that Python, Numba and C all agree on."""

import ctypes
from typing import Annotated, TypeVar, get_args

from leakcheck._support.cpython import own_annotations

# Every field is signed, because Numba turns a mix of signed and unsigned integers into floats.
I32 = Annotated[int, ctypes.c_int32]
I64 = Annotated[int, ctypes.c_int64]

Struct = ctypes.Structure
_Layout = TypeVar("_Layout", bound=type[ctypes.Structure])


def c_struct(cls: _Layout) -> _Layout:
    """Turn the annotations of a `Struct` into its fields, in order."""
    cls._fields_ = [(name, get_args(hint)[1]) for name, hint in own_annotations(cls).items()]
    return cls
