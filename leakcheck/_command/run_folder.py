"""Reads what a run's processes wrote. `leakcheck._ledger.journal` describes the files.

Nothing here is trusted: a program that scribbles on its memory can scribble on its tables. Whatever does not
add up becomes an error, so that a gate which could not see never passes.
"""

import ctypes
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from leakcheck._analysis.findings import HANDLES_CHECKED, Error, Findings, Leak, LeakKind, Usage, combine
from leakcheck._analysis.leak_kinds import Verdict, verdicts_on
from leakcheck._command.kernel_counts import KernelCount, with_unexplained
from leakcheck._ledger import layout
from leakcheck._ledger.columns import Columns
from leakcheck._ledger.journal import BROKEN, INTACT, PASSING_SUFFIX
from leakcheck._ledger.layout import RECORD_BYTES, RECORDS_OFFSET, RecordTableHeader
from leakcheck._ledger.names import stack_of
from leakcheck._ledger.stacks import Frame, Stack
from leakcheck._support import procfs
from leakcheck._support.grouping import grouped
from leakcheck._support.procfs import Process
from leakcheck._support.schema import Count, checked, parse
from leakcheck._watcher.judge import Judge
from leakcheck._watcher.protocol import HANDLES_OFFSET
from leakcheck._watcher.symbols import Symbols

_GRACE_SECONDS = 2.0
_SHAPES: dict[str, Any] = {
    "process": tuple[Count, Count, Count, str, Count | None, list[str]],
    "book": tuple[str],
    "site": tuple[Count, list[tuple[str, str, Count, str, Count]]],
    "name": tuple[Count, str],
    "leaks": tuple[list[tuple[LeakKind, Count, Count, Count, Count, str, list[str]]]],
    "error": tuple[Count, str, str, Count, Count, list[tuple[str, Count]]],
    "warning": tuple[str, str, Count, Count, Count, list[str]],
    "note": tuple[str],
    "kernel": tuple[Count],
    "exit": tuple[()],
    "watcher": tuple[Count],
    "interface": tuple[Count, str, str, Count, Count, Count],
    "native-site": tuple[Count, str, list[tuple[str, Count, Count]], list[tuple[str, str, Count]]],
}


def _entry(line: bytes, number: int) -> list[Any]:
    try:
        entry: list[Any] = parse(os.fsdecode(line))
        checked(entry[1:], _SHAPES[entry[0]])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError(f"line {number} of its journal makes no sense") from None
    return entry


def _identity(journal: Path) -> tuple[Process, int]:
    """Returns the writer's process, and when that started."""
    with journal.open("rb") as file:
        tag, *fields = _entry(file.readline(), 1)
    if tag != "process":
        raise ValueError("its journal has lost its first line")
    pid, started, parent, host, rank, command = fields
    return Process(pid, parent, host, rank, tuple(command)), started


def _is_running(process: Process, started: int) -> bool:
    return started != 0 and procfs.start_time(process.pid) == started


