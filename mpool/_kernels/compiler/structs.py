"""Teaches Numba the structs of `layout`: a value is a struct's address, and its fields are attributes."""

import ctypes
import inspect
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    typeof_impl,
)

from mpool._kernels.compiler.words import WORD, word_type

HALF_WORD = ir.IntType(32)
ADDRESS_OF = "address_of_"


class StructAt(types.Type):  # type: ignore[misc]
    """A struct's address. Its fields are attributes, and `address_of_FIELD` gives one's address."""

    def __init__(self, layout: Any) -> None:
        self.layout = layout
        self.fields = dict(layout._fields_)
        super().__init__(f"At[{layout.__name__}]")


class LayoutName(types.Dummy):  # type: ignore[misc]
    def __init__(self, layout: Any) -> None:
        self.layout = layout
        super().__init__(f"Layout[{layout.__name__}]")


register_model(LayoutName)(models.OpaqueModel)
register_model(StructAt)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, WORD))
typeof_impl.register(type(ctypes.Structure))(lambda layout, context: LayoutName(layout))


@infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = StructAt

    def generic_resolve(self, struct: StructAt, name: str) -> Any:
        field = struct.fields.get(name.removeprefix(ADDRESS_OF))
        if field is None:
            return None
        if issubclass(field, ctypes.Structure):
            return StructAt(field)
        if issubclass(field, ctypes.Array) and name in struct.fields:
            return types.CPointer(types.int32)
        return word_type(inspect.get_annotations(struct.layout).get(name))


def pointer_to(builder: Any, address: Any, to: Any = WORD) -> Any:
    return builder.inttoptr(address, to.as_pointer())


def _field_address(builder: Any, struct: StructAt, address: Any, name: str) -> Any:
    return builder.add(address, WORD(getattr(struct.layout, name).offset))


def _get_field(context: Any, builder: Any, struct: StructAt, value: Any, name: str) -> Any:
    address = _field_address(builder, struct, value, name.removeprefix(ADDRESS_OF))
    field = struct.fields.get(name)
    if field is None or issubclass(field, ctypes.Structure):
        return address
    if issubclass(field, ctypes.Array):
        return pointer_to(builder, address, HALF_WORD)
    widen = builder.sext if field(-1).value < 0 else builder.zext
    return widen(builder.load(pointer_to(builder, address, ir.IntType(8 * ctypes.sizeof(field)))), WORD)


def _set_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    struct = signature.args[0]
    width = ir.IntType(8 * ctypes.sizeof(struct.fields[name]))
    value = builder.trunc(arguments[1], width)
    builder.store(value, pointer_to(builder, _field_address(builder, struct, arguments[0], name), width))


lower_getattr_generic(StructAt)(_get_field)
lower_setattr_generic(StructAt)(_set_field)
