"""What a check found, as plain records. Every output format is rendered from a `Findings`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from leakcheck._ledger.stacks import Stack
from leakcheck._support.grouping import distinct, grouped
from leakcheck._support.procfs import Process

LeakKind = Literal["definite", "indirect", "possible", "reachable"]
LEAK_KINDS: tuple[str, ...] = get_args(LeakKind)
# A record names a few of its holders and origins as examples, however many blocks it has.
MAX_EXAMPLES = 5
# After an error or a warning of one of these kinds, finding no leak does not mean that none is possible.
UNSEEN = ("not-watched", "unexplained-pinning")
BLIND_CHECKS = ("ledger-full", "ledger-damaged", "missing-report", "no-activity", *UNSEEN)
NO_SYMBOLS = "no-symbols"
# These are about the run as a whole, and no baseline excuses them.
FAILED_CHECKS = (*BLIND_CHECKS, "over-budget", NO_SYMBOLS)
# The kind of an Error whose count is a number of MPI handles. Its message is about one of them.
HANDLE_LEAK = "handle-leak"
# A run that has this note tracked something, even if it registered no memory.
HANDLES_CHECKED = "MPI handles and requests were checked."


class Amount(NamedTuple):
    """The figures of a finding that a baseline compares."""

    nbytes: int = 0
    blocks: int = 0
    times: int = 0  # Of an error or a warning that has no size.


class Standing(NamedTuple):
    """How a finding compares with the baseline. The figures cover all findings that it cannot be told from."""

    state: str  # "new", "grown" or "known".
    earlier: Amount
    present: Amount


# A rank, or None for the processes that have none, and its part of a finding's bytes, blocks and count.
Share = tuple[int | None, int, int, int]


class Leak(NamedTuple):
    """A loss record: the `blocks` of one `kind` that were made at one `stack`, and their `nbytes`.

    The kind is "definite", "indirect", "possible" or "reachable".
    """

    kind: str
    nbytes: int
    blocks: int
    stack: Stack
    indirect_bytes: int = 0  # Lost through these blocks. They also have records of their own.
    origins: tuple[str, ...] = ()  # Such as "registration (uring:0)".
    holders: tuple[str, ...] = ()  # Such as "__main__.cache['w']".
    processes: tuple[Process, ...] = ()
    suppressed_by: str = ""
    related: tuple[tuple[str, Stack], ...] = ()  # What became of it, such as where its context was closed.
    baseline: Standing | None = None
    by_rank: tuple[Share, ...] = ()  # Empty unless it was seen in several ranks.

    @property
    def is_native(self) -> bool:
        """Whether the stack starts in a native library, as each one from the watcher's judge does.

        A suppression for "possible" matches such a leak even if it is "definite", since 0.2.0 gave most native
        leaks that kind, and users have stored those.
        """
        return bool(self.stack and (self.stack[0].library or self.stack[0].address))


class Error(NamedTuple):
    """Any finding but a leak: a misuse, a failed check, or a warning. It happened `count` times at `stack`.

    A warning has `is_warning` set. It is about something legal but doubtful, and fails a check only on request.
    """

    kind: str
    message: str  # It does not say "Warning", since each format marks that in its own way.
    stack: Stack = ()
    count: int = 1  # type: ignore[assignment]  # Hides tuple.count, which nothing needs.
    related: tuple[tuple[str, Stack], ...] = ()  # Further lines, each with a stack that may be empty.
    processes: tuple[Process, ...] = ()
    suppressed_by: str = ""
    is_warning: bool = False
    # The memory that it is about, if any. Repeats add up, so the message should not give a size.
    nbytes: int = 0
    blocks: int = 0
    holders: tuple[str, ...] = ()
    baseline: Standing | None = None
    by_rank: tuple[Share, ...] = ()


Found = TypeVar("Found", Leak, Error)


def _shares(found: Leak | Error) -> tuple[Share, ...]:
    """Returns each rank's part of a finding. A report of 0.2.0 has only totals, which are taken to be spread evenly."""
    ranks = distinct(process.rank for process in found.processes) or (None,)
    totals = found.nbytes, found.blocks, found.count if isinstance(found, Error) else 0
    nbytes, blocks, count = (-(-total // len(ranks)) for total in totals)
    return found.by_rank or tuple((rank, nbytes, blocks, count) for rank in ranks)


def amount_of(found: Leak | Error) -> Amount:
    """Returns the figures of the rank that has most, so that more ranks are no growth."""
    nbytes, blocks, count = map(max, zip(*(share[1:] for share in _shares(found)), strict=True))
    # A warning about memory repeats once for each check that finds it, so its count says nothing of its size.
    return Amount(nbytes, blocks, 0 if blocks else count)


def _by_rank(group: Sequence[Leak | Error]) -> tuple[Share, ...]:
    if len(group) == 1:
        return group[0].by_rank
    sums: dict[int | None, Share] = {}
    for rank, nbytes, blocks, count in (share for found in group for share in _shares(found)):
        _, *before = sums.get(rank, (rank, 0, 0, 0))
        sums[rank] = rank, before[0] + nbytes, before[1] + blocks, before[2] + count
    return tuple(sums.values()) if len(sums) > 1 else ()


def is_excused(found: Leak | Error) -> bool:
    """Whether a suppression or the baseline keeps the finding from being shown and from failing the gate."""
    return bool(found.suppressed_by or (found.baseline and found.baseline.state == "known"))


class Improvement(NamedTuple):
    """A finding of the baseline that shrank or went."""

    found: Leak | Error
    earlier: Amount
    present: Amount


class Comparison(NamedTuple):
    file: str  # The baseline.
    improvements: tuple[Improvement, ...] = ()


class Usage(NamedTuple):
    """One process's totals."""

    made: int = 0
    ended: int = 0
    made_bytes: int = 0
    peak_pinned_bytes: int = 0
    pinned_over_time: tuple[tuple[float, int], ...] = ()  # Seconds since the program started, and bytes.


class Policy(NamedTuple):
    """Which findings are shown and which fail the gate."""

    leak_check: str = "full"
    shown_kinds: frozenset[str] = frozenset(LEAK_KINDS)
    error_kinds: frozenset[str] = frozenset(LEAK_KINDS)
    fail_on_warnings: bool = False
    handles: str = "warn"

    def fails(self, found: Leak | Error) -> bool:
        if is_excused(found):
            return False
        if found.kind == HANDLE_LEAK:
            return self.fail_on_warnings or self.handles == "fail"
        if isinstance(found, Error):
            return self.fail_on_warnings or not found.is_warning
        return self.leak_check == "full" and found.kind in self.error_kinds

    def shows(self, leak: Leak) -> bool:
        asked_for = self.leak_check == "full" and leak.kind in self.shown_kinds and not is_excused(leak)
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
    errors: tuple[Error, ...] = ()  # With the warnings.
    notes: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()  # Notes that are printed even under -q.
    # What was not looked at or not explained. Each is printed as a note, and rules out the all-clear.
    blind_spots: tuple[str, ...] = ()
    runs: tuple[Run, ...] = ()
    usage: Mapping[Process, Usage] = {}
    policy: Policy = Policy()
    suppressions: tuple[SuppressionUse, ...] = ()
    comparison: Comparison | None = None

    @property
    def records(self) -> tuple[Leak | Error, ...]:
        return (*self.errors, *self.leaks)

    def map(self, change: Callable[[Any], Any]) -> "Findings":
        """Returns these findings with `change` applied to each leak and each error."""
        return self._replace(leaks=tuple(map(change, self.leaks)), errors=tuple(map(change, self.errors)))

    @property
    def failing_leaks(self) -> list[Leak]:
        return [leak for leak in self.leaks if self.policy.fails(leak)]

    @property
    def failing_errors(self) -> list[Error]:
        return [error for error in self.errors if self.policy.fails(error)]

    @property
    def shown_errors(self) -> list[Error]:
        """The errors and then the warnings that are not excused, whether or not they fail the gate."""
        shown = (error for error in self.errors if not is_excused(error))
        return sorted(shown, key=lambda error: error.is_warning)

    @property
    def warnings(self) -> list[Error]:
        return [error for error in self.shown_errors if error.is_warning]

    @property
    def remarks(self) -> tuple[str, ...]:
        return distinct(self.notes + self.blind_spots + self.notices)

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


def combine(program: Process, parts: Sequence[Findings]) -> Findings:
    return Findings(
        program,
        leaks=tuple(leak for part in parts for leak in part.leaks),
        errors=tuple(error for part in parts for error in part.errors),
        notes=distinct(note for part in parts for note in part.notes),
        notices=distinct(notice for part in parts for notice in part.notices),
        blind_spots=distinct(text for part in parts for text in part.blind_spots),
        runs=tuple(run for part in parts for run in part.runs),
        usage={process: usage for part in parts for process, usage in part.usage.items()},
    )


def group_key(found: Leak | Error, depth: int | None) -> object:
    """Returns what the findings that make one record have in common. Of a leak's stack, `depth` frames count."""
    if isinstance(found, Leak):
        return found.kind, found.stack[:depth], found.suppressed_by
    return found.kind, found.message, found.stack, found.suppressed_by, found.is_warning


def _joined(records: Iterable[Found], depth: int | None, sums: str, examples: str) -> Iterator[Found]:
    """Yields one record for each group. It has the fields of the first, but for those that are named."""
    for group in grouped(records, lambda found: group_key(found, depth)).values():
        columns: dict[str, Any] = dict(zip(group[0]._fields, zip(*group, strict=True), strict=True))
        fields: dict[str, Any] = {name: sum(columns[name]) for name in sums.split()}
        fields |= {name: distinct(chain(*columns[name]))[:MAX_EXAMPLES] for name in examples.split()}
        yield group[0]._replace(
            **fields, processes=distinct(chain(*columns["processes"])), by_rank=_by_rank(group)
        )


def _ascending(leak: Leak) -> tuple[int, int, int]:
    return leak.nbytes + leak.indirect_bytes, -LEAK_KINDS.index(leak.kind), leak.blocks


def group_leaks(leaks: Iterable[Leak], depth: int | None = None) -> tuple[Leak, ...]:
    """Joins leaks of one kind whose first `depth` frames agree, and puts them in valgrind's order."""
    joined = _joined(leaks, depth, sums="nbytes blocks indirect_bytes", examples="origins holders related")
    return tuple(sorted(joined, key=_ascending))


def group_errors(errors: Iterable[Error]) -> tuple[Error, ...]:
    """Joins repeats of one error at one stack."""
    return tuple(_joined(errors, None, sums="count nbytes blocks", examples="holders"))
