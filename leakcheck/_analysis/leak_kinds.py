"""Gives each outstanding record one of the four leak kinds."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple

from leakcheck._analysis.findings import Error, Leak, group_errors, group_leaks
from leakcheck._analysis.holders import find_paths
from leakcheck._analysis.reachability import analyse, levels_under
from leakcheck._ledger import layout
from leakcheck._ledger.columns import Columns, Runs, pick, slots_of
from leakcheck._ledger.layout import has_flag, kind_of
from leakcheck._ledger.names import NAME_MASK, stack_of
from leakcheck._ledger.record_table import RecordTable
from leakcheck._ledger.stacks import Stack

_RECORD_NAMES = {layout.BLOCK: "block", layout.REGISTRATION: "registration", layout.TRACKED: "tracked memory"}
_MANY = 50_000  # From here on, a collection costs less than finding out whether one is needed.

# The kind of a verdict, and of its warning, about freed blocks that views keep pinned.
VIEWED = "view-outlives-block"
VIEWED_MESSAGE = "A view outlives its freed block, and keeps the block's memory pinned"

# Picks records by one field, such as "owner" or "epoch".
Choice = tuple[str, Callable[[int], bool]]
Selection = dict[RecordTable, tuple[Columns, Runs]]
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
        stack, holders = stack_of(self.site, stacks), tuple(self.holders)
        return Leak(self.kind, self.nbytes, self.blocks, stack, self.indirect_bytes, (self.origin,), holders)


def as_findings(
    verdicts: Iterable[Verdict], stacks: Mapping[int, Stack]
) -> tuple[tuple[Leak, ...], tuple[Error, ...]]:
    """Returns the loss records, and the warnings about views."""
    leaks, warnings = [], []
    for verdict in verdicts:
        if verdict.kind == VIEWED:
            warning = Error(VIEWED, VIEWED_MESSAGE, stack_of(verdict.site, stacks), is_warning=True)
            holders = tuple(verdict.holders)
            warnings.append(warning._replace(nbytes=verdict.nbytes, blocks=verdict.blocks, holders=holders))
        else:
            leaks.append(verdict.leak(stacks))
    return group_leaks(leaks), group_errors(warnings)


class _Handles(NamedTuple):
    """Each record's handle, and its fate."""

    handles: list[object]
    fates: list[str]
    lost_through: dict[int, int]


class _Key(NamedTuple):
    fate: str  # "reachable", "indirect", "lost" or "unknown"
    kind_and_flags: int
    site: int
    owner: int
    epoch: int
    label: int

    def kind(self) -> str:
        if self.fate == "unknown" or has_flag(self.kind_and_flags, layout.NATIVE):
            return "possible"
        if self.fate != "lost":
            return self.fate
        is_block = kind_of(self.kind_and_flags) == layout.BLOCK
        return "possible" if is_block and has_flag(self.kind_and_flags, layout.ADDRESS_READ) else "definite"

    def origin(self, owners: Mapping[int, str]) -> str:
        what = _RECORD_NAMES[kind_of(self.kind_and_flags)]
        owner = owners.get(self.owner & NAME_MASK)
        origin = f"{what} ({owner})" if owner else what
        label = owners.get(self.label) if self.label else None
        return f'{origin} labelled "{label}"' if label else origin


def verdicts_on(
    parts: Iterable[tuple[Columns, Runs]], owners: Mapping[int, str], known: _Handles | None = None
) -> list[Verdict]:
    """Groups records of any number of tables by leak kind and site. `known` is None when their process has gone."""
    all_sizes: list[int] = []
    fields: list[list[Any]] = [[] for _ in _Key._fields]
    for columns, runs in parts:
        all_sizes += columns.column("nbytes", runs)
        fields[1] += columns.kinds_and_flags(runs)
        for column, name in zip(fields[2:], _Key._fields[2:], strict=True):
            column += columns.column(name, runs)
    handles, fields[0], lost_through = known or ([], ["unknown"] * len(all_sizes), {})

    nbytes: Counter[_Row] = Counter()
    blocks: Counter[_Row] = Counter()
    for row, repeats in _count_rows([*fields, all_sizes]):
        nbytes[row[:-1]] += row[-1] * repeats
        blocks[row[:-1]] += repeats

    indirect_bytes: Counter[_Row] = Counter()
    if lost_through:
        row_of = dict(zip(map(id, handles), zip(*fields, strict=True), strict=True))
        for head, size in zip(map(lost_through.get, map(id, handles)), all_sizes, strict=True):
            if head in row_of:
                indirect_bytes[row_of[head]] += size

    holders = _holders([row for row in blocks if row[0] == "reachable"], fields, handles)
    verdicts = []
    for row in blocks:
        key = _Key._make(row)
        if kind_of(key.kind_and_flags) not in _RECORD_NAMES:
            continue  # A finalizer or another thread freed it while we were looking.
        sizes = nbytes[row], blocks[row], key.site, indirect_bytes[row]
        verdicts.append(Verdict(key.kind(), *sizes, key.origin(owners), holders.get(row, ()), key.epoch))
    return verdicts


