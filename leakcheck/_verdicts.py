"""Gives each outstanding record one of the four leak kinds."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple

from leakcheck import _layout
from leakcheck._book import Book
from leakcheck._findings import Leak, Stack
from leakcheck._names import NAME_MASK, stack_of
from leakcheck._reachability import analyse
from leakcheck._table import Runs, Table, pick

_RECORD_NAMES = {
    _layout.BLOCK: "block",
    _layout.REGISTRATION: "registration",
    _layout.TRACKED: "tracked memory",
}
_MANY = 50_000  # From here on, a collection costs less than finding out whether one is needed.

# Picks records by one field, such as "owner" or "epoch".
Choice = tuple[str, Callable[[int], bool]]
_Row = tuple[Any, ...]  # A `_Key`, as `zip` makes it.


class Verdict(NamedTuple):
    """Records that are alike in all but address and size. All but `epoch` goes into the journal."""

    kind: str
    nbytes: int
    blocks: int
    site: int
    indirect_bytes: int
    origin: str
    holders: Sequence[str]
    epoch: int = 0

    def leak(self, stacks: Mapping[int, Stack]) -> Leak:
        stack = stack_of(self.site, stacks)
        return Leak(
            self.kind,
            self.nbytes,
            self.blocks,
            stack,
            self.indirect_bytes,
            (self.origin,),
            tuple(self.holders),
        )


class _Holding(NamedTuple):
    """Each record's handle, and its fate."""

    handles: list[object]
    fates: list[str]
    lost_through: dict[int, int]


class _Key(NamedTuple):
    fate: str  # "reachable", "indirect", "lost" or "unknown"
    meaning: int
    site: int
    owner: int
    epoch: int

    def kind(self) -> str:
        if self.fate == "unknown" or self.meaning & _layout.NATIVE:
            return "possible"
        if self.fate != "lost":
            return self.fate
        is_block = self.meaning & _layout.KIND_MASK == _layout.BLOCK
        return "possible" if is_block and self.meaning & _layout.ADDRESS_READ else "definite"

    def origin(self, owners: Mapping[int, str]) -> str:
        what = _RECORD_NAMES[self.meaning & _layout.KIND_MASK]
        owner = owners.get(self.owner & NAME_MASK)
        return f"{what} ({owner})" if owner else what


