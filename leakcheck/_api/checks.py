"""Checks on a running program."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from leakcheck._analysis.findings import Error, Findings, Policy, group_errors
from leakcheck._analysis.kernel_check import describe_unexplained, unexplained_bytes
from leakcheck._analysis.leak_kinds import VIEWED, Choice, Verdict, as_findings, held_under, select
from leakcheck._api.process_ledger import current
from leakcheck._report.report import LeakError, Report
from leakcheck._report.text import Layout, print_findings
from leakcheck._support import procfs
from leakcheck._support.opaque import Opaque

_FOR_EVER = 1 << 63


class Check(Opaque):
    """Finds the leaks among what was made, on any thread, between each `resume` and the next `pause`.

    It also collects the errors and warnings of those periods.
    """

    def __init__(self) -> None:
        self._ledger = current()
        self._periods: list[range] = []
        self._judged: list[Verdict] = []
        self._errors: dict[tuple[object, ...], Error] = {}
        self._since = self.first_epoch = _FOR_EVER
        # With this set, the command hears of a finalized runtime's leaks only if `allow_leaks` does not follow.
        self.may_allow_leaks = False
        self._held_back: list[Verdict] = []
        self._ledger.open_checks.append(self)

    def resume(self) -> None:
        self._ledger.catch_up(_FOR_EVER - 1)  # An earlier misuse that has not been noticed yet is not ours.
        self._since = min(self._since, self._ledger.next_epoch())
        self.first_epoch = min(self.first_epoch, self._since)

    def pause(self) -> None:
        if self._since != _FOR_EVER:
            self._ledger.catch_up(self.first_epoch)
            self._periods.append(range(self._since, self._ledger.next_epoch()))
            self._since = _FOR_EVER

    def _covers(self, epoch: int) -> bool:
        return epoch >= self._since or any(epoch in period for period in self._periods)

    def _ours(self) -> tuple[Choice, int]:
        return ("epoch", self._covers), self.first_epoch

    def note_leaks(self, verdicts: Iterable[Verdict]) -> list[Verdict]:
        """Keeps those of a finalized runtime's verdicts that are about this check. Returns those that it holds back."""
        ours = [verdict for verdict in verdicts if self._covers(verdict.epoch)]
        held_back = [verdict for verdict in ours if self.may_allow_leaks and verdict.kind != VIEWED]
        self._judged += ours
        self._held_back += held_back
        return held_back

    def note_error(self, error: Error) -> None:
        if self._since != _FOR_EVER:
            earlier = self._errors.get(key := (error.kind, error.message, error.stack))
            (self._errors[key],) = group_errors([earlier, error] if earlier else [error])

    def hand_over(self, heir: "Check", roots: list[object]) -> None:
        """Makes `heir` answer for what this check has outstanding and those objects hold."""
        selection = select(self._ledger.tables, *self._ours())
        for table, slot in held_under(roots, selection):
            table.record(slot).epoch = heir.first_epoch

    def findings(self) -> Findings:
        if self._ledger is not current():
            # A forked child that leaves the checked code is not blamed for its parent's leaks.
            return Findings(procfs.this_process())
        self.pause()
        verdicts = self._ledger.inspect(*self._ours()) + self._ledger.views(*self._ours())
        leaks, warnings = as_findings(verdicts + self._judged, self._ledger.names.stacks)
        return Findings(procfs.this_process(), leaks, (*self._errors.values(), *warnings))

    def allow_leaks(self) -> None:
        """Keeps what this check leaked out of every later report."""
        self._held_back.clear()
        for columns, runs in select(self._ledger.tables, *self._ours()).values():
            columns.mark_permanent(runs)

    def close(self) -> None:
        try:
            self.pause()
        finally:
            self._ledger.open_checks.remove(self)
            self._ledger.next_epoch()  # With no check open, stacks are short again.
            self._ledger.publish_verdicts(self._held_back)


@contextmanager
def check(*, fail_on_warnings: bool = False) -> Iterator[None]:
    """A context manager that raises `LeakError` if anything made in its body, on any thread, is left at its end.

    What a runtime leaked by finalizing inside the body counts too. A warning is printed to standard error, or with
    `fail_on_warnings` it raises as well. If the body raises, nothing is checked.
    """
    opened = Check()
    try:
        opened.resume()
        yield
        findings = opened.findings().map(current().shown)
    finally:
        opened.close()
    # A misuse is left to its own exception, and to its runtime's report.
    findings = findings._replace(
        errors=tuple(findings.warnings), policy=Policy(fail_on_warnings=fail_on_warnings)
    )
    if not findings.ok:
        raise LeakError(Report(findings))
    if findings.warnings:
        print_findings(findings, Layout(verbosity=0))


def snapshot() -> Report:
    """Returns a `Report` of what would be found if every open runtime finalized now. It changes nothing."""
    ledger = current()
    ledger.catch_up(0)
    leaks, warnings = as_findings(ledger.inspect() + ledger.views(), ledger.names.stacks)
    scopes = [scope.findings() for scope in list(ledger.scopes.values())]
    notes = [note for scope in scopes for note in scope.notes]
    unexplained = []
    with suppress(OSError):
        if nbytes := unexplained_bytes(ledger.tables):
            unexplained.append(describe_unexplained(nbytes))
    errors = group_errors([*(error for scope in scopes for error in scope.errors), *warnings])
    findings = Findings(procfs.this_process(), leaks, errors, (*notes, *unexplained))
    return Report(findings._replace(blind_spots=tuple(unexplained)).map(ledger.shown))
