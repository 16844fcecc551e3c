"""Refuses kernels that misuse the tables' lock. It follows every path from every function that Python or C calls.

A kernel must leave the lock as it found it, unless it is marked `@takes_lock` or `@drops_lock`. Conditions are not
evaluated, so where two paths meet, both must hold the lock or neither.
"""

import ast
import functools
import inspect
from typing import Any

from mpool._kernels.compiler.decorators import KERNEL_PREFIX, KERNELS, LOCK_CHANGES


class LockError(Exception):
    pass


@functools.cache
def _definitions(module: Any) -> dict[str, ast.FunctionDef]:
    return {
        each.name: each
        for each in ast.parse(inspect.getsource(module)).body
        if isinstance(each, ast.FunctionDef)
    }


class _Walk:
    """One kernel, entered in one state. A state is whether the lock is held, or None where no path leads."""

    def __init__(self, name: str, is_held: bool, seen: set[tuple[str, bool]]) -> None:
        self.module, self.seen = inspect.getmodule(KERNELS[name].function), seen
        self.name, self.at_exit = name, LOCK_CHANGES.get(name, is_held)
        self.loops: list[
            tuple[bool, list[bool | None]]
        ] = []  # The state at each one's top, and at its breaks.
        if name not in ("lock", "unlock") and (name, is_held) not in seen:
            seen.add((name, is_held))
            definition = _definitions(self.module)[name]
            self.follow([*definition.body, ast.copy_location(ast.Return(None), definition.body[-1])], is_held)

    def expect(self, node: Any, is_held: bool | None, expected: bool, action: str) -> None:
        if is_held not in (None, expected):
            place = f"{KERNELS[self.name].function.__code__.co_filename}:{node.lineno}"
            raise LockError(f"{place}: {self.name} {action} with the lock {'held' if is_held else 'free'}")

    def meet(self, node: Any, *states: bool | None) -> bool | None:
        self.expect(
            node, True in states and False in states, False, "goes on from only some of these branches"
        )
        return next((state for state in states if state is not None), None)

    def follow(self, node: Any, is_held: bool | None) -> bool | None:
        """Returns the state after a piece of syntax, or a list of them."""
        if is_held is None:
            return None
        match node:
            case list():
                for each in node:
                    is_held = self.follow(each, is_held)
                return is_held
            case ast.If(test, body, other) | ast.IfExp(test, body, other):
                is_held = self.follow(test, is_held)
                return self.meet(node, self.follow(body, is_held), self.follow(other, is_held))
            case ast.BoolOp(_, values):
                return self.meet(
                    node, *(self.follow(values[: last + 1], is_held) for last in range(len(values)))
                )
            case ast.While(top, body, other) | ast.For(_, top, body, other):
                self.loops.append((is_held, breaks := list[bool | None]()))
                is_held = self.follow(top, is_held)
                self.follow([*body, ast.copy_location(ast.Continue(), node)], is_held)
                self.loops.pop()
                return self.meet(
                    node, *breaks, None if ast.unparse(top) == "True" else self.follow(other, is_held)
                )
            case ast.Break():
                self.loops[-1][1].append(is_held)
            case ast.Continue():
                self.expect(node, is_held, self.loops[-1][0], "goes round a loop")
            case ast.Return(value):
                self.expect(node, self.follow(value or [], is_held), self.at_exit, "returns")
            case ast.Call(function, arguments):
                return self.call(
                    node, eval(ast.unparse(function), vars(self.module)), self.follow(arguments, is_held)
                )
            case _:
                return self.follow(list(ast.iter_child_nodes(node)), is_held)
        return None

    def call(self, node: Any, callee: Any, is_held: bool | None) -> bool | None:
        if (
            name := getattr(callee, "symbol", "").removeprefix(KERNEL_PREFIX)
        ) not in KERNELS or is_held is None:
            return is_held
        if name in LOCK_CHANGES or name == "require_no_lock":
            self.expect(node, is_held, not LOCK_CHANGES.get(name, True), f"calls {name}")
        try:
            return _Walk(name, is_held, self.seen).at_exit
        except LockError as error:
            error.add_note(f"It is called from line {node.lineno}, in {self.name}.")
            raise


def check_lock() -> None:
    seen: set[tuple[str, bool]] = set()
    for name, kernel in KERNELS.items():
        if kernel.role in ("builtin", "entry point"):
            if name in LOCK_CHANGES:
                raise LockError(f"{name} is called from outside, so it must leave the lock as it found it")
            _Walk(name, False, seen)