class Records:
    """Outstanding records of any number of books, as columns."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._columns: tuple[list[int], ...] = ([], [], [], [])
        self._runs: list[tuple[Table, Runs]] = []

    def add(self, table: Table, runs: Runs) -> None:
        self._runs.append((table, runs))
        self.sizes += table.column("nbytes", runs)
        meanings, *others = self._columns
        meanings += table.meanings(runs)
        for column, name in zip(others, ("site", "owner", "epoch"), strict=True):
            column += table.column(name, runs)

    def mark_judged(self) -> None:
        for table, runs in self._runs:
            table.mark_judged(runs)

    def verdicts(self, owners: Mapping[int, str], holding: _Holding | None = None) -> list[Verdict]:
        """Without `holding`, nothing is known of the handles, as when their process has gone."""
        handles, fates, lost_through = holding or ([], ["unknown"] * len(self.sizes), {})
        columns: list[list[Any]] = [fates, *self._columns]

        nbytes: Counter[_Row] = Counter()
        blocks: Counter[_Row] = Counter()
        for row, repeats in _count_rows([*columns, self.sizes]):
            nbytes[row[:-1]] += row[-1] * repeats
            blocks[row[:-1]] += repeats

        indirect_bytes: Counter[_Row] = Counter()
        if lost_through:
            row_of = dict(zip(map(id, handles), zip(*columns, strict=True), strict=True))
            for head, size in zip(map(lost_through.get, map(id, handles)), self.sizes, strict=True):
                if head in row_of:
                    indirect_bytes[row_of[head]] += size

        holders = _holders([row for row in blocks if row[0] == "reachable"], columns, handles)
        verdicts = []
        for row in blocks:
            key = _Key._make(row)
            if key.meaning & _layout.KIND_MASK not in _RECORD_NAMES:
                continue  # A finalizer or another thread freed it while we were looking.
            sizes = nbytes[row], blocks[row], key.site, indirect_bytes[row]
            verdicts.append(Verdict(key.kind(), *sizes, key.origin(owners), holders.get(row, ()), key.epoch))
        return verdicts


def _count_rows(columns: list[list[Any]]) -> Iterator[tuple[_Row, int]]:
    """Each distinct row, and how often it occurs. Most columns never vary, and those are not hashed."""
    if not columns[0]:
        return
    row = [column[0] for column in columns]
    varying = [index for index, column in enumerate(columns) if column.count(row[index]) < len(column)] or [0]
    for values, repeats in Counter(zip(*(columns[index] for index in varying), strict=True)).items():
        for index, value in zip(varying, values, strict=True):
            row[index] = value
        yield tuple(row), repeats


def _holders(rows: list[_Row], columns: list[list[Any]], handles: list[object]) -> dict[_Row, tuple[str]]:
    """The path to one handle of each of these groups."""
    if not rows:
        return {}
    from leakcheck._holders import find_paths

    for stride in (997, 1):  # A sample usually meets every group of a large book.
        sampled = zip(*(column[::stride] for column in columns), strict=True)
        examples = dict(zip(sampled, map(id, handles[::stride]), strict=True))
        if examples.keys() >= set(rows):
            break
    paths = find_paths(examples[row] for row in rows)
    return {row: (paths[examples[row]],) for row in rows if examples[row] in paths}


def _select(books: Sequence[Book], choice: Choice | None) -> dict[Book, tuple[Table, Runs]]:
    selection = {}
    for book in books:
        table = book.table()
        runs = table.outstanding()
        selection[book] = table, table.where(runs, *choice) if runs and choice else runs
    return selection


def _holding(selection: dict[Book, tuple[Table, Runs]], *, with_others: bool) -> _Holding:
    handles: list[object] = []
    for book, (_, runs) in selection.items():
        handles += pick(book.handles, runs)
    selected = len(handles)
    for book, (_, runs) in selection.items() if with_others else ():
        gaps = map(slice, [0, *(run.stop for run in runs)], [*(run.start for run in runs), book.header.used])
        handles += [handle for handle in pick(book.handles, list(gaps)) if handle is not None]

    has_handle = list(map(is_not, handles, repeat(None)))
    if all(has_handle):
        fates, lost_through = analyse(handles)
    else:
        handles = list(compress(handles, has_handle))
        fates, lost_through = analyse(handles)
        handles, fates = _with_gaps(handles, has_handle, None), _with_gaps(fates, has_handle, "unknown")
    del handles[selected:], fates[selected:]
    return _Holding(handles, fates, lost_through)


def _with_gaps(items: list[Any], is_present: list[bool], gap: object) -> list[Any]:
    rest = iter(items)
    return [next(rest) if present else gap for present in is_present]


def classify(
    books: Sequence[Book], owners: Mapping[int, str], choice: Choice | None = None
) -> tuple[Records, list[Verdict]]:
    records = Records()
    selection = _select(books, choice)
    count = sum(run.stop - run.start for _, runs in selection.values() for run in runs)
    if not count:
        return records, []
    holding = _holding(selection, with_others=False) if count < _MANY else None
    if holding is None or "reachable" in holding.fates:
        # What holds it may be garbage, or a lost handle that was not selected. Ruling those out is dear, so
        # it is done only now.
        del holding
        made = [book.header.total_made for book in books]
        gc.collect()
        if made != [book.header.total_made for book in books]:  # Finalizers may have reused slots.
            selection = _select(books, choice)
        holding = _holding(selection, with_others=True)
    for table, runs in selection.values():
        records.add(table, runs)
    return records, records.verdicts(owners, holding)
