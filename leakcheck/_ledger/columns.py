"""Reads a table's records a column at a time, which keeps a million of them at C speed."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from leakcheck._ledger import layout
from leakcheck._ledger.layout import RECORD_BYTES, RECORDS_OFFSET, Record, has_flag

# Translations for `bytes.translate`. The first is indexed by byte 0 of a record's state, which is its kind.
# The others are indexed by byte 1, which has its flags.
_STATES = [flags << 8 for flags in range(256)]
_CAN_LEAK = bytes(kind in (layout.BLOCK, layout.REGISTRATION, layout.TRACKED) for kind in range(256))
_COUNTS = bytes(not has_flag(state, layout.PERMANENT | layout.JUDGED) for state in _STATES)
_JUDGED = bytes(has_flag(state, layout.JUDGED) for state in _STATES)
_VIEWED = bytes(has_flag(state, layout.VIEWED) and not has_flag(state, layout.JUDGED) for state in _STATES)
_WITH_JUDGED = bytes((state | layout.JUDGED) >> 8 for state in _STATES)
_WITH_PERMANENT = bytes((state | layout.PERMANENT) >> 8 for state in _STATES)

# Some of a table's slots, as runs of neighbours.
Runs = list[slice]
_Item = TypeVar("_Item")


def _runs_of_ones(mask: bytes, offset: int = 0) -> Iterator[slice]:
    mask += b"\0"
    end = 0
    while (start := mask.find(1, end)) >= 0:
        end = mask.find(0, start)
        yield slice(offset + start, offset + end)


def pick(items: Sequence[_Item], runs: Runs) -> list[_Item]:
    picked: list[_Item] = []
    for run in runs:
        picked += items[run]
    return picked


def slots_of(runs: Runs) -> Iterator[int]:
    return (slot for run in runs for slot in range(run.start, run.stop))


def newest_epochs(table_address: int) -> "ctypes.Array[ctypes.c_int64]":
    """Returns the epoch of the newest record in each group of a table's slots."""
    return (ctypes.c_int64 * layout.GROUPS).from_address(table_address + layout.GROUPS_OFFSET)


class Columns:
    """The first `used` slots of the table at `address`."""

    def __init__(self, address: int, used: int) -> None:
        self._used = used
        self._newest = newest_epochs(address)
        # One type for every size, since ctypes keeps each array type that it makes.
        self._array = (ctypes.c_char * (1 << 40)).from_address(address + RECORDS_OFFSET)
        self._bytes = memoryview(self._array).cast("B")[: used * RECORD_BYTES]

    def _state_bytes(self, offset: int, run: slice) -> bytes:
        start, stop = run.start * RECORD_BYTES + offset, run.stop * RECORD_BYTES
        return self._array[start:stop:RECORD_BYTES]  # type: ignore[return-value]

    def kinds(self) -> bytes:
        return self._state_bytes(0, slice(0, self._used))

    def touched_since(self, epoch: int) -> Runs:
        """Returns slots that include those of every record made in this epoch or later, and reads no record."""
        if epoch <= 0:
            return [slice(0, self._used)]
        width = layout.RUN_SLOTS
        newest = self._newest[: self._used // width + 1]
        groups = list(_runs_of_ones(bytes(map(epoch.__le__, newest))))
        return [
            slice(start, min(lap + group.stop * width, self._used))
            for lap in range(0, self._used, layout.GROUPS * width)
            for group in groups
            if (start := lap + group.start * width) < self._used
        ]

    def _live_with(self, flags: bytes, run: slice) -> int:
        """Returns a byte for each slot: 1 where the record could leak and the translation `flags` accepts its flags."""
        can_leak = int.from_bytes(self._state_bytes(0, run).translate(_CAN_LEAK))
        return can_leak and (can_leak & int.from_bytes(self._state_bytes(1, run).translate(flags)))

    def count_judged(self) -> int:
        return self._live_with(_JUDGED, slice(0, self._used)).bit_count()

    def outstanding(self, since: int = 0) -> Runs:
        """Returns the slots that would be leaks if the program ended now. It may omit those older than `since`."""
        found: Runs = []
        for run in self.touched_since(since):
            if chosen := self._live_with(_COUNTS, run):
                found += _runs_of_ones(chosen.to_bytes(run.stop - run.start), run.start)
        return found

    def viewed(self, since: int = 0) -> Runs:
        """Returns the slots of freed blocks that a view keeps pinned. It may omit those older than `since`."""
        masks = (
            (self._state_bytes(1, run).translate(_VIEWED), run.start) for run in self.touched_since(since)
        )
        return [part for mask in masks for part in _runs_of_ones(*mask)]

    def of_kind(self, kind: int) -> Runs:
        return list(_runs_of_ones(self.kinds().translate(bytes(each == kind for each in range(256)))))

    def _field(self, name: str) -> Sequence[int]:
        field = getattr(Record, name)
        words = self._bytes.cast("q") if field.size == 8 else self._bytes.cast("i")
        return words[field.offset // field.size :: RECORD_BYTES // field.size]

    def where(self, runs: Runs, name: str, wanted: Callable[[int], bool]) -> Runs:
        field = self._field(name)
        present = set(pick(field, runs))
        accepted = set(filter(wanted, present))
        if accepted == present or not accepted:
            return runs if accepted else []
        masks = ((bytes(map(accepted.__contains__, field[run])), run.start) for run in runs)
        return [part for mask in masks for part in _runs_of_ones(*mask)]

    def column(self, name: str, runs: Runs) -> list[int]:
        return pick(self._field(name), runs)

    def kinds_and_flags(self, runs: Runs) -> list[int]:
        """Returns the low half-word of each state: its kind and the flags that every reader understands."""
        return pick(self._bytes.cast("H")[:: RECORD_BYTES // 2], runs)

    def mark_judged(self, runs: Runs) -> None:
        self._translate_flags(runs, _WITH_JUDGED)

    def mark_permanent(self, runs: Runs) -> None:
        self._translate_flags(runs, _WITH_PERMANENT)

    def _translate_flags(self, runs: Runs, translation: bytes) -> None:
        flags = self._bytes[1::RECORD_BYTES]
        for run in runs:
            flags[run] = flags[run].tobytes().translate(translation)