class _RecordTableCopy:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            head = file.read(RECORDS_OFFSET)
            self.header = RecordTableHeader.from_buffer_copy(head.ljust(RECORDS_OFFSET, b"\0"))
            if (self.header.magic, self.header.version) != (layout.MAGIC, layout.VERSION):
                raise ValueError("a table's header is overwritten, or is of another version")
            self.has_handles = any(head[HANDLES_OFFSET : HANDLES_OFFSET + 8])
            totals = self.header.total_made, self.header.total_ended, self.header.total_bytes
            if not 1 <= self.header.used <= layout.MAX_RECORDS + 1 or min(totals) < 0:
                raise ValueError("a table's header is overwritten")
            used = min(self.header.used, (os.fstat(file.fileno()).st_size - RECORDS_OFFSET) // RECORD_BYTES)
            if used < min(self.header.used, self.header.limit) and not self.header.full:
                raise ValueError("a table is cut short")
            self._memory = ctypes.create_string_buffer(RECORDS_OFFSET + max(used, 0) * RECORD_BYTES)
            file.seek(0)
            file.readinto(self._memory)
            self._first_unused = file.read(RECORD_BYTES)
        self.columns = Columns(ctypes.addressof(self._memory), max(used, 0))
        if self.columns.kinds().translate(None, bytes(range(layout.FREED_BLOCK + 1))):
            raise ValueError("a table's records are overwritten")

    def check_none_vanished(self) -> None:
        """Detects wiped records, for a process that never wrote its exit.

        A slot that was ever used has a site, but for one that the process was filling when it was killed.
        """
        sites = self.columns.column("site", [slice(1, None)])
        made, outstanding = self.header.total_made, self.header.total_made - self.header.total_ended
        expected = max(min(len(sites) - 1, made), min(len(sites), outstanding))
        if len(sites) - sites.count(0) < expected or any(self._first_unused):
            raise ValueError("a table has lost records")


class _Writer:
    """One journal and its tables."""

    def __init__(self, journal: Path, tables: Sequence[str], process: Process, *, running: bool) -> None:
        self._process = process
        self._running = running
        self._journal = journal
        self._entries = self._read(journal)
        names = [name for (name,) in self._entries["book"]]
        self._tables = [_RecordTableCopy(journal.with_name(name)) for name in names]
        if running:
            # The journal is read again after the tables, since a writer journals a site before a record uses it.
            self._entries = self._read(journal)
        for name in tables if not running else ():
            if name not in names and journal.with_name(name).read_bytes()[RECORDS_OFFSET:].strip(b"\0"):
                raise ValueError("its journal has lost a table")

    @cached_property
    def _stacks(self) -> dict[int, Stack]:
        sites = self._entries["site"]
        if (passing := self._journal.with_suffix(PASSING_SUFFIX)).exists():
            sites = sites + self._read(passing)["site"]
        return {number: tuple(Frame(*frame) for frame in frames) for number, frames in sites}

    @property
    def is_watcher(self) -> bool:
        return bool(self._entries["watcher"])

    @property
    def own_kernel_count(self) -> KernelCount | None:
        """What the process itself found at exit. That is exact, and takes no ptrace."""
        counts = [KernelCount(unexplained=nbytes, is_final=True) for (nbytes,) in self._entries["kernel"]]
        return counts[-1] if counts else None

    def _read(self, journal: Path) -> dict[str, list[list[Any]]]:
        # A line with no end is still being written, or its writer was killed. Nothing refers to it yet.
        *lines, _ = journal.read_bytes().split(b"\n")
        entries: dict[str, list[list[Any]]] = {tag: [] for tag in _SHAPES}
        for number, line in enumerate(lines, 1):
            tag, *fields = _entry(line, number)
            entries[tag].append(fields)
        return entries

    def _judged(self) -> list[Verdict]:
        verdicts = [Verdict(*fields) for (group,) in self._entries["leaks"] for fields in group]
        marked = sum(table.columns.count_judged() for table in self._tables)
        if marked > sum(each.blocks for each in verdicts):
            raise ValueError("its journal has lost leaks")
        return verdicts

    def _unjudged(self) -> list[Verdict]:
        parts = [(table.columns, table.columns.outstanding()) for table in self._tables]
        if any(min(columns.column("nbytes", runs), default=0) < 0 for columns, runs in parts):
            raise ValueError("a table's records are overwritten")
        return verdicts_on(parts, dict(self._entries["name"]))

    def _errors(self) -> list[Error]:
        errors = []
        latest = {number: fields for number, *fields in self._entries["error"]}
        for kind, message, site, count, related in latest.values():
            stacks = tuple((title, stack_of(at, self._stacks)) for title, at in related)
            errors.append(Error(kind, message, stack_of(site, self._stacks), count, stacks))
        for kind, message, site, nbytes, blocks, holders in self._entries["warning"]:
            warning = Error(kind, message, stack_of(site, self._stacks), is_warning=True)
            errors.append(warning._replace(nbytes=nbytes, blocks=blocks, holders=tuple(holders)))
        if any(table.header.full for table in self._tables):
            errors.append(Error("ledger-full", "The leak ledger is full, so leaks may have gone unseen"))
        return errors

    def _usage(self) -> Usage:
        headers = [table.header for table in self._tables]
        return Usage(
            sum(header.total_made for header in headers),
            sum(header.total_ended for header in headers),
            sum(header.total_bytes for header in headers),
            sum(max(header.peak_pinned_bytes, 0) for header in headers),
        )

    def findings(self, symbols: Symbols) -> Findings:
        if not self._running and not self._entries["exit"]:
            for table in self._tables:
                table.check_none_vanished()
        found = self._watched(symbols) if self.is_watcher else self._self_reported()
        found = found.map(lambda each: each._replace(processes=(self._process,)))
        # Each notice says that the process is still running.
        return found._replace(usage={self._process: self._usage()}, blind_spots=found.notices)

    def _watched(self, symbols: Symbols) -> Findings:
        if not self._tables:  # The process was killed before it made its one table.
            return Findings(self._process)
        (table,) = self._tables
        judge = Judge(self._entries, symbols, has_ended=bool(table.header.epoch))
        leaks, errors, notes = judge.findings(table.columns)
        if leaks or errors:  # The watcher's own notes are about stacks, and a clean run shows none.
            notes += [text for (text,) in self._entries["note"]]
        notes += [HANDLES_CHECKED] * table.has_handles
        notices = (self._still_running(),) if self._running and leaks else ()
        return Findings(self._process, tuple(leaks), (*errors, *self._errors()), tuple(notes), notices)

    def _self_reported(self) -> Findings:
        judged, unjudged = self._judged(), self._unjudged()
        leaks: list[Leak] = [verdict.leak(self._stacks) for verdict in (*judged, *unjudged)]
        errors = self._errors()
        notes = [text for (text,) in self._entries["note"]]
        notices = []
        if self._running and not self._entries["exit"]:
            notices.append(self._still_running())
        elif unjudged and not self._entries["exit"]:
            notes.append(
                f"{self._process} ended without its exit handlers (a signal, os._exit or exec),"
                " so what it held counts as possibly lost."
            )
        return Findings(self._process, tuple(leaks), tuple(errors), tuple(notes), tuple(notices))

    def _still_running(self) -> str:
        text = f"{self._process} is still running, so what it holds counts as possibly lost."
        try:
            kernel = procfs.pinned_bytes(self._process.pid)
        except OSError:
            return text
        pinned = sum(table.header.pinned_bytes for table in self._tables)
        return f"{text} It has {pinned:,} bytes pinned by the ledger's count, and {kernel:,} by the kernel's."


def _damage(whose: str, error: Exception) -> Error:
    cause = str(error)
    if isinstance(error, KeyError):
        cause = "a record names a call site that its journal does not have"
    elif isinstance(error, OSError):
        cause = f"{os.path.basename(error.filename or 'a file')}: {error.strerror}"
    return Error(
        "ledger-damaged", f"The leak ledger of {whose} is damaged, so leaks may have gone unseen: {cause}"
    )


def _folder_errors(folder: Path) -> list[Error]:
    errors = []
    for marker in folder.glob(f"{BROKEN}.*.*"):
        pid, _, number = marker.name.partition(".")[2].partition(".")
        cause = os.strerror(int(number)) if number.isdecimal() and len(number) < 5 else number
        message = f"pid {pid} could not write its leak ledger in {folder.parent.parent}: {cause}"
        errors.append(Error("ledger-full", f"{message}. Leaks may have gone unseen."))
    if not errors and not (folder / INTACT).exists():
        errors.append(_damage("this run", ValueError(f"files were removed from {folder}")))
    return errors


def _has_a_line(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline().endswith(b"\n")


def _journals(folder: Path) -> dict[Path, list[str]]:
    """Returns the path of each writer's journal, whether or not it is still there, and the names of its tables."""
    names = os.listdir(folder) if folder.is_dir() else []
    books = (name for name in names if name.endswith(".book"))
    tables = grouped(books, lambda name: f"{name.partition('.')[0]}.journal")
    for name in names:
        # One with no tables and no whole line is of a process that was killed before it could track anything.
        if name.endswith(".journal") and name not in tables and _has_a_line(folder / name):
            tables[name] = []
    return {folder / name: tables[name] for name in sorted(tables)}


def await_stragglers(folder: Path, meanwhile: Callable[[], object]) -> None:
    """Give children that outlive the program a moment to finish."""
    deadline = time.monotonic() + _GRACE_SECONDS
    for journal in _journals(folder):
        try:
            identity = _identity(journal)
        except (OSError, ValueError):
            continue
        while _is_running(*identity) and time.monotonic() < deadline:
            meanwhile()
            time.sleep(0.01)


def _ending_at(leaked: int, series: Sequence[tuple[float, int]]) -> tuple[tuple[float, int], ...]:
    """Teardown and exit unpin what was leaked, but a chart that fell to zero would say that the program did."""
    floor = min(leaked, max((nbytes for _, nbytes in series), default=0))
    points = list(series)
    fall = None
    while points and points[-1][1] < floor:
        fall = points.pop()[0]
    return (*points, (fall, floor)) if fall is not None and points[-1][1] != floor else tuple(points)


def _ledgers_usage(writers: Sequence[Findings]) -> Usage:
    totals = (each.usage[each.program][:-1] for each in writers)
    made, ended, made_bytes, peak = map(sum, zip(*totals, strict=True))
    return Usage(made, ended, made_bytes, peak)


def read(
    folder: Path,
    kernel_check: str,
    series: Mapping[int, Sequence[tuple[float, int]]],
    counted: Mapping[Process, KernelCount] | None = None,
) -> tuple[list[Findings], list[Error]]:
    """Returns each process's findings, and the errors of the run as a whole.

    `series` and `counted` are what was seen from outside, also of processes that wrote nothing.
    """
    errors = _folder_errors(folder)
    symbols = Symbols()
    processes: dict[tuple[int, int], Process] = {}
    writers: dict[Process, list[Findings]] = {}
    own_counts: dict[Process, KernelCount] = {}
    watchers_counts: dict[Process, KernelCount] = {}  # The watcher knows of no table but its own.
    for journal, tables in _journals(folder).items():
        try:
            process, started = _identity(journal)
            process = processes.setdefault((process.pid, started), process)
            writer = _Writer(journal, tables, process, running=_is_running(process, started))
            findings = writer.findings(symbols)
        except (OSError, ValueError, KeyError) as error:
            errors.append(_damage(f"pid {journal.name.partition('-')[0]}", error))
        else:
            writers.setdefault(process, []).append(findings)
            if own := writer.own_kernel_count:
                (watchers_counts if writer.is_watcher else own_counts)[process] = own
    with_writers = {process.pid for process in writers}
    counts = {}
    for process, count in (counted or {}).items():
        counts[process.pid] = count
        if process.pid not in with_writers:
            writers[process] = [Findings(process, usage={process: Usage()})]
    parts = []
    for process, found in writers.items():
        usage, part = _ledgers_usage(found), combine(process, found)
        count = counts.get(process.pid, KernelCount()).without_races(usage)
        if not count.is_final and process in watchers_counts and process not in own_counts:
            count = replace(count, unexplained=watchers_counts[process].unexplained, is_final=True)
        leaked = sum(leak.nbytes for leak in part.leaks) + count.unexplained * count.is_final
        peak, points = (
            count.peak_beside(usage.peak_pinned_bytes),
            _ending_at(leaked, series.get(process.pid, ())),
        )
        part = part._replace(usage={process: usage._replace(peak_pinned_bytes=peak, pinned_over_time=points)})
        parts.append(with_unexplained(part, own_counts.get(process, count), kernel_check))
    return parts, errors
