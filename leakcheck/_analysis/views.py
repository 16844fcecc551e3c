"""Finds freed blocks that a view still keeps pinned. That is legal, so each is a warning and not a leak.

A tensor holds its buffer in C++, where the collector cannot follow. So a view is matched to its block by the
address that it starts at, and not by references.
"""

import gc
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from leakcheck._analysis.holders import find_paths
from leakcheck._analysis.leak_kinds import VIEWED, Choice, Verdict
from leakcheck._analysis.reachability import levels_under
from leakcheck._ledger.columns import Columns, Runs
from leakcheck._ledger.record_table import RecordTable
from leakcheck._support.cpython import address_of
from leakcheck._support.grouping import grouped


class _Block(NamedTuple):
    address: int
    nbytes: int
    site: int
    epoch: int


def _address_readers() -> dict[type, Callable[[Any], int]]:
    """Returns how to ask each type of view for its address. A subclass of Tensor could run the program's code."""
    readers: dict[type, Callable[[Any], int]] = {memoryview: address_of}
    if array := getattr(sys.modules.get("numpy"), "ndarray", None):
        interface = array.__array_interface__.__get__
        readers |= dict.fromkeys([array, *array.__subclasses__()], lambda view: interface(view)["data"][0])
    for module, name in ("torch", "Tensor"), ("torch.nn", "Parameter"), ("torch", "UntypedStorage"):
        if cls := getattr(sys.modules.get(module), name, None):
            readers[cls] = cls.data_ptr
    return readers


class _Blocks:
    """Tells which of some blocks an object is a view of."""

    def __init__(self, blocks: Iterable[_Block]) -> None:
        self._ends = {block.address: block.address + block.nbytes for block in blocks}
        self._starts = sorted(self._ends)
        self._readers = _address_readers()

    def behind(self, objects: list[Any]) -> list[int]:
        """Returns for each object the address of its block, or 0."""
        return [self._behind(item) if type(item) in self._readers else 0 for item in objects]

    def _behind(self, view: Any) -> int:
        with suppress(RuntimeError, ValueError):  # A sparse tensor or a released memoryview has no address.
            address = self._readers[type(view)](view)
            start = self._starts[bisect_right(self._starts, address) - 1]
            if start <= address < self._ends[start]:
                return start
        return 0


def select_views(
    tables: Sequence[RecordTable], choice: Choice | None, since: int
) -> list[tuple[Columns, Runs]]:
    selection = []
    for table in tables:
        columns = table.columns()
        if runs := columns.viewed(since):
            selection.append((columns, columns.where(runs, *choice) if choice else runs))
    return selection


def _by_site(selection: list[tuple[Columns, Runs]], leaving: Sequence[object]) -> dict[int, list[_Block]]:
    blocks = [
        _Block(*row)
        for columns, runs in selection
        for row in zip(*(columns.column(name, runs) for name in _Block._fields), strict=True)
    ]
    excused: set[int] = set()
    if blocks and leaving:
        excused.update(*map(_Blocks(blocks).behind, levels_under(leaving)))
    return grouped((block for block in blocks if block.address not in excused), lambda block: block.site)


def _holders(sites: dict[int, list[_Block]], *, in_modules: bool) -> dict[int, str]:
    """Looks for two blocks of each site, since the loop's own variable may be the nearest holder of one."""
    examples = [blocks[index] for blocks in sites.values() for index in (0, -1)]
    if not examples:
        return {}
    addresses = (block.address for block in examples)
    return find_paths(addresses, _Blocks(examples).behind, in_modules=in_modules)


def find_views(
    tables: Sequence[RecordTable], choice: Choice | None, since: int, leaving: Sequence[object]
) -> list[Verdict]:
    """A view in one of the objects `leaving` does not count, since those are about to be dropped."""
    sites = _by_site(select_views(tables, choice, since), leaving)
    # A variable or two that linger are found at once, and then there is no garbage to rule out.
    paths = _holders(sites, in_modules=False) if all(len(blocks) <= 2 for blocks in sites.values()) else {}
    if len(paths) < sum(map(len, sites.values())):
        gc.collect()
        sites = _by_site(select_views(tables, choice, since), leaving)
        paths = _holders(sites, in_modules=True)

    verdicts = []
    for (site, epoch), blocks in grouped(chain(*sites.values()), attrgetter("site", "epoch")).items():
        holders = [paths[block.address] for block in blocks if block.address in paths]
        nbytes = sum(block.nbytes for block in blocks)
        verdicts.append(Verdict(VIEWED, nbytes, len(blocks), site, 0, "", holders, epoch))
    return verdicts
