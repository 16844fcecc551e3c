"""Writes mpool/_native/functions.py from the annotations of the kernels that Python calls.

It reads the source and imports none of it, since mpool cannot be imported while that file lacks a name.
"""

import ast
import re
from pathlib import Path

HEADER = '''\
"""The kernels that Python calls. tools/build_libraries.py writes this file from their annotations, so do not edit it.

A struct is passed by its address, and each kind of table has its own type of address, so that mypy tells them apart.
"""
# ruff: noqa: E501, F401
# mypy: disable-error-code="empty-body"
# fmt: off

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any, NewType

from mpool._native.handles import Handle, Owner
from mpool._native.layout import Bindings

'''


def python_type(hint: ast.expr, aliases: dict[str, ast.expr]) -> str:
    match hint:
        case ast.Constant(None):
            return "None"
        case ast.Name("int" | "bool" | "CInt"):
            return "int"
        case ast.Name("Object"):
            return "object"
        case ast.Name(name) | ast.Attribute(_, name):
            return python_type(aliases[name], aliases) if name in aliases else f"{name}Address"
        case ast.Subscript(ast.Name("Annotated"), ast.Tuple([ast.Name("Object"), ast.Constant(str(name))])):
            return name
        case ast.Subscript(ast.Name("Annotated"), ast.Tuple([base, *_])):
            return python_type(base, aliases)
    raise ValueError(f"Python cannot pass {ast.unparse(hint)} to a kernel")


def declaration(function: ast.FunctionDef, aliases: dict[str, ast.expr]) -> str:
    parameters = [f"{each.arg}: {python_type(each.annotation, aliases)}" for each in function.args.args]
    signature = ", ".join(["self", *parameters, "/"])
    return f"    def {function.name}({signature}) -> {python_type(function.returns, aliases)}: ...\n"


def declarations(package: Path) -> str:
    layout = ast.parse((package / "_native/layout.py").read_bytes())
    aliases = {
        ast.unparse(each.targets[0]): each.value for each in layout.body if isinstance(each, ast.Assign)
    }
    methods = "".join(
        declaration(function, aliases)
        for path in sorted((package / "_kernels").rglob("[!.]*.py"))
        for function in ast.parse(path.read_bytes(), path).body
        if isinstance(function, ast.FunctionDef) and "builtin" in map(ast.unparse, function.decorator_list)
    )
    addresses = sorted(set(re.findall(r"\w+Address\b", methods)))
    new_types = "".join(f'{name} = NewType("{name}", int)\n' for name in addresses)
    return f"{HEADER}{new_types}\n\nclass CompiledFunctions:\n    bindings: Bindings\n\n{methods}"


def rewrite(package: Path) -> None:
    path, text = package / "_native/functions.py", declarations(package)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
