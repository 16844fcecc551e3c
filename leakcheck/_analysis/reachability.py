"""Which handles the program has lost, found by trial deletion.

Tables hold their handles strongly, so a lost handle is still there to look at. Take the objects under the
handles, and subtract from each one's reference count the references from within that set and from the tables.
What has references left is held from outside, and so is everything under it. The rest is lost.

An edge that we cannot see only ever makes something look reachable, never lost. The work goes a level at a
time through `map` and `compress`, so a million handles cost no Python loop unless lost ones hold others.
"""

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress, islice, repeat
from operator import add, eq, gt, not_
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from leakcheck._support.opaque import Opaque

_HAS_GC = 1 << 14
# A handle's owner can lead to the whole heap, so the walk stops at this many objects beyond the handles' own.
_SPARE_OBJECTS = 200_000
_OBJECTS_PER_HANDLE = 8


class Graph(dict[type, bool]):
    """The references that count as the program's. As a mapping: whether to look inside a type's objects."""

    def __init__(self) -> None:
        # Arrays hide from the collector. If numpy was never imported, there are none.
        self._array: Any = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._special: set[type] = {FunctionType}  # For which the collector's answer is not ours.

    def __missing__(self, cls: type) -> bool:
        if self._array and issubclass(cls, self._array):
            self._special.add(cls)
        can_hold = bool(cls.__flags__ & _HAS_GC) or cls in self._special
        self[cls] = enter = can_hold and not issubclass(cls, (Opaque, ModuleType, type))
        return enter

    def referents(self, item: Any) -> list[Any]:
        """Returns what one object refers to, once for each reference."""
        found = gc.get_referents(item)
        if type(item) is FunctionType:
            shared = id(item.__globals__), id(item.__builtins__)  # type: ignore[attr-defined, unused-ignore]
            return [each for each in found if id(each) not in shared]
        if self[type(item)] and type(item) in self._special:
            found.append(self._array.base.__get__(item))
        return found

    def under(self, objects: list[Any]) -> list[Any]:
        """Returns what the objects refer to that is worth looking inside, once for each reference."""
        special = {cls for cls in set(map(type, objects)) if self[cls] and cls in self._special}
        plain = [item for item in objects if type(item) not in special] if special else objects
        found = gc.get_referents(*plain)
        if special:
            found += [each for item in objects if type(item) in special for each in self.referents(item)]
        enter = {cls: self[cls] for cls in set(map(type, found))}
        if all(enter.values()) or not any(enter.values()):
            return found if any(enter.values()) else []
        return list(compress(found, map(enter.__getitem__, map(type, found))))


class _WithoutTestRunner(Graph):
    """pytest's objects lead to every test and fixture of the session."""

    def __missing__(self, cls: type) -> bool:
        if str(cls.__module__).partition(".")[0] in ("_pytest", "pluggy"):
            self[cls] = False
            return False
        return super().__missing__(cls)


def levels_under(roots: Iterable[object]) -> Iterator[list[Any]]:
    """Yields the roots, then the containers that they refer to, and so on. An object may be yielded again."""
    graph = _WithoutTestRunner()
    seen: dict[int, Any] = {}
    level = [root for root in roots if graph[type(root)]]
    while level:
        yield level
        new = {key: item for key, item in _by_id(level).items() if key not in seen}
        seen.update(new)
        level = graph.under(list(new.values()))


class Reachability(NamedTuple):
    fates: list[str]  # For each handle: "reachable", "indirect" or "lost".
    lost_through: dict[int, int]  # From the `id` of an indirect handle to that of the head of its chain.


def _by_id(objects: list[Any]) -> dict[int, Any]:
    return dict(zip(map(id, objects), objects, strict=True))


def _explore(graph: Graph, alone: list[Any], held: list[Any]) -> tuple[dict[int, Any], Counter[int]]:
    """Returns the held handles and the objects under any handle, and how often each is referred to from among them."""
    nodes = _by_id(held)
    limit = _SPARE_OBJECTS + _OBJECTS_PER_HANDLE * (len(alone) + len(held))
    inward: Counter[int] = Counter()
    level = [*alone, *nodes.values()]
    while level and len(nodes) < limit:
        below = graph.under(level)
        inward.update(map(id, below))
        new = {key: item for key, item in _by_id(below).items() if key not in nodes}
        nodes.update(new)
        level = list(new.values())
    return nodes, inward


def _counting_overhead() -> int:
    """Returns the count of an object that only a container holds, taken the way that the real ones are."""
    return next(map(sys.getrefcount, [object()]))


def _held_from_outside(nodes: dict[int, Any], inward: Counter[int], held: list[Any]) -> set[int]:
    # Each entry of `held` stands for three references: its own, the caller's list's and a table's.
    ours = map((3).__mul__, map(Counter(map(id, held)).get, nodes, repeat(0)))
    accounted = map(_counting_overhead().__add__, map(add, ours, map(inward.get, nodes, repeat(0))))
    return set(compress(nodes, map(gt, map(sys.getrefcount, nodes.values()), accounted)))


def _spread(graph: Graph, nodes: dict[int, Any], reachable: set[int]) -> None:
    level: Iterable[int] = reachable
    while level:
        level = (nodes.keys() & map(id, graph.under([nodes[key] for key in level]))) - reachable
        reachable |= level


def _chains(
    graph: Graph, nodes: dict[int, Any], starts: list[Any], lost: set[int], seen: set[int]
) -> dict[int, int]:
    """As in valgrind: each lost handle in turn claims the lost ones under it, so one heads each cycle."""
    through: dict[int, int] = {}
    for start in starts:
        head = id(start)
        if head in seen:
            continue
        seen.add(head)
        stack = [start]
        while stack:
            for key in map(id, graph.referents(stack.pop())):
                if key in lost and key != head:
                    through.setdefault(key, head)
                if key in nodes and key not in seen:
                    seen.add(key)
                    stack.append(nodes[key])
    # A head is only ever claimed by a later one, so going backwards finds each final head in one step.
    for key in reversed(through):
        through[key] = through.get(through[key], through[key])
    return through


def _are_independent(graph: Graph, handles: list[Any]) -> bool:
    """Returns whether no handle is listed twice or lies under another. Then any other reference is the program's."""
    ids = sorted(map(id, handles))
    if any(map(eq, ids, islice(ids, 1, None))):
        return False
    below = _explore(graph, handles, [])[0]
    return not below or set(map(type, below.values())).isdisjoint(map(type, handles))


def analyse(handles: list[Any]) -> Reachability:
    """`handles` has an entry for each reference from a table, and is the caller's only reference to them."""
    unheld = _counting_overhead() + 1
    counts = list(map(sys.getrefcount, handles))
    if counts.count(unheld) == len(counts):
        return Reachability(["lost"] * len(counts), {})
    is_held = list(map(gt, counts, repeat(unheld)))
    graph = Graph()
    if _are_independent(graph, handles):
        return Reachability(["reachable" if held else "lost" for held in is_held], {})

    alone, held = list(compress(handles, map(not_, is_held))), list(compress(handles, is_held))
    nodes, inward = _explore(graph, alone, held)
    reachable = _held_from_outside(nodes, inward, held)
    _spread(graph, nodes, reachable)
    lost = set(map(id, held)) - reachable
    lost_through = _chains(graph, nodes, alone + held, lost, set(reachable)) if lost else {}
    fates = dict.fromkeys(reachable, "reachable") | dict.fromkeys(lost_through, "indirect")
    return Reachability(list(map(fates.get, map(id, handles), repeat("lost"))), lost_through)
