"""What a check found, as plain records. Every output format is rendered from a `Findings`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from leakcheck._ledger.stacks import Stack
from leakcheck._support.procfs import Process

LEAK_KINDS = ("definite", "indirect", "possible", "reachable")
# A record names a few of its holders and origins as examples, however many blocks it has.
MAX_EXAMPLES = 5

_Item = TypeVar("_Item")


class Leak(NamedTuple):
    """A loss record: everything of one kind that was made at one stack."""

    kind: str
    nbytes: int
    blocks: int
    stack: Stack
    indirect_bytes: int = 0  # Lost through these blocks. They also have records of their own.
    origins: tuple[str, ...] = ()  # Such as "registration (uring:0)".
    holders: tuple[str, ...] = ()  # Such as "__main__.cache['w']".
    processes: tuple[Process, ...] = ()
    suppressed_by: str = ""


class Error(NamedTuple):
    """A misuse, or anything else but a leak that fails the gate."""

    kind: str
    message: str
    stack: Stack = ()
    count: int = 1  # type: ignore[assignment]  # Hides tuple.count, which nothing needs.
    related: tuple[tuple[str, Stack], ...] = ()  # Further lines, each with a stack that may be empty.
    processes: tuple[Process, ...] = ()
    suppressed_by: str = ""


class Usage(NamedTuple):
    """One process's totals."""

    made: int = 0
    ended: int = 0
    made_bytes: int = 0
    peak_pinned_bytes: int = 0
    pinned_over_time: tuple[tuple[float, int], ...] = ()  # Seconds since the program started, and bytes.


class Policy(NamedTuple):
    """Which leaks are shown and which fail the gate."""

    leak_check: str = "full"
    shown_kinds: frozenset[str] = frozenset(LEAK_KINDS)
    error_kinds: frozenset[str] = frozenset(LEAK_KINDS)

    def fails(self, leak: Leak) -> bool:
        return self.leak_check == "full" and leak.kind in self.error_kinds and not leak.suppressed_by

    def shows(self, leak: Leak) -> bool:
        asked_for = self.leak_check == "full" and leak.kind in self.shown_kinds and not leak.suppressed_by
        return asked_for or self.fails(leak)


class SuppressionUse(NamedTuple):
    name: str
    location: str  # "file:line"
    matches: int


class Run(NamedTuple):
    """One program run under the command."""

    id: str
    program: Process
    status: int | None  # Negative for a signal, and None while it runs.
    seconds: float


class Findings(NamedTuple):
    program: Process
    leaks: tuple[Leak, ...] = ()
    errors: tuple[Error, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # Notes that are printed even under -q.
    runs: tuple[Run, ...] = ()
    usage: Mapping[Process, Usage] = {}
    policy: Policy = Policy()
    suppressions: tuple[SuppressionUse, ...] = ()

    @property
    def failing_leaks(self) -> list[Leak]:
        return [leak for leak in self.leaks if self.policy.fails(leak)]

    @property
    def failing_errors(self) -> list[Error]:
        return [error for error in self.errors if not error.suppressed_by]

    @property
    def ok(self) -> bool:
        return not self.failing_errors and not self.failing_leaks

    def totals(self) -> dict[str, tuple[int, int]]:
        """Bytes and blocks of each leak kind, and of "suppressed"."""
        totals = dict.fromkeys((*LEAK_KINDS, "suppressed"), (0, 0))
        for leak in self.leaks:
            row = "suppressed" if leak.suppressed_by else leak.kind
            totals[row] = (totals[row][0] + leak.nbytes, totals[row][1] + leak.blocks)
        return totals


def distinct(items: Iterable[_Item]) -> tuple[_Item, ...]:
    return tuple(dict.fromkeys(items))


def combine(program: Process, parts: Sequence[Findings]) -> Findings:
    return Findings(
        program,
        leaks=tuple(leak for part in parts for leak in part.leaks),
        errors=tuple(error for part in parts for error in part.errors),
        notes=distinct(note for part in parts for note in part.notes),
        warnings=distinct(warning for part in parts for warning in part.warnings),
        runs=tuple(run for part in parts for run in part.runs),
        usage={process: usage for part in parts for process, usage in part.usage.items()},
    )


def group_leaks(leaks: Iterable[Leak], depth: int | None = None) -> tuple[Leak, ...]:
    """Join leaks of one kind whose first `depth` frames agree, and put them in valgrind's order."""
    groups: dict[tuple[str, Stack, str], list[Leak]] = {}
    for leak in leaks:
        groups.setdefault((leak.kind, leak.stack[:depth], leak.suppressed_by), []).append(leak)
    joined = (
        group[0]._replace(
            nbytes=sum(leak.nbytes for leak in group),
            blocks=sum(leak.blocks for leak in group),
            indirect_bytes=sum(leak.indirect_bytes for leak in group),
            origins=distinct(origin for leak in group for origin in leak.origins)[:MAX_EXAMPLES],
            holders=distinct(holder for leak in group for holder in leak.holders)[:MAX_EXAMPLES],
            processes=distinct(process for leak in group for process in leak.processes),
        )
        for group in groups.values()
    )
    return tuple(sorted(joined, key=_ascending))


def _ascending(leak: Leak) -> tuple[int, int, int]:
    ties = ("reachable", "possible", "indirect", "definite")
    return leak.nbytes + leak.indirect_bytes, ties.index(leak.kind), leak.blocks


def group_errors(errors: Iterable[Error]) -> tuple[Error, ...]:
    """Join repeats of one error at one stack. The first of each gives the details."""
    groups: dict[tuple[str, str, Stack, str], list[Error]] = {}
    for error in errors:
        groups.setdefault((error.kind, error.message, error.stack, error.suppressed_by), []).append(error)
    return tuple(
        group[0]._replace(
            count=sum(error.count for error in group),
            processes=distinct(process for error in group for process in error.processes),
        )
        for group in groups.values()
    )
