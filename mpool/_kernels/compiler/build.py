"""Compiles the kernels into one position-independent object file that needs only libc and the interpreter.

The code is for the architecture's baseline CPU, so that one wheel serves every model.
"""

import ctypes
import inspect
import marshal
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, get_args

import numba
from llvmlite import binding as llvm
from llvmlite import ir

from mpool._kernels.compiler.decorators import (
    EXTERNAL_PREFIX,
    EXTERNALS,
    KERNEL_PREFIX,
    KERNELS,
    Kernel,
)
from mpool._kernels.compiler.fingerprints import fingerprints
from mpool._kernels.compiler.intrinsics import GLOBALS
from mpool._kernels.compiler.lock_check import check_lock
from mpool._kernels.compiler.words import WORD
from mpool._native.layout import CACHE_LINE, Bindings
from mpool._native.target import BUILTIN_PREFIX, SYMBOL_TABLE

_MOST_WORKERS = 4


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_default_triple().create_target_machine(reloc="pic", codemodel="small", opt=2)


def _define_global(glue: Any, name: str, value: Any) -> Any:
    variable = ir.GlobalVariable(glue, value.type, name)
    variable.initializer = value
    variable.align = CACHE_LINE
    return variable


def _define_kernel(glue: Any, name: str, kernel: Kernel, compiled_name: str) -> Any:
    """Gives the compiled function the symbol by which the other kernels call it."""
    context = numba.core.registry.cpu_target.target_context
    result = kernel.signature.return_type
    arguments = [context.get_argument_type(argument) for argument in kernel.signature.args]
    returned = context.get_value_type(result)
    inner = ir.Function(glue, ir.FunctionType(returned, arguments), compiled_name)
    function = ir.Function(glue, inner.function_type, KERNEL_PREFIX + name)
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(builder.call(inner, function.args))
    return function


def _interpreter(builder: Any, name: str, *arguments: Any) -> Any:
    symbol = EXTERNAL_PREFIX + name
    shape = ir.FunctionType(ir.VoidType() if name == "Py_IncRef" else WORD, [WORD] * len(arguments))
    return builder.call(
        builder.module.globals.get(symbol) or ir.Function(builder.module, shape, symbol), arguments
    )


def _is_object(hint: Any) -> bool:
    return ctypes.c_void_p in get_args(hint)


