"""Prints, as JSON, the signature of each compiled function: as Python declares it, and as its kernel is written.

A signature is the name and kind of each parameter, and then of the result. A kind is int, object, None, or the name
of a struct.
"""

import inspect
import json
from typing import NewType

from mpool._kernels import every_kernel  # noqa: F401 (importing a kernel declares it)
from mpool._kernels.compiler.decorators import KERNELS
from mpool._native.functions import CompiledFunctions
from mpool._native.layout import Object


def declared_kind(hint):
    if isinstance(hint, NewType):
        return hint.__name__.removesuffix("Address")
    return "None" if hint is None else "int" if hint in (int, bool) else "object"


def written_kind(hint):
    if hint == Object:
        return "object"
    return "None" if hint is None else "int" if hint in (int, bool) else hint.__name__


def signature(function, kind):
    return [f"{name}: {kind(hint)}" for name, hint in inspect.get_annotations(function).items()]


declared = {
    name: signature(function, declared_kind)
    for name, function in vars(CompiledFunctions).items()
    if inspect.isfunction(function) and not name.startswith("_")
}
written = {
    name: signature(kernel.function, written_kind)
    for name, kernel in KERNELS.items()
    if kernel.role == "builtin"
}
print(json.dumps([declared, written]))
