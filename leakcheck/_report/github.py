"""GitHub Actions' workflow commands, which put each finding beside its line in a pull request."""

from leakcheck._analysis.findings import Findings
from leakcheck._report.alerts import Alert, alerts
from leakcheck._report.repository import Repository
from leakcheck._report.text import baseline_lines, printable

_IN_MESSAGES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTIES = _IN_MESSAGES | str.maketrans({":": "%3A", ",": "%2C"})
_MAX_IMPROVEMENTS = 20


def _command(name: str, message: str, **properties: object) -> str:
    listed = ",".join(
        f"{key}={printable(str(value)).translate(_IN_PROPERTIES)}" for key, value in properties.items()
    )
    return f"::{name} {listed}::{message.translate(_IN_MESSAGES)}\n"


def _annotation(alert: Alert) -> str:
    place = {"file": alert.place.file, "line": alert.place.line} if alert.is_placed else {}
    return _command(
        "error" if alert.fails else "warning", alert.text, **place, title=f"leakcheck ({alert.rule})"
    )


def render(findings: Findings) -> str:
    lines = [_annotation(alert) for alert in alerts(findings, Repository())]
    if findings.comparison and findings.comparison.improvements:
        message = "\n".join(map(printable, baseline_lines(findings, _MAX_IMPROVEMENTS)))
        lines.append(_command("notice", message, title="The leak baseline can be tightened"))
    # A command must start its line, and the program may have left one unfinished.
    return "\n" + "".join(lines) if lines else ""
