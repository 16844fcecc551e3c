"""The public face of a check's findings."""

from collections.abc import Callable
from operator import attrgetter

from leakcheck._analysis.findings import HANDLE_LEAK, Error, Findings, Leak
from leakcheck._report.text import describe_memory, print_findings, render
from leakcheck._support.sizes import counted


class Report:
    """Leaks, errors and warnings. `str()` gives the text report, in valgrind's format."""

    __slots__ = ("_findings",)

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    @property
    def ok(self) -> bool:
        """Whether there is neither a leak nor an error. Warnings count only if they were asked to fail."""
        return self._findings.ok

    @property
    def leaks(self) -> list[Leak]:
        """Loss records, smallest first. Each has `kind`, `nbytes`, `blocks`, `stack` and `holders`."""
        return [leak for leak in self._findings.leaks if not leak.suppressed_by]

    @property
    def errors(self) -> list[Error]:
        """Misuses and failures. Each has `kind`, `message`, `stack` and `count`."""
        return [error for error in self._findings.shown_errors if not error.is_warning]

    @property
    def warnings(self) -> list[Error]:
        """What is legal but doubtful. Each has an error's fields, and `nbytes`, `blocks` and `holders`."""
        return self._findings.warnings

    @property
    def notes(self) -> list[str]:
        """Further facts, which do not affect `ok`."""
        return list(self._findings.notes)

    def __str__(self) -> str:
        return render(self._findings)

    def __repr__(self) -> str:
        return f"<leakcheck.Report: {len(self.leaks)} loss records, {len(self.errors)} errors>"


# Returns all that is behind a report. It is for our own packages, so it is no method of the public class.
findings_of: Callable[[Report], Findings] = attrgetter("_findings")


def print_report(report: Report) -> None:
    """Prints the text report to standard error."""
    print_findings(findings_of(report))


def describe_failure(findings: Findings) -> str:
    """Says why a check failed, as in "leaked 4,096 bytes in 1 blocks"."""
    leaks = findings.failing_leaks
    handles = sum(error.count for error in findings.failing_errors if error.kind == HANDLE_LEAK)
    if handles and not leaks:
        return f"leaked {counted(handles, 'MPI handle')}"
    if findings.warnings and not leaks:
        return f"caused {counted(len(findings.warnings), 'warning')}"
    nbytes, blocks = sum(leak.nbytes for leak in leaks), sum(leak.blocks for leak in leaks)
    return f"leaked {describe_memory(nbytes, blocks)}"


class LeakError(AssertionError):
    """Something made inside `leakcheck.check()` was still outstanding at its end. `report` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"{describe_failure(findings_of(self.report))}\n{self.report}"
