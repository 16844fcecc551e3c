"""Checks on a running program."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from leakcheck._analysis.findings import Error, Findings, Policy, group_errors, group_leaks
from leakcheck._analysis.kernel_check import describe_unexplained, unexplained_bytes
from leakcheck._analysis.leak_kinds import Verdict
from leakcheck._api.process_ledger import current
from leakcheck._report.report import LeakError, Report
from leakcheck._support import procfs
from leakcheck._support.opaque import Opaque

_FOR_EVER = 1 << 63


class Check(Opaque):
    """Finds the leaks among what was made, on any thread, between each `resume` and the next `pause`."""

    def __init__(self) -> None:
        self._ledger = current()
        self._periods: list[range] = []
        self._judged: list[Verdict] = []
        self._warnings: list[Error] = []
        self._since = _FOR_EVER
        self._ledger.open_checks.append(self)

    def resume(self) -> None:
        self._since = min(self._since, self._ledger.next_epoch())

    def pause(self) -> None:
        self._periods.append(range(self._since, self._ledger.next_epoch()))
        self._since = _FOR_EVER

    def _covers(self, epoch: int) -> bool:
        return epoch >= self._since or any(epoch in period for period in self._periods)

    def note_leaks(self, verdicts: Iterable[Verdict]) -> None:
        """Keeps those of a finalized runtime's leaks that were made during this check."""
        self._judged += [verdict for verdict in verdicts if self._covers(verdict.epoch)]

    def note_warning(self, warning: Error) -> None:
        if self._since != _FOR_EVER:
            self._warnings.append(warning)

    def cancel(self) -> None:
        self._ledger.open_checks.remove(self)
        self.pause()

    def finish(self) -> Findings:
        try:
            # A forked child that leaves the checked code is not blamed for its parent's leaks.
            mine = self._ledger is current()
            verdicts = self._ledger.inspect(("epoch", self._covers)) + self._judged if mine else []
        finally:
            self.cancel()
        leaks = group_leaks(verdict.leak(self._ledger.names.stacks) for verdict in verdicts)
        return Findings(procfs.this_process(), leaks, group_errors(self._warnings if mine else ()))


@contextmanager
def check(*, fail_on_warnings: bool = False) -> Iterator[None]:
    """Raise `LeakError` if anything made during the body, on any thread, is outstanding at its end.

    What a runtime leaked by finalizing inside the body counts too, and with `fail_on_warnings`, so does a warning.
    If the body raises, nothing is checked.
    """
    opened = Check()
    opened.resume()
    try:
        yield
    except BaseException:
        opened.cancel()
        raise
    findings = opened.finish()._replace(policy=Policy(fail_on_warnings=fail_on_warnings))
    if not findings.ok:
        raise LeakError(Report(findings))


def snapshot() -> Report:
    """Returns what would be reported if every open runtime finalized now. It changes nothing."""
    ledger = current()
    outstanding = [verdict.leak(ledger.names.stacks) for verdict in ledger.inspect()]
    scopes = [scope.findings() for scope in list(ledger.scopes.values())]
    notes = [note for scope in scopes for note in scope.notes]
    unexplained = []
    with suppress(OSError):
        if nbytes := unexplained_bytes(ledger.tables):
            unexplained.append(describe_unexplained(nbytes))
    errors = group_errors(error for scope in scopes for error in scope.errors)
    findings = Findings(procfs.this_process(), group_leaks(outstanding), errors, (*notes, *unexplained))
    return Report(findings._replace(blind_spots=tuple(unexplained)))
