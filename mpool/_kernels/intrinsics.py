"""What the kernels need beyond plain Numba: structs at raw addresses, atomics, and C-ABI functions.

Each kernel is compiled alone, with the signature that its annotations give, and calls the others by symbol.
That keeps the first start short; LLVM inlines across them once they are linked.
"""

import ctypes
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args, get_origin

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    typeof_impl,
)

from mpool._native.layout import Bindings, World

Function = TypeVar("Function", bound=Callable[..., Any])
Layout = TypeVar("Layout", bound=ctypes.Structure)
CInt = Annotated[int, ctypes.c_int32]

KERNEL_PREFIX = "mpool_"
EXTERNAL_PREFIX = "external_"  # Numba declares some of the same functions itself, with other types.
GLOBALS = {"mpool_world": World, "mpool_bindings": Bindings}
WORD, HALF_WORD = ir.IntType(64), ir.IntType(32)
_ADDRESS_OF = "address_of_"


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
        field = struct.fields.get(name.removeprefix(_ADDRESS_OF))
        if field is None:
            return None
        if issubclass(field, ctypes.Structure):
            return StructAt(field)
        if issubclass(field, ctypes.Array) and name in struct.fields:
            return types.CPointer(types.int32)
        return types.int64


def _pointer(builder: Any, address: Any, to: Any = WORD) -> Any:
    return builder.inttoptr(address, to.as_pointer())


def _field_address(builder: Any, struct: StructAt, address: Any, name: str) -> Any:
    return builder.add(address, WORD(getattr(struct.layout, name).offset))


def _get_field(context: Any, builder: Any, struct: StructAt, value: Any, name: str) -> Any:
    address = _field_address(builder, struct, value, name.removeprefix(_ADDRESS_OF))
    field = struct.fields.get(name)
    if field is None or issubclass(field, ctypes.Structure):
        return address
    if issubclass(field, ctypes.Array):
        return _pointer(builder, address, HALF_WORD)
    return builder.sext(builder.load(_pointer(builder, address, ir.IntType(8 * ctypes.sizeof(field)))), WORD)


def _set_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    struct, given = signature.args
    width = ir.IntType(8 * ctypes.sizeof(struct.fields[name]))
    value = builder.trunc(context.cast(builder, arguments[1], given, types.int64), width)
    builder.store(value, _pointer(builder, _field_address(builder, struct, arguments[0], name), width))


lower_getattr_generic(StructAt)(_get_field)
lower_setattr_generic(StructAt)(_set_field)


def _numba_type(hint: Any) -> Any:
    if get_origin(hint) is Annotated:
        return types.int32 if get_args(hint)[1] is ctypes.c_int32 else types.int64
    return {int: types.int64, bool: types.int64, None: types.void}.get(hint) or StructAt(hint)


def _declare(prefix: str, function: Callable[..., Any]) -> Any:
    hints = inspect.get_annotations(function)
    result = _numba_type(hints.pop("return"))
    return types.ExternalFunction(prefix + function.__name__, result(*map(_numba_type, hints.values())))


class Kernel(NamedTuple):
    function: Callable[..., Any]
    signature: Any
    role: str


KERNELS: dict[str, Kernel] = {}
EXTERNALS: list[str] = []


def _register(role: str, function: Function) -> Function:
    declared = _declare(KERNEL_PREFIX, function)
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


def external(function: Function) -> Function:
    """A function of libc or of the interpreter."""
    EXTERNALS.append(function.__name__)
    return cast(Function, _declare(EXTERNAL_PREFIX, function))