def _count_rows(fields: list[list[Any]]) -> Iterator[tuple[_Row, int]]:
    """Yields each distinct row, and how often it occurs. Most fields never vary, and those are not hashed."""
    if not fields[0]:
        return
    row = [column[0] for column in fields]
    varying = [index for index, column in enumerate(fields) if column.count(row[index]) < len(column)] or [0]
    for values, repeats in Counter(zip(*(fields[index] for index in varying), strict=True)).items():
        for index, value in zip(varying, values, strict=True):
            row[index] = value
        yield tuple(row), repeats


def _holders(rows: list[_Row], fields: list[list[Any]], handles: list[object]) -> dict[_Row, tuple[str]]:
    """Returns the path to one handle of each of these groups."""
    if not rows:
        return {}
    for stride in (997, 1):  # A sample usually meets every group of a large table.
        sampled = zip(*(column[::stride] for column in fields), strict=True)
        examples = dict(zip(sampled, map(id, handles[::stride]), strict=True))
        if examples.keys() >= set(rows):
            break
    paths = find_paths(examples[row] for row in rows)
    return {row: (paths[examples[row]],) for row in rows if examples[row] in paths}


def select(tables: Sequence[RecordTable], choice: Choice | None, since: int) -> Selection:
    """Returns the chosen outstanding records. None that is chosen may be older than the epoch `since`."""
    selection = {}
    for table in tables:
        columns = table.columns()
        runs = columns.outstanding(since)
        selection[table] = columns, (columns.where(runs, *choice) if runs and choice else runs)
    return selection


def _find_fates(selection: Selection, *, with_others: bool) -> _Handles:
    handles: list[object] = []
    for table, (_, runs) in selection.items():
        handles += pick(table.handles, runs)
    selected = len(handles)
    for table, (_, runs) in selection.items() if with_others else ():
        gaps = map(slice, [0, *(run.stop for run in runs)], [*(run.start for run in runs), table.header.used])
        handles += [handle for handle in pick(table.handles, list(gaps)) if handle is not None]

    has_handle = list(map(is_not, handles, repeat(None)))
    if all(has_handle):
        fates, lost_through = analyse(handles)
    else:
        handles = list(compress(handles, has_handle))
        fates, lost_through = analyse(handles)
        handles, fates = _with_gaps(handles, has_handle, None), _with_gaps(fates, has_handle, "unknown")
    del handles[selected:], fates[selected:]
    return _Handles(handles, fates, lost_through)


def _with_gaps(items: list[Any], is_present: list[bool], gap: object) -> list[Any]:
    rest = iter(items)
    return [next(rest) if present else gap for present in is_present]


def held_under(roots: list[object], selection: Selection) -> list[tuple[RecordTable, int]]:
    """Returns the table and slot of each selected record whose handle one of the roots leads to."""
    slots = [(table, slot) for table, (_, runs) in selection.items() for slot in slots_of(runs)]
    if not slots:
        return []
    handles, fates, _ = _find_fates(selection, with_others=False)
    wanted = {id(handle) for handle, fate in zip(handles, fates, strict=True) if fate == "reachable"}
    found: set[int] = set()
    for level in levels_under(roots) if wanted else ():
        found |= wanted.intersection(map(id, level))
        if found == wanted:
            break
    return [
        (table, slot)
        for (table, slot), handle in zip(slots, handles, strict=True)
        if id(handle) in found
        and table.handles[slot] is handle  # Another thread may have freed it meanwhile.
    ]


def classify(
    tables: Sequence[RecordTable], owners: Mapping[int, str], choice: Choice | None, since: int
) -> tuple[Selection, list[Verdict]]:
    selection = select(tables, choice, since)
    count = sum(run.stop - run.start for _, runs in selection.values() for run in runs)
    if not count:
        return selection, []
    known = _find_fates(selection, with_others=False) if count < _MANY else None
    if known is None or "reachable" in known.fates:
        # What holds it may be garbage, or a lost handle that was not selected. Ruling those out is slow, so
        # it is done only now.
        del known
        made = [table.header.total_made for table in tables]
        gc.collect()
        if made != [table.header.total_made for table in tables]:  # Finalizers may have reused slots.
            selection = select(tables, choice, since)
        known = _find_fates(selection, with_others=True)
    return selection, verdicts_on(selection.values(), owners, known)
