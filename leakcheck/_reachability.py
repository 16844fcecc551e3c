"""Which handles the program has lost, found by trial deletion.

Books hold their handles strongly, so a lost handle is still there to look at. Take the objects under the
handles, and subtract from each one's reference count the references from within that set and from the books.
What has references left is held from outside, and so is everything under it. The rest is lost.

An edge that we cannot see only ever makes something look reachable, never lost. The work goes a level at a
time through `map` and `compress`, so a million handles with nothing under them cost no Python loop.
"""

import gc
import sys
from collections import Counter
from collections.abc import Iterable
from itertools import compress, repeat
from operator import gt
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from leakcheck._opaque import Opaque

_HAS_GC = 1 << 14
# A handle's owner can lead to the whole heap, so the walk stops at this many objects beyond the handles' own.
_SPARE_OBJECTS = 200_000
_OBJECTS_PER_HANDLE = 8


class Graph(dict[type, bool]):
    """The references that count as the program's. As a mapping: whether to look inside a type's objects."""

    def __init__(self) -> None:
        # Arrays hide from the collector. If numpy was never imported, there are none.
        self._array: Any = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._arrays: set[type] = set()

    def __missing__(self, cls: type) -> bool:
        if self._array and issubclass(cls, self._array):
            self._arrays.add(cls)
        can_hold = bool(cls.__flags__ & _HAS_GC) or cls in self._arrays
        self[cls] = enter = can_hold and not issubclass(cls, (Opaque, ModuleType, type))
        return enter

    def worth_entering(self, objects: list[Any]) -> list[Any]:
        return list(compress(objects, map(self.__getitem__, map(type, objects))))

    def under(self, objects: list[Any]) -> list[Any]:
        """What the objects refer to, once for each reference."""
        types = set(map(type, objects))
        found: list[Any] = []
        if FunctionType in types:
            for function in (item for item in objects if type(item) is FunctionType):
                shared = id(function.__globals__), id(function.__builtins__)  # type: ignore[attr-defined]
                found += [item for item in gc.get_referents(function) if id(item) not in shared]
            objects = [item for item in objects if type(item) is not FunctionType]
        found += gc.get_referents(*objects)
        if any([self[cls] and cls in self._arrays for cls in types]):  # noqa: C419  # Looks at every type.
            found += [self._array.base.__get__(item) for item in objects if type(item) in self._arrays]
        return self.worth_entering(found)


class Reachability(NamedTuple):
    """By `id` of handle. Those in neither are lost, and nothing lost leads to them."""

    reachable: set[int]
    lost_through: dict[int, int]  # To the handle at the head of its chain.


def _by_id(objects: list[Any]) -> dict[int, Any]:
    return dict(zip(map(id, objects), objects, strict=True))


def _explore(graph: Graph, handles: list[Any]) -> tuple[dict[int, Any], Counter[int]]:
    """The objects under the handles, and how often each is referred to from among them."""
    nodes = _by_id(handles)
    limit = _SPARE_OBJECTS + _OBJECTS_PER_HANDLE * len(nodes)
    inward: Counter[int] = Counter()
    level = list(nodes.values())
    while level and len(nodes) < limit:
        below = graph.under(level)
        inward.update(map(id, below))
        new = {key: item for key, item in _by_id(below).items() if key not in nodes}
        nodes.update(new)
        level = list(new.values())
    return nodes, inward


def _held_from_outside(nodes: dict[int, Any], known: Counter[int]) -> set[int]:
    # An object that only `nodes` holds shows how many references the counting itself adds.
    probe = {0: object()}
    (counting,) = map(sys.getrefcount, probe.values())
    accounted = map(counting.__add__, map(known.get, nodes, repeat(0)))
    return set(compress(nodes, map(gt, map(sys.getrefcount, nodes.values()), accounted)))


def _spread(graph: Graph, nodes: dict[int, Any], reachable: set[int]) -> None:
    level: Iterable[int] = reachable
    while level:
        level = (nodes.keys() & map(id, graph.under([nodes[key] for key in level]))) - reachable
        reachable |= level


def _chains(graph: Graph, nodes: dict[int, Any], lost: list[int], reachable: set[int]) -> dict[int, int]:
    """As in valgrind: each lost handle in turn claims those under it, so one heads each cycle."""
    handles = set(lost)
    through: dict[int, int] = {}
    seen: set[int] = set()
    for head in lost:
        if head in seen:
            continue
        seen.add(head)
        level = [head]
        while level:
            below = [key for key in map(id, graph.under([nodes[key] for key in level])) if key in nodes]
            level = []
            for key in below:
                if key in handles and key != head:
                    through.setdefault(key, head)
                if key not in seen and key not in reachable:
                    seen.add(key)
                    level.append(key)
    # A head is only ever claimed by a later one, so going backwards finds each final head in one step.
    for key in reversed(through):
        through[key] = through.get(through[key], through[key])
    return through


def analyse(handles: list[Any]) -> Reachability:
    """Each entry stands for two references that do not count: a book's, and this list's."""
    graph = Graph()
    nodes, inward = _explore(graph, handles)
    known = inward.copy()
    known.update(map(id, handles))
    known.update(map(id, handles))
    reachable = _held_from_outside(nodes, known)
    if not inward:
        return Reachability(reachable, {})
    _spread(graph, nodes, reachable)
    lost = [key for key in dict.fromkeys(map(id, handles)) if key not in reachable]
    if inward.keys().isdisjoint(lost):
        return Reachability(reachable, {})
    return Reachability(reachable, _chains(graph, nodes, lost, reachable))
