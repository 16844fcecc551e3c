"""Gives each outstanding record one of the four leak kinds."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple

from leakcheck import _layout
from leakcheck._book import Book
from leakcheck._findings import Leak, Stack
from leakcheck._names import NAME_MASK, stack_of
from leakcheck._reachability import Reachability, analyse
from leakcheck._table import Table

_RECORD_NAMES = {
    _layout.BLOCK: "block",
    _layout.REGISTRATION: "registration",
    _layout.TRACKED: "tracked memory",
}
_NO_HANDLE = id(None)

# Picks records by one field, such as "owner" or "epoch".
Choice = tuple[str, Callable[[int], bool]]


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


class _Key(NamedTuple):
    handle_is: str  # "reachable", "indirect", "lost" or "unknown"
    meaning: int
    site: int
    owner: int
    epoch: int

    def kind(self) -> str:
        if self.handle_is == "unknown" or self.meaning & _layout.NATIVE:
            return "possible"
        if self.handle_is != "lost":
            return self.handle_is
        is_block = self.meaning & _layout.KIND_MASK == _layout.BLOCK
        return "possible" if is_block and self.meaning & _layout.ADDRESS_READ else "definite"

    def origin(self, owners: Mapping[int, str]) -> str:
        what = _RECORD_NAMES.get(self.meaning & _layout.KIND_MASK, "memory")
        owner = owners.get(self.owner & NAME_MASK)
        return f"{what} ({owner})" if owner else what


class Records:
    """Outstanding records of any number of books, as columns."""

    def __init__(self) -> None:
        self.handle_ids: list[int] = []
        self.sizes: list[int] = []
        self._columns: tuple[list[int], ...] = ([], [], [], [])
        self._slots: list[tuple[Table, list[int]]] = []

    def add(self, table: Table, slots: list[int], handle_ids: Iterable[int] | None = None) -> None:
        self._slots.append((table, slots))
        self.handle_ids += repeat(_NO_HANDLE, len(slots)) if handle_ids is None else handle_ids
        self.sizes += table.column("nbytes", slots)
        meanings, *others = self._columns
        meanings += table.meanings(slots)
        for column, name in zip(others, ("site", "owner", "epoch"), strict=True):
            column += table.column(name, slots)

    def mark_judged(self) -> None:
        for table, slots in self._slots:
            table.mark_judged(slots)

    def verdicts(self, owners: Mapping[int, str], found: Reachability | None = None) -> list[Verdict]:
        reachable, lost_through = found or (set(), {})
        fates = dict.fromkeys(reachable, "reachable") | dict.fromkeys(lost_through, "indirect")
        fates[_NO_HANDLE] = "unknown"
        columns: list[list[Any]] = [list(map(fates.get, self.handle_ids, repeat("lost"))), *self._columns]

        nbytes: Counter[tuple[object, ...]] = Counter()
        blocks: Counter[tuple[object, ...]] = Counter()
        for row, repeats in Counter(zip(*columns, self.sizes, strict=True)).items():
            nbytes[row[:-1]] += row[-1] * repeats
            blocks[row[:-1]] += repeats

        indirect_bytes: Counter[tuple[object, ...]] = Counter()
        if lost_through:
            key_of = dict(zip(self.handle_ids, zip(*columns, strict=True), strict=True))
            for handle, size in zip(self.handle_ids, self.sizes, strict=True):
                if head := key_of.get(lost_through.get(handle, 0)):
                    indirect_bytes[head] += size

        holders = _holders(columns, self.handle_ids) if reachable else {}
        verdicts = []
        for row in blocks:
            key = _Key._make(row)
            sizes = nbytes[row], blocks[row], key.site, indirect_bytes[row]
            verdicts.append(Verdict(key.kind(), *sizes, key.origin(owners), holders.get(row, ()), key.epoch))
        return verdicts


def _holders(columns: Sequence[Sequence[object]], ids: list[int]) -> dict[tuple[object, ...], tuple[str]]:
    """The path to one handle of each reachable group."""
    from leakcheck._holders import find_paths

    pairs = zip(ids, zip(*columns, strict=True), strict=True)
    return {
        key: (path,)
        for key, path in find_paths(dict(compress(pairs, map("reachable".__eq__, columns[0])))).items()
    }


def _without_none(handles: list[object]) -> list[object]:
    return list(compress(handles, map(is_not, handles, repeat(None))))


def _gather(books: Sequence[Book], choice: Choice | None) -> tuple[Records, list[object]]:
    records = Records()
    handles: list[object] = []
    for book in books:
        table = book.table()
        slots = table.outstanding()
        if slots and choice:
            field, wanted = choice
            values = table.column(field, slots)
            slots = list(compress(slots, map(set(filter(wanted, set(values))).__contains__, values)))
        if slots:
            chosen = list(map(book.handles.__getitem__, slots))
            records.add(table, slots, map(id, chosen))
            handles += _without_none(chosen)
    return records, handles


def classify(
    books: Sequence[Book], owners: Mapping[int, str], choice: Choice | None = None
) -> tuple[Records, list[Verdict]]:
    records, handles = _gather(books, choice)
    if not records.sizes:
        return records, []
    found = analyse(handles)
    if not found.reachable.isdisjoint(records.handle_ids):
        # What holds it may be garbage, or a lost handle that was not chosen. Ruling those out is dear, so
        # it is done only now. Collecting runs finalizers, which may free things.
        handles.clear()
        gc.collect()
        records = _gather(books, choice)[0]
        found = analyse(_without_none([handle for book in books for handle in book.handles]))
    return records, records.verdicts(owners, found)
