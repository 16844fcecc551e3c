"""Names what holds a reachable handle, as the program would spell it: `__main__.cache['w']`.

One breadth-first search goes forward from every thread's frames and every module, so paths are short. No code
of the program's runs: containers are read through their base types, and only plain keys are printed.
"""

import gc
import sys
import time
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from inspect import CO_OPTIMIZED
from types import (
    CellType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any, TypeVar

from leakcheck._opaque import Opaque
from leakcheck._reachability import Graph

BUDGET_SECONDS = 1.0
_BATCH = 512
_MAX_STEPS = 12
_MAX_KEY = 60
_OWN_PACKAGES = ("leakcheck", "mpool", "btl")
_BUILT_IN_LINKS = {
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    CellType: ("cell_contents",),
    MethodType: ("__self__", "__func__"),
    TracebackType: ("tb_frame", "tb_next"),
    BaseException: ("__traceback__", "__context__", "__cause__", "args"),
}

_Group = TypeVar("_Group", bound=Hashable)


def _is_ours(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _OWN_PACKAGES


def _locals(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    if not code.co_flags & CO_OPTIMIZED:
        return {}
    variables = dict(frame.f_locals)
    # Before 3.13, reading f_locals leaves a copy on the frame, which would keep the program's objects alive.
    # Empty it, unless a debugger or the program's own locals() is using it.
    if sys.version_info < (3, 13) and frame.f_trace is None and sys.getrefcount(frame.f_locals) == 2:
        copy = frame.f_locals
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
    return variables


def _program_roots() -> Iterator[tuple[str, Any]]:
    yield from _globals("__main__")
    for top in sys._current_frames().values():
        frame: FrameType | None = top
        while frame is not None:
            if not _is_ours(frame.f_globals.get("__name__")):
                for name, value in _locals(frame).items():
                    yield f"<local of {frame.f_code.co_qualname}> {name}", value
            frame = frame.f_back


def _globals(module_name: str) -> Iterator[tuple[str, Any]]:
    module = sys.modules.get(module_name)
    if issubclass(type(module), ModuleType) and not _is_ours(module_name):
        for name, value in list(object.__getattribute__(module, "__dict__").items()):
            if name != "__builtins__":
                yield f"{module_name}.{name}", value


def _module_roots() -> Iterator[tuple[str, Any]]:
    for name in reversed(list(sys.modules)):
        yield from _globals(name)


def _attributes(parent: Any) -> Iterator[tuple[str, Any]]:
    for cls in type.mro(type(parent)) if not issubclass(type(parent), type) else [type]:
        for name, member in list(vars(cls).items()):
            is_link = name in _BUILT_IN_LINKS.get(cls, ()) or (name == "base" and cls.__name__ == "ndarray")
            with suppress(AttributeError, ValueError, TypeError):
                if type(member) is MemberDescriptorType or is_link:
                    yield name, member.__get__(parent)
                if name == "__dict__" and type(member) in (GetSetDescriptorType, MemberDescriptorType):
                    yield from list(member.__get__(parent).items())


def _key_text(key: object) -> str:
    parts = key if type(key) is tuple else (key,)
    if all(type(part) in (str, bytes, float, bool, type(None)) or _is_small_int(part) for part in parts):
        text = repr(key)
        return text if len(text) <= _MAX_KEY else f"{text[:_MAX_KEY]}..."
    return f"<{type(key).__name__}>"


def _is_small_int(value: Any) -> bool:
    return type(value) is int and value.bit_length() < 200


def _step(parent: Any, child: Any) -> str | None:
    """How to get from parent to child, if Python has a way to say it."""
    cls = type(parent)
    if issubclass(cls, dict):
        for key, value in list(dict.items(parent)):
            if value is child:
                return f"[{_key_text(key)}]"
            if key is child:
                return ".<key>"
    for sequence in (list, tuple, deque):
        if issubclass(cls, sequence):
            for index, value in enumerate(list(sequence.__iter__(parent))):
                if value is child:
                    return f"[{index}]"
    return next((f".{name}" for name, value in _attributes(parent) if value is child), None)


def _spell(root: str, chain: list[Any]) -> str:
    steps = []
    position = 0
    while position < len(chain) - 1:
        parent, child = chain[position : position + 2]
        position += 1
        if type(parent) is memoryview or _is_ours(type(parent).__module__):
            break  # From a view or a handle on, the way is ours and not the program's.
        if type(child) is dict and position < len(chain) - 1 and (step := _step(parent, chain[position + 1])):
            position += 1  # The child is only the parent's __dict__.
        else:
            step = _step(parent, child)
        steps.append(step or f".<{type(child).__name__}>")
    if len(steps) > _MAX_STEPS:
        steps[_MAX_STEPS // 2 : -_MAX_STEPS // 2] = [" ... "]
    return root + "".join(steps)


class _WithClasses(Graph):
    """Class attributes hold things too."""

    def __missing__(self, cls: type) -> bool:
        if issubclass(cls, type):
            self[cls] = True
            return True
        return super().__missing__(cls)


class _Search:
    def __init__(self) -> None:
        self._graph = _WithClasses()
        self._deadline = time.monotonic() + BUDGET_SECONDS
        self._roots: dict[int, str] = {}
        # Each object met, with the batch that led to it. Finding the one parent is left until it is needed.
        self._met: dict[int, tuple[Any, list[Any]]] = {}

    def meet(self, roots: Iterator[tuple[str, Any]]) -> Iterator[int]:
        """The id of every new object under the roots, nearest first, until time runs out."""
        queue: deque[Any] = deque()
        for name, value in list(roots):
            if id(value) not in self._met and self._graph[type(value)] and not self._is_our_class(value):
                self._roots[id(value)] = name
                self._met[id(value)] = value, []
                queue.append(value)
                yield id(value)
        while queue and time.monotonic() < self._deadline:
            batch = [queue.popleft() for _ in range(min(_BATCH, len(queue)))]
            for child in self._graph.under(batch):
                if id(child) not in self._met:
                    self._met[id(child)] = child, batch
                    queue.append(child)
                    yield id(child)

    @staticmethod
    def _is_our_class(value: Any) -> bool:
        return issubclass(type(value), type) and issubclass(value, Opaque)

    def path(self, key: int) -> str | None:
        chain = [self._met[key][0]]
        while id(chain[-1]) not in self._roots:
            batch = self._met[id(chain[-1])][1]
            while len(batch) > 1:
                half = batch[: len(batch) // 2]
                batch = half if id(chain[-1]) in map(id, self._graph.under(half)) else batch[len(half) :]
            chain.append(batch[0])
            if time.monotonic() > self._deadline + BUDGET_SECONDS:
                return None
        return _spell(self._roots[id(chain[-1])], chain[::-1])


def find_paths(groups: Mapping[int, _Group]) -> dict[_Group, str]:
    """A path to one handle of each group, for as many as the budget allows. Handles are given by `id`."""
    paths: dict[_Group, str] = {}
    wanted = len(set(groups.values()))
    search = _Search()
    collecting = gc.isenabled()
    gc.disable()  # The search makes an object for each that it meets, and none is garbage.
    try:
        for roots in (_program_roots(), _module_roots()):
            for key in filter(groups.__contains__, search.meet(roots)):
                if groups[key] not in paths and (path := search.path(key)):
                    paths[groups[key]] = path
                    if len(paths) == wanted:
                        return paths
        return paths
    finally:
        if collecting:
            gc.enable()
