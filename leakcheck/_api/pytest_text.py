"""Findings as `pytest --leakcheck` prints them."""

from leakcheck._analysis.findings import HANDLE_LEAK, Findings
from leakcheck._api.process_ledger import current
from leakcheck._report.report import describe_failure
from leakcheck._report.text import Layout, render
from leakcheck._support.sizes import counted


def show(findings: Findings) -> str:
    return render(findings.map(current().shown), Layout(verbosity=0))


def describe(culprit: str, findings: Findings, limit: str = "") -> str:
    """Says why a test or a fixture failed."""
    errors = findings.failing_errors
    misuses = sum(error.count for error in errors if not error.is_warning and error.kind != HANDLE_LEAK)
    reasons = [f"caused {counted(misuses, 'error')}"] if misuses else []
    if findings.failing_leaks or not misuses:
        reasons.append(describe_failure(findings))
    return f"{culprit} {' and '.join(reasons)}{limit}\n{show(findings)}"