def _instruction(emit: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make the annotated function an intrinsic, whose code is `emit(builder, *arguments)`."""

    def decorate(function: Function) -> Function:
        signature = _declare("", function).sig

        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if signature.return_type == types.void else result

        typers = [
            lambda context: (signature, generate),
            lambda context, a: (signature, generate),
            lambda context, a, b: (signature, generate),
            lambda context, a, b, c: (signature, generate),
        ]
        return cast(Function, intrinsic(typers[len(signature.args)]))

    return decorate


def _global(builder: Any, name: str) -> Any:
    variable = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, WORD, name)
    return builder.ptrtoint(variable, WORD)


def _compare_exchange(builder: Any, address: Any, old: Any, new: Any) -> Any:
    return builder.zext(
        builder.extract_value(builder.cmpxchg(_pointer(builder, address), old, new, "seq_cst"), 1), WORD
    )


def _prefetch(builder: Any, address: Any) -> None:
    pointer = _pointer(builder, address, ir.IntType(8))
    shape = ir.FunctionType(ir.VoidType(), [pointer.type, HALF_WORD, HALF_WORD, HALF_WORD])
    function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch")
    builder.call(function, [pointer, HALF_WORD(0), HALF_WORD(3), HALF_WORD(1)])


def _thread_pointer(builder: Any) -> Any:
    shape = ir.FunctionType(ir.IntType(8).as_pointer(), [])
    function = cgutils.get_or_insert_function(builder.module, shape, "llvm.thread.pointer")
    return builder.ptrtoint(builder.call(function, []), WORD)


def _call(builder: Any, function: Any, argument: Any) -> Any:
    return builder.call(_pointer(builder, function, ir.FunctionType(WORD, [WORD])), [argument])


@_instruction(lambda builder: _global(builder, "mpool_world"))
def world() -> World: ...


@_instruction(lambda builder: _global(builder, "mpool_bindings"))
def bindings() -> Bindings: ...


@_instruction(lambda builder, address: builder.load(_pointer(builder, address)))
def load(address: int) -> int: ...


@_instruction(lambda builder, address, value: builder.store(value, _pointer(builder, address)))
def store(address: int, value: int) -> None: ...


@_instruction(
    lambda builder, address: builder.sext(builder.load(_pointer(builder, address, HALF_WORD)), WORD)
)
def load32(address: int) -> int: ...


@_instruction(lambda builder, address, value: builder.store(value, _pointer(builder, address, HALF_WORD)))
def store32(address: int, value: CInt) -> None: ...


@_instruction(
    lambda builder, address: builder.zext(builder.load(_pointer(builder, address, ir.IntType(8))), WORD)
)
def load_byte(address: int) -> int: ...


@_instruction(lambda builder, address: builder.load_atomic(_pointer(builder, address), "seq_cst", 8))
def atomic_load(address: int) -> int: ...


@_instruction(
    lambda builder, address, value: builder.store_atomic(value, _pointer(builder, address), "release", 8)
)
def store_release(address: int, value: int) -> None: ...


@_instruction(
    lambda builder, address, value: builder.atomic_rmw("add", _pointer(builder, address), value, "seq_cst")
)
def atomic_add(address: int, value: int) -> int: ...


@_instruction(_compare_exchange)
def compare_exchange(address: int, old: int, new: int) -> bool: ...


@_instruction(_prefetch)
def prefetch(address: int) -> None: ...


@_instruction(lambda builder, value: builder.cttz(value, ir.IntType(1)(0)))
def lowest_bit(value: int) -> int: ...


@_instruction(lambda builder, value: builder.sub(WORD(63), builder.ctlz(value, ir.IntType(1)(0))))
def highest_bit(value: int) -> int: ...


@_instruction(_thread_pointer)
def this_thread() -> int: ...


@_instruction(_call)
def call(function: int, argument: int) -> int: ...


def _over_layout(typer: Callable[..., Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        return cast(Function, intrinsic(typer))

    return decorate


def _type_at(context: Any, name: LayoutName, address: Any) -> Any:
    return StructAt(name.layout)(name, types.int64), lambda context, builder, _, arguments: arguments[1]


def _type_item(context: Any, name: LayoutName, table: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.add(arguments[1], builder.mul(arguments[2], WORD(ctypes.sizeof(name.layout))))

    return StructAt(name.layout)(name, types.int64, types.int64), generate


def _type_scratch(context: Any, name: LayoutName) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        words = ir.ArrayType(WORD, -(-ctypes.sizeof(name.layout) // 8))
        return builder.ptrtoint(cgutils.alloca_once(builder, words, zfill=True), WORD)

    return StructAt(name.layout)(name), generate


def _type_address_of(context: Any, struct: StructAt) -> Any:
    return types.int64(struct), lambda context, builder, _, arguments: arguments[0]


@_over_layout(_type_at)
def at(layout: type[Layout], address: int) -> Layout: ...


@_over_layout(_type_item)
def item(layout: type[Layout], table: int, index: int) -> Layout: ...


@_over_layout(_type_scratch)
def scratch(layout: type[Layout]) -> Layout:
    """A zeroed struct on the stack."""


@_over_layout(_type_address_of)
def address_of(struct: ctypes.Structure) -> int: ...
