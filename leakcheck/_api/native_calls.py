"""What the native watcher saw in this very process, divided among the tests and fixtures that were running.

The watcher knows nothing of checks, and leaves the epoch of each new record at 0. So whenever one check gives way to
another, the records that still have 0 are given the epoch of the one that ran. The watcher's table is a file in the
run folder, which is mapped here a second time.
"""

import ctypes
import json
import mmap
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from leakcheck._analysis.findings import Error, Leak
from leakcheck._ledger import layout
from leakcheck._ledger.columns import Columns, slots_of
from leakcheck._ledger.journal import RUN_VARIABLE
from leakcheck._ledger.layout import RECORD_BYTES, RECORDS_OFFSET, Record, RecordTableHeader
from leakcheck._support.libc import MAP_FAILED, libc
from leakcheck._watcher.judge import Judge
from leakcheck._watcher.protocol import HANDLES_OFFSET
from leakcheck._watcher.symbols import Symbols

_TABLE_SUFFIX = ".0.book"


class NativeShare:
    """The part of the watcher's table that one test or fixture answers for."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.slots: set[int] = set()
        self.events: Counter[int] = Counter()  # How often each happened, by its slot.


class _Table:
    def __init__(self, path: Path) -> None:
        self.journal = path.with_name(path.name.removesuffix(_TABLE_SUFFIX) + ".journal")
        self._path = path
        self._address = self._nbytes = 0
        self._map()

    def _map(self) -> None:
        # Python's mmap would keep a descriptor, which a test could close or count.
        with self._path.open("r+b") as file:
            nbytes = os.fstat(file.fileno()).st_size
            access = mmap.PROT_READ | mmap.PROT_WRITE
            address = libc.mmap(None, nbytes, access, mmap.MAP_SHARED, file.fileno(), 0)
        if address == MAP_FAILED:
            raise OSError(ctypes.get_errno(), "cannot map the native watcher's table")
        # An earlier mapping is left in place: the file at least doubles, or grows by 8 MiB, so there are few.
        self._address, self._nbytes = address, nbytes
        self.header = RecordTableHeader.from_address(address)
        self.handles_made = ctypes.c_int64.from_address(address + HANDLES_OFFSET)

    def columns(self) -> Columns:
        used = self.header.used
        if RECORDS_OFFSET + used * RECORD_BYTES > self._nbytes:
            self._map()
        return Columns(self._address, used)

    def record(self, slot: int) -> Record:
        return Record.from_address(self._address + RECORDS_OFFSET + slot * RECORD_BYTES)


class NativeCalls:
    """Outside the `leakcheck` command it finds nothing."""

    def __init__(self) -> None:
        self._folder = os.environ.get(RUN_VARIABLE, "")
        self._tables: dict[int, _Table] = {}  # By process id, since a forked child starts a table of its own.
        self._not_ours: set[str] = set()
        self._totals: tuple[int, ...] = ()
        self._events: dict[int, int] = {}
        self._blamed: dict[int, int] = {}  # The epoch of each slot that a share has answered for.
        self._symbols = Symbols()

    def _table(self) -> _Table | None:
        """The watcher makes its table at the first call that it sees."""
        pid = os.getpid()
        if pid not in self._tables and os.path.isdir(self._folder):
            for name in os.listdir(self._folder):
                if name.startswith(f"{pid}-w") and name.endswith(_TABLE_SUFFIX) and self._is_ours(name):
                    self._tables[pid], self._events, self._blamed = _Table(Path(self._folder, name)), {}, {}
        return self._tables.get(pid)

    def _is_ours(self, name: str) -> bool:
        """A program that this process ran before an exec may have left a table under the same process id."""
        if name in self._not_ours:
            return False
        with Path(self._folder, name).open("rb") as file:
            if int.from_bytes(file.read(8), "little") != layout.MAGIC:
                return False  # Another thread is making it right now.
        if name.encode() not in Path("/proc/self/maps").read_bytes():
            self._not_ours.add(name)
        return name not in self._not_ours

    def charge(self, share: NativeShare) -> None:
        """Adds to `share` all that happened since the last call."""
        if not (table := self._table()):
            return
        header = table.header
        made = header.total_made + table.handles_made.value
        totals = header.pid, made, header.total_ended, header.used, header.first_vacant
        if totals != self._totals:
            self._totals = totals
            columns = table.columns()
            for slot in slots_of(columns.where(columns.outstanding(), "epoch", (0).__eq__)):
                table.record(slot).epoch = share.epoch
                share.slots.add(slot)
            events = slots_of(columns.of_kind(layout.FREED_BLOCK))
            self._events = {slot: self._events.get(slot, 0) for slot in events}
        for slot, before in self._events.items():
            self._events[slot] = repeats = table.record(slot).epoch
            if repeats != before:
                share.events[slot] += repeats - before - self._count_blamed(table, slot)

    def _count_blamed(self, table: _Table, event: int) -> int:
        """When an earlier test's leak loses its memory or its context, that is no fault of what is running now."""
        records = ((slot, table.record(slot)) for slot in self._blamed)
        lost = [
            slot for slot, record in records if (record.link, record.epoch) == (event, self._blamed[slot])
        ]
        for slot in lost:
            del self._blamed[slot]
        return len(lost)

    def _outstanding(self, table: _Table, share: NativeShare) -> Iterator[int]:
        for slot in share.slots:
            record = table.record(slot)
            is_live = layout.kind_of(record.state) in (layout.BLOCK, layout.REGISTRATION)
            if is_live and record.epoch == share.epoch:
                yield slot

    def judge(self, share: NativeShare) -> tuple[list[Leak], list[Error]]:
        """The command's own judge decides, from a copy of the table that has only this share."""
        table = self._tables.get(os.getpid())
        if not table or not (slots := [*self._outstanding(table, share), *(+share.events)]):
            return [], []
        used = max(slots) + 1
        copy = ctypes.create_string_buffer(RECORDS_OFFSET + used * RECORD_BYTES)
        records = (Record * used).from_buffer(copy, RECORDS_OFFSET)
        for slot in slots:
            records[slot] = table.record(slot)
            if layout.kind_of(records[slot].state) == layout.FREED_BLOCK:
                records[slot].epoch = share.events[slot]
            elif not records[slot].link:
                self._blamed[slot] = share.epoch
        entries: dict[str, list[list[Any]]] = {}
        for line in table.journal.read_bytes().split(b"\n")[:-1]:
            tag, *fields = json.loads(os.fsdecode(line))
            entries.setdefault(tag, []).append(fields)
        judge = Judge(entries, self._symbols, has_ended=True)
        leaks, errors, _ = judge.findings(Columns(ctypes.addressof(copy), used))
        return leaks, errors

    def allow(self, share: NativeShare) -> None:
        """Keeps the command from counting what this share has outstanding."""
        if table := self._tables.get(os.getpid()):
            table.columns().mark_permanent(
                [slice(slot, slot + 1) for slot in self._outstanding(table, share)]
            )
