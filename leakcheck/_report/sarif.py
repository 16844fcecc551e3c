"""SARIF 2.1.0, with every property that GitHub's code scanning requires."""

import json
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from leakcheck._analysis.findings import BLIND_CHECKS, HANDLE_LEAK, Error, Findings
from leakcheck._ledger.stacks import Frame, Stack
from leakcheck._report.alerts import Alert, alerts
from leakcheck._report.repository import Repository
from leakcheck._report.text import baseline_lines, describe_frame, printable

# Each rule's summary, and its remedy.
_RULES = {
    "leak": ("Registered memory leaked", "Release or free it before the program ends."),
    "invalid-free": ("Invalid free", "Free each block once, by the address that it was given."),
    "invalid-release": ("Invalid release", "Release each registration once."),
    "mismatched-free": ("Mismatched free", "Free memory with the function that goes with its allocator."),
    "invalid-write": ("Invalid write", "Write only inside a block, and only before it is freed."),
    "unmapped-while-held": ("Memory went away while registered", "Release the registration first."),
    "closed-while-held": ("A context was closed with live registrations", "Release them first."),
    "unloaded-while-held": ("A library was unloaded with live registrations", "Release them first."),
    "view-outlives-block": (
        "A view keeps a freed block pinned",
        "Drop the view, or copy what you need from it.",
    ),
    "released-after-shutdown": ("Memory was released after its library shut down", "Release it earlier."),
    HANDLE_LEAK: ("An MPI handle was never freed", "Free it before MPI is finalized."),
    "active-at-finalize": ("An MPI request was never completed", "Wait for it, or free it."),
    "freed-in-flight": ("A buffer went away under an active MPI request", "Wait for the request first."),
    "teardown-failure": ("A step of teardown failed", "The message names the step and the cause."),
    "over-budget": ("Too much memory was pinned", "Pin less at once, or raise --max-pinned-bytes."),
}
_BASELINE_STATES = {"new": "new", "grown": "updated"}


def _message(text: str) -> dict[str, str]:
    """In SARIF's plain text, {0} is a placeholder and [text](target) is a link."""
    if "](" in text:
        text = text.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")
    return {"text": text.replace("{", "{{").replace("}", "}}") or "?"}


def _rule(name: str) -> dict[str, Any]:
    summary, remedy = _RULES.get(name, (name.replace("-", " ").capitalize(), "The message has the details."))
    if name in BLIND_CHECKS:
        remedy = "Leaks may have gone unseen. The message has the cause."
    return {
        "id": name,
        "shortDescription": _message(summary),
        "fullDescription": _message(f"{summary}. {remedy}"),
        "help": _message(remedy),
    }


def _physical(frame: Frame, repository: Repository) -> dict[str, Any]:
    line = max(frame.line, 1)
    region = {"startLine": line, "startColumn": 1, "endLine": line, "endColumn": repository.width(frame) + 1}
    uri = quote(frame.file, errors="surrogateescape" if repository.has(frame.file) else "replace")
    return {
        "physicalLocation": {"artifactLocation": {"uri": uri, "uriBaseId": "%SRCROOT%"}, "region": region}
    }


def _flow(title: str, stack: Stack, repository: Repository) -> dict[str, Any]:
    """GitHub ignores SARIF's stacks, but shows a code flow, which runs from the outermost call."""
    steps = [
        {"location": _physical(frame, repository) | {"message": _message(printable(describe_frame(frame)))}}
        for frame in stack[::-1]
    ]
    return {"message": _message(printable(title)), "threadFlows": [{"locations": steps}]}


def _result(alert: Alert, repository: Repository) -> dict[str, Any]:
    found = alert.found
    is_warning = isinstance(found, Error) and found.is_warning
    handles = {"handles": found.count} if found.kind == HANDLE_LEAK else {}
    result = {
        "ruleId": alert.rule,
        "level": "error" if alert.fails else "warning" if is_warning else "note",
        "message": _message(alert.text),
        "locations": [_physical(alert.place, repository)],
        # GitHub's upload adds its own hash of the line, and warns if there is another under that key.
        "fingerprints": {"leakcheck/v2": alert.fingerprint},
        "properties": {"kind": found.kind, "nbytes": found.nbytes, "blocks": found.blocks} | handles,
    }
    if alert.paths:
        result["codeFlows"] = [_flow(title, stack, repository) for title, stack in alert.paths]
    if found.baseline:
        result["baselineState"] = _BASELINE_STATES[found.baseline.state]
    return result


def render(findings: Findings) -> str:
    repository = Repository()
    shown = alerts(findings, repository)
    rules = [_rule(name) for name in sorted({alert.rule for alert in shown})]
    notes = [
        {"level": "note", "message": _message(printable(line))}
        for line in (*findings.remarks, *baseline_lines(findings))
    ]
    run = {
        "tool": {"driver": {"name": "leakcheck", "version": version("mpool-leakcheck"), "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notes}],
        "columnKind": "unicodeCodePoints",
        "results": [_result(alert, repository) for alert in shown],
    }
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=1) + "\n"
