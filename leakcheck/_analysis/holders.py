"""Names what holds a reachable handle, as the program would spell it: `__main__.cache['w']`.

One breadth-first search goes forward from every thread's frames and every module, so paths are short. No code
of the program's runs: containers are read through their base types, and only plain keys are printed.
"""

import sys
import time
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import compress, count
from threading import get_ident
from typing import Any

from leakcheck._analysis.reachability import Graph
from leakcheck._support.cpython import frame_at_depth, frames_by_thread, local_variables

BUDGET_SECONDS = 1.0  # For the search, and as much again for spelling what it found.
_BATCH = 512
_MAX_STEPS = 12
_MAX_KEY = 60
_OWN_PACKAGES = ("leakcheck", "mpool", "btl")
_BUILT_IN_LINKS = {
    types.FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    types.CellType: ("cell_contents",),
    types.MethodType: ("__self__", "__func__"),
    types.TracebackType: ("tb_frame", "tb_next"),
    BaseException: ("__traceback__", "__context__", "__cause__", "args"),
}

_KeysOf = Callable[[list[Any]], Iterable[int]]


def _is_ours(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _OWN_PACKAGES


def _program_roots() -> Iterator[tuple[str, Any]]:
    yield from _globals("__main__")
    # This frame is left out, because it would hold itself, and so everything found, until the next collection.
    for top in (frames_by_thread() | {get_ident(): frame_at_depth(1)}).values():
        frame: types.FrameType | None = top
        while frame is not None:
            if not _is_ours(frame.f_globals.get("__name__")):
                for name, value in local_variables(frame).items():
                    yield f"<local of {frame.f_code.co_qualname}> {name}", value
            frame = frame.f_back


def _globals(module_name: str) -> Iterator[tuple[str, Any]]:
    module = sys.modules.get(module_name)
    if issubclass(type(module), types.ModuleType) and not _is_ours(module_name):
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
                if type(member) is types.MemberDescriptorType or is_link:
                    yield name, member.__get__(parent)
                if name == "__dict__" and type(member) in (
                    types.GetSetDescriptorType,
                    types.MemberDescriptorType,
                ):
                    yield from list(member.__get__(parent).items())


def _key_text(key: object) -> str:
    parts = key if type(key) is tuple else (key,)
    if all(type(part) in (str, bytes, float, bool, type(None)) or _is_small_int(part) for part in parts):
        text = repr(key)
        return text if len(text) <= _MAX_KEY else f"{text[:_MAX_KEY]}..."
    return f"<{type(key).__name__}>"


def _is_small_int(value: Any) -> bool:
    return type(value) is int and value.bit_length() < 200


def _links(parent: Any, children: set[int]) -> Iterator[tuple[int, str]]:
    """Yields each way that Python has to say how to get from parent to one of the children, the plainest first."""
    cls = type(parent)
    if issubclass(cls, dict):
        for key, value in list(dict.items(parent)):
            if id(value) in children:
                yield id(value), f"[{_key_text(key)}]"
            if id(key) in children:
                yield id(key), ".<key>"
    for sequence in (list, tuple, deque):
        if issubclass(cls, sequence):
            with suppress(RuntimeError):  # Another thread changed a deque.
                ids = list(map(id, sequence.__iter__(parent)))
                for index in compress(count(), map(children.__contains__, ids)):
                    yield ids[index], f"[{index}]"
    yield from ((id(value), f".{name}") for name, value in _attributes(parent) if id(value) in children)


def _spell(root: str, chain: list[Any], step_between: Callable[[Any, Any], str | None]) -> str:
    steps = []
    position = 0
    while position < len(chain) - 1:
        parent, child = chain[position : position + 2]
        position += 1
        if type(parent).__name__ in ("memoryview", "ndarray") or _is_ours(type(parent).__module__):
            break  # From a view or a handle on, the way is ours and not the program's.
        if (
            type(child) is dict
            and position < len(chain) - 1
            and (step := step_between(parent, chain[position + 1]))
        ):
            position += 1  # The child is only the parent's __dict__.
        else:
            step = step_between(parent, child)
        steps.append(step or f".<{type(child).__name__}>")
    if len(steps) > _MAX_STEPS:
        steps[_MAX_STEPS // 2 : -_MAX_STEPS // 2] = [" ... "]
    return root + "".join(steps)


class _WithClasses(Graph):
    """A graph that also looks inside classes, since a class attribute can hold a handle."""

    def __missing__(self, cls: type) -> bool:
        if issubclass(cls, type):
            self[cls] = True
            return True
        return super().__missing__(cls)


class _Search:
    """Searches a batch of objects at a time. Only for the wanted ones does it work out the exact parents."""

    def __init__(self, wanted: Iterable[int], keys_of: _KeysOf) -> None:
        self.wanted = set(wanted)
        self._keys_of = keys_of
        self._graph = _WithClasses()
        self._deadline = time.monotonic() + BUDGET_SECONDS
        self._root_names: dict[int, str] = {}
        self._batch_before: dict[int, list[Any]] = {}
        self._found: dict[int, Any] = {}

    def _note(self, objects: list[Any], batch: list[Any]) -> list[Any]:
        """Remember where the objects came from, and return those that are still worth following."""
        keys = list(self._keys_of(objects))
        hits = dict(compress(zip(keys, objects, strict=True), map(self.wanted.__contains__, keys)))
        self._found.update(hits)
        self.wanted -= hits.keys()
        if not self.wanted:
            objects = list(hits.values())
        new = {id(item): item for item in objects if id(item) not in self._batch_before}
        self._batch_before.update(dict.fromkeys(new, batch))
        return list(new.values())

    def explore(self, roots: Iterable[tuple[str, Any]]) -> None:
        queue: deque[Any] = deque()
        for name, value in list(roots):
            if self._graph[type(value)] and self._note([value], []):
                self._root_names[id(value)] = name
                queue.append(value)
        while queue and self.wanted and time.monotonic() < self._deadline:
            batch = [queue.popleft() for _ in range(min(_BATCH, len(queue)))]
            queue += self._note(self._graph.under(batch), batch)

    def _parents(self) -> dict[int, Any]:
        """Returns the parent of each object on the way from a root to something found."""
        parents: dict[int, Any] = {}
        orphans = set(map(id, self._found.values()))
        while orphans := orphans - self._root_names.keys() - parents.keys():
            batches = {id(batch): batch for batch in map(self._batch_before.__getitem__, orphans)}
            adopted = {}
            for batch in batches.values():
                for parent in batch:
                    for child in orphans.intersection(map(id, self._graph.referents(parent))):
                        if self._batch_before[child] is batch:
                            adopted[child] = parent
            parents.update(adopted)
            orphans = set(map(id, adopted.values()))
            if self._is_overdue():
                break
        return parents

    def _is_overdue(self) -> bool:
        return time.monotonic() > self._deadline + BUDGET_SECONDS

    def paths(self) -> Iterator[tuple[int, str]]:
        parents = self._parents()
        children = set(parents)
        links: dict[
            int, dict[int, str]
        ] = {}  # Each container is read once, however many paths go through it.

        def step_between(parent: Any, child: Any) -> str | None:
            if id(parent) not in links:
                links[id(parent)] = dict(reversed(list(_links(parent, children))))
            return links[id(parent)].get(id(child))

        for key, found in self._found.items():
            chain = [found]
            while id(chain[-1]) in parents:
                chain.append(parents[id(chain[-1])])
            if id(chain[-1]) in self._root_names:  # Unless another thread has moved it meanwhile.
                yield key, _spell(self._root_names[id(chain[-1])], chain[::-1], step_between)
            if self._is_overdue():
                return


def find_paths(
    wanted: Iterable[int], keys_of: _KeysOf = lambda objects: map(id, objects), *, in_modules: bool = True
) -> dict[int, str]:
    """Returns a path to an object with each wanted key, for as many as the budget allows."""
    search = _Search(wanted, keys_of)
    search.explore(_program_roots())
    if search.wanted and in_modules:
        search.explore(_module_roots())
    return dict(search.paths())