def _define_builtin(glue: Any, name: str, kernel: Kernel, function: Any) -> None:
    """A METH_FASTCALL function that converts its arguments and result as the kernel's annotations say."""
    hints = inspect.get_annotations(kernel.function)
    result_hint = hints.pop("return")
    wrapper = ir.Function(glue, ir.FunctionType(WORD, [WORD, WORD.as_pointer(), WORD]), BUILTIN_PREFIX + name)
    builder = ir.IRBuilder(wrapper.append_basic_block())
    with builder.if_then(builder.icmp_signed("!=", wrapper.args[2], WORD(len(hints)))):
        builder.ret(WORD(0))  # The interpreter raises SystemError.
    arguments = []
    for position, hint in enumerate(hints.values()):
        value = builder.load(builder.gep(wrapper.args[1], [WORD(position)]))
        arguments.append(value if _is_object(hint) else _interpreter(builder, "PyLong_AsLongLong", value))

    def leave_on_error() -> None:
        with builder.if_then(builder.icmp_signed("!=", _interpreter(builder, "PyErr_Occurred"), WORD(0))):
            builder.ret(WORD(0))

    leave_on_error()
    result = builder.call(function, arguments)
    if not _is_object(result_hint):
        leave_on_error()
    if result_hint is None:
        result = builder.load(
            builder.gep(glue.globals["mpool_bindings"], [WORD(0), WORD(vars(Bindings)["none"].offset // 8)])
        )
        _interpreter(builder, "Py_IncRef", result)
    elif not _is_object(result_hint):
        result = _interpreter(builder, "PyLong_FromLongLong", result)
    builder.ret(result)


def _compile(names: list[str]) -> dict[str, tuple[str, str]]:
    """For each kernel, Numba's name for it and its LLVM IR."""
    compiled = {
        name: numba.cfunc(KERNELS[name].signature, error_model="numpy")(KERNELS[name].function)
        for name in names
    }
    return {name: (function.native_name, function.inspect_llvm()) for name, function in compiled.items()}


def _compile_side_by_side(names: list[str]) -> dict[str, tuple[str, str]]:
    compiled = _compile(names[:1])  # Numba sets itself up once, for all the workers.
    shares = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    with ProcessPoolExecutor(shares, multiprocessing.get_context("fork")) as workers:
        for share in workers.map(_compile, (names[first::shares] for first in range(1, shares + 1))):
            compiled |= share
    return compiled


def _compile_changed(parts_file: Path) -> dict[str, tuple[str, str]]:
    """`parts_file` keeps each kernel's IR, under its fingerprint, from one build to the next."""
    try:
        kept = marshal.loads(parts_file.read_bytes())
    except (FileNotFoundError, EOFError, ValueError):
        kept = {}
    keys = fingerprints()
    changed = [name for name, key in keys.items() if key not in kept]
    print(f"{len(changed)} of {len(keys)} kernels are new or have changed", flush=True)
    compiled = _compile_side_by_side(changed)
    parts = {key: compiled.get(name) or kept[key] for name, key in keys.items()}
    parts_file.write_bytes(marshal.dumps(parts))
    return {name: parts[key] for name, key in keys.items()}


def _exported() -> list[str]:
    prefixes = {"builtin": BUILTIN_PREFIX, "entry point": KERNEL_PREFIX}
    return [
        *GLOBALS,
        *(prefixes[kernel.role] + name for name, kernel in KERNELS.items() if kernel.role in prefixes),
    ]


def _define_symbol_table(glue: Any) -> None:
    words = []
    for symbol in _exported():
        text = bytearray(symbol.encode() + b"\0")
        name = _define_global(glue, f"name_of_{symbol}", ir.ArrayType(ir.IntType(8), len(text))(text))
        name.align, name.global_constant = 1, True
        words += [name.ptrtoint(WORD), glue.globals[symbol].ptrtoint(WORD)]
    _define_global(glue, SYMBOL_TABLE, ir.Constant.literal_array([*words, WORD(0)]))


def _always_inlined(code: str) -> str:
    """Dissolves Numba's two layers around a kernel. As text, since llvmlite 0.44 misplaces an added attribute."""
    code = code.replace(" noinline ", " nounwind ")
    return re.sub(
        r'^define .*@"?(cfunc\.|_ZN).*\)( \w*unnamed_addr)?', r"\g<0> alwaysinline", code, flags=re.M
    )


def _with_attributes(module: Any) -> Any:
    """Each function gets unwind tables, for debuggers and profilers, and calls externals with no stub between."""
    code = str(module)
    for start, attribute in (("define .*@", "uwtable"), (r"declare .*@(?!llvm\.)", "nonlazybind")):
        code = re.sub(rf"^{start}.*\)( \w*unnamed_addr)?", rf"\g<0> {attribute}", code, flags=re.M)
    return llvm.parse_assembly(code)


def _link(parts_file: Path) -> Any:
    glue = ir.Module()
    for name, layout in GLOBALS.items():
        _define_global(glue, name, ir.ArrayType(WORD, ctypes.sizeof(layout) // 8)(None))
    # Numba insists on linking what it compiles. Its copies never run, so any address will do.
    for symbol in [
        *GLOBALS,
        *(KERNEL_PREFIX + n for n in KERNELS),
        *(EXTERNAL_PREFIX + n for n in EXTERNALS),
    ]:
        llvm.add_symbol(symbol, id(glue))
    compiled = _compile_changed(parts_file)
    parts = []
    for name, kernel in KERNELS.items():
        compiled_name, code = compiled[name]
        parts.append(llvm.parse_assembly(_always_inlined(code)))
        function = _define_kernel(glue, name, kernel, compiled_name)
        if kernel.role in ("inlined", "outlined"):
            function.attributes.add("alwaysinline" if kernel.role == "inlined" else "noinline")
        if kernel.role == "builtin":
            _define_builtin(glue, name, kernel, function)
    _define_symbol_table(glue)
    module = llvm.parse_assembly(str(glue))
    module.triple, module.data_layout = parts[0].triple, parts[0].data_layout
    for part in parts:
        module.link_in(part)
    return module


def _optimize(module: Any, machine: Any) -> None:
    """Only the table is exported, so the kernels reach each other and their globals directly."""
    for value in [*module.functions, *module.global_variables]:
        if not value.is_declaration and value.name != SYMBOL_TABLE:
            value.linkage = "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)


def _resolve_externals(module: Any) -> None:
    """A kernel that can raise or allocate would need Numba's runtime, which an installation does not have."""
    for function in list(module.functions):
        if function.is_declaration and not function.name.startswith("llvm."):
            name = function.name.removeprefix(EXTERNAL_PREFIX)
            function.name = name
            if function.name != name or name not in EXTERNALS:
                raise RuntimeError(f"the kernels call {name}, which is not one of their declared externals")


def build(parts_file: Path) -> bytes:
    """Compiles the kernels that have been imported."""
    check_lock()
    machine = _target_machine()
    module = _link(parts_file)
    _optimize(module, machine)
    _resolve_externals(module)
    module = _with_attributes(module)
    module.verify()
    return bytes(machine.emit_object(module))
