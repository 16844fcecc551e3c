"""What the kernels need beyond plain Numba: the globals, raw loads and stores, atomics, and structs at an address."""

import ctypes
import errno
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
)

from mpool._kernels.compiler.decorators import KERNEL_PREFIX, CInt, Function, declare
from mpool._kernels.compiler.structs import HALF_WORD, LayoutName, StructAt, pointer_to
from mpool._kernels.compiler.words import WORD, word_type
from mpool._native.layout import Bindings, Object, ProcessTables

Layout = TypeVar("Layout", bound=ctypes.Structure)
GLOBALS = {"mpool_tables": ProcessTables, "mpool_bindings": Bindings}
# The instruction, and the registers of its result, of its number and arguments, and those that it destroys.
_SYSTEM_CALL_CODE = {
    "x86_64": ("syscall", "={rax},0,{rdi},{rsi},{rdx},{r10},{r8},{r9},~{rcx},~{r11},~{memory}"),
    "aarch64": ("svc 0", "={x0},{x8},0,{x1},{x2},{x3},{x4},{x5},~{memory}"),
}


def _instruction(emit: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make the annotated function an intrinsic, whose code is `emit(builder, *arguments)`."""

    def decorate(function: Function) -> Function:
        signature = declare("", function).sig

        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if signature.return_type == types.void else result

        typers = [
            lambda context: (signature, generate),
            lambda context, a: (signature, generate),
            lambda context, a, b: (signature, generate),
            lambda context, a, b, c: (signature, generate),
            lambda context, a, b, c, d: (signature, generate),
            lambda context, a, b, c, d, e, f, g: (signature, generate),
            lambda context, a, b, c, d, e, f, g, h, i: (signature, generate),
        ]
        (typer,) = (each for each in typers if each.__code__.co_argcount == len(signature.args) + 1)
        return cast(Function, intrinsic(typer))

    return decorate


def _global(builder: Any, name: str) -> Any:
    variable = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, WORD, name)
    return builder.ptrtoint(variable, WORD)


def _compare_exchange(builder: Any, address: Any, old: Any, new: Any) -> Any:
    return builder.zext(
        builder.extract_value(builder.cmpxchg(pointer_to(builder, address), old, new, "seq_cst"), 1), WORD
    )


def _prefetch(builder: Any, address: Any) -> None:
    pointer = pointer_to(builder, address, ir.IntType(8))
    shape = ir.FunctionType(ir.VoidType(), [pointer.type, HALF_WORD, HALF_WORD, HALF_WORD])
    function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch")
    builder.call(function, [pointer, HALF_WORD(0), HALF_WORD(3), HALF_WORD(1)])


def _type_entry_address(context: Any, name: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        shape = ir.FunctionType(WORD, [WORD])
        function = cgutils.get_or_insert_function(builder.module, shape, KERNEL_PREFIX + name.literal_value)
        return builder.ptrtoint(function, WORD)

    return types.int64(name), generate


# entry_address("name"): the address of an entry point that takes one word and returns one.
entry_address = intrinsic(prefer_literal=True)(_type_entry_address)


def _thread_pointer(builder: Any) -> Any:
    shape = ir.FunctionType(ir.IntType(8).as_pointer(), [])
    function = cgutils.get_or_insert_function(builder.module, shape, "llvm.thread.pointer")
    return builder.ptrtoint(builder.call(function, []), WORD)


def _system_call(builder: Any, *words: Any) -> Any:
    if (code := _SYSTEM_CALL_CODE.get(llvm.get_process_triple().partition("-")[0])) is None:
        return WORD(-errno.ENOSYS)
    return builder.asm(ir.FunctionType(WORD, [WORD] * len(words)), *code, words, side_effect=True)


def _call(builder: Any, function: Any, *arguments: Any) -> Any:
    return builder.call(
        pointer_to(builder, function, ir.FunctionType(WORD, [WORD] * len(arguments))), arguments
    )


@_instruction(lambda builder: _global(builder, "mpool_tables"))
def tables() -> ProcessTables: ...


@_instruction(lambda builder: _global(builder, "mpool_bindings"))
def bindings() -> Bindings: ...


@_instruction(lambda builder, address: builder.load(pointer_to(builder, address)))
def load(address: int) -> int: ...


@_instruction(lambda builder, address, value: builder.store(value, pointer_to(builder, address)))
def store(address: int, value: int) -> None: ...


@_instruction(
    lambda builder, address: builder.sext(builder.load(pointer_to(builder, address, HALF_WORD)), WORD)
)
def load32(address: int) -> int: ...


@_instruction(lambda builder, address, value: builder.store(value, pointer_to(builder, address, HALF_WORD)))
def store32(address: int, value: CInt) -> None: ...


@_instruction(
    lambda builder, address: builder.zext(builder.load(pointer_to(builder, address, ir.IntType(8))), WORD)
)
def load_byte(address: int) -> int: ...


@_instruction(lambda builder, address: builder.load_atomic(pointer_to(builder, address), "seq_cst", 8))
def atomic_load(address: int) -> int: ...


@_instruction(
    lambda builder, address, value: builder.store_atomic(value, pointer_to(builder, address), "release", 8)
)
def store_release(address: int, value: int) -> None: ...


@_instruction(
    lambda builder, address, value: builder.atomic_rmw("add", pointer_to(builder, address), value, "seq_cst")
)
def atomic_add(address: int, value: int) -> int: ...


@_instruction(_compare_exchange)
def compare_exchange(address: int, old: int, new: int) -> bool: ...


@_instruction(lambda builder: builder.fence("seq_cst"))
def fence() -> None:
    """No load or store passes it in either direction."""


@_instruction(lambda builder: builder.fence("acquire"))
def load_fence() -> None:
    """Earlier loads come before whatever follows."""


@_instruction(lambda builder: builder.fence("release"))
def store_fence() -> None:
    """Whatever came before precedes later stores."""


@_instruction(_prefetch)
def prefetch(address: int) -> None: ...


@_instruction(lambda builder, value: builder.cttz(value, ir.IntType(1)(0)))
def lowest_bit(value: int) -> int: ...


@_instruction(lambda builder, value: builder.sub(WORD(63), builder.ctlz(value, ir.IntType(1)(0))))
def highest_bit(value: int) -> int: ...


@_instruction(_thread_pointer)
def this_thread() -> int: ...


@_instruction(_system_call)
def system_call(number: int, a: int, b: int, c: int, d: int, e: int, f: int) -> int:
    """It passes no hook, and leaves errno alone. A failure is a negative errno."""


@_instruction(_call)
def call(function: int, first: int, second: int, third: int) -> int:
    """Calls a C function of up to three words. One that takes fewer ignores the rest."""


@_instruction(_call)
def call_with_eight(function: int, a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int) -> int: ...


def _over_layout(typer: Callable[..., Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        return cast(Function, intrinsic(typer))

    return decorate


def _type_at(context: Any, name: LayoutName, address: Any) -> Any:
    taken = address if address == word_type(Object) else types.int64
    return StructAt(name.layout)(name, taken), lambda context, builder, _, arguments: arguments[1]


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
