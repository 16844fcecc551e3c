"""GitLab's Code Quality report: a JSON array with one object a finding."""

import json
from typing import Any

from leakcheck._analysis.findings import Findings
from leakcheck._report.alerts import Alert, alerts
from leakcheck._report.repository import Repository
from leakcheck._report.text import extra_lines, printable


def _issue(alert: Alert, findings: Findings) -> dict[str, Any]:
    # GitLab shows the description as one line, and ignores the longer fields of Code Climate's format.
    parts = [alert.headline, *map(printable, extra_lines(alert.found, findings))]
    path = alert.place.file.encode(errors="backslashreplace").decode()
    return {
        "description": ". ".join(parts),
        "check_name": f"leakcheck/{alert.rule}",
        "fingerprint": alert.fingerprint,
        "severity": "critical" if alert.fails else "minor",
        "location": {"path": path, "lines": {"begin": alert.place.line}},
    }


def render(findings: Findings) -> str:
    return json.dumps([_issue(alert, findings) for alert in alerts(findings, Repository())], indent=1) + "\n"
