"""Findings as a pull request shows them: each at one line of the repository, with a lasting fingerprint."""

import hashlib
import json
import os
from collections import Counter
from typing import NamedTuple

from leakcheck._analysis.findings import Error, Findings, Leak
from leakcheck._ledger.stacks import Frame, Stack
from leakcheck._report.identity import identify
from leakcheck._report.repository import Repository
from leakcheck._report.text import error_headline, leak_statement, printable, record_text


class Alert(NamedTuple):
    found: Leak | Error
    rule: str  # All leaks share one, since a leak's kind may change from run to run.
    fails: bool
    headline: str
    text: str  # The headline, the stacks and the further lines.
    place: Frame  # The innermost frame in the repository. With none, it names the program, at line 1.
    is_placed: bool
    fingerprint: str
    paths: list[
        tuple[str, Stack]
    ]  # Each of its stacks that enters the repository, with only the frames there.


def _shown(findings: Findings) -> list[Leak | Error]:
    """The gravest come first, since GitHub shows only the first few annotations."""
    shown: list[Leak | Error] = [*findings.shown_errors, *filter(findings.policy.shows, findings.leaks[::-1])]
    return sorted(shown, key=lambda found: not findings.policy.fails(found))


def _fingerprints(findings: Findings, repository: Repository) -> dict[int, str]:
    """Returns each finding's fingerprint, by its id. Those with one identity are numbered in line order."""

    def order(found: Leak | Error) -> tuple[bool, list[int], str]:
        # Old ones keep their numbers when a new one appears above them.
        is_new = found.baseline is not None and found.baseline.state == "new"
        return is_new, [frame.line for frame in found.stack[::-1]], found.kind

    seen: Counter[str] = Counter()
    fingerprints = {}
    for found in sorted(findings.records, key=order):
        identity = json.dumps(identify(found, repository.source)[0])
        seen[identity] += 1
        fingerprints[id(found)] = hashlib.sha256(f"{identity}{seen[identity]}".encode()).hexdigest()[:32]
    return fingerprints


def _program(found: Leak | Error, findings: Findings, repository: Repository) -> Frame:
    process = [*found.processes, *(run.program for run in findings.runs), findings.program][0]
    scripts = repository.frames(tuple(Frame("", word, 1) for word in process.command[:2]))
    return (
        scripts[-1] if scripts else Frame("", os.path.basename("".join(process.command[:1])) or "unknown", 1)
    )


def alerts(findings: Findings, repository: Repository) -> list[Alert]:
    """Returns an alert for each finding that the text report shows."""
    fingerprints = _fingerprints(findings, repository)

    def relative(stack: Stack) -> Stack:
        return tuple(frame._replace(file=repository.path(frame) or frame.file) for frame in stack)

    def alert(found: Leak | Error) -> Alert:
        place = repository.place_of(found)
        headline = leak_statement(found) if isinstance(found, Leak) else error_headline(found)
        related = tuple((title, relative(stack)) for title, stack in found.related)
        shown = found._replace(stack=relative(found.stack), related=related)
        stacks = (headline, found.stack), *found.related
        return Alert(
            found,
            "leak" if isinstance(found, Leak) else printable(found.kind) or "error",
            findings.policy.fails(found),
            printable(headline),
            record_text(headline, shown, findings),
            place or _program(found, findings, repository),
            place is not None,
            fingerprints[id(found)],
            [(title, frames) for title, stack in stacks if (frames := repository.frames(stack))],
        )

    return [alert(found) for found in _shown(findings)]
