"""Findings as a pull request shows them: each at one line of the repository, with a lasting fingerprint."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from leakcheck._analysis.findings import Error, Findings, Leak
from leakcheck._ledger.stacks import Frame, Stack
from leakcheck._report.identity import call_of, identify
from leakcheck._report.repository import Repository, Source
from leakcheck._report.text import error_headline, leak_statement, printable, record_text
from leakcheck._support.grouping import distinct, grouped


class Alert(NamedTuple):
    found: Leak | Error
    rule: str  # All leaks share one, since a leak's kind may change from run to run.
    fails: bool
    headline: str
    text: str  # The headline, the stacks and the further lines.
    place: Frame  # The innermost frame in the repository. With none, it names the program, at line 1.
    is_placed: bool
    fingerprint: str
    # Each of its stacks that enters the repository, with only the frames there.
    paths: list[tuple[str, Stack]]


def _shown(findings: Findings) -> list[Leak | Error]:
    """The gravest come first, since GitHub shows only the first few annotations."""
    shown: list[Leak | Error] = [*findings.shown_errors, *filter(findings.policy.shows, findings.leaks[::-1])]
    return sorted(shown, key=lambda found: not findings.policy.fails(found))


def _by_line(records: Iterable[Leak | Error], repository: Repository) -> list[list[Leak | Error]]:
    """Joins the findings that say the same of one line, as when many tests reach it."""

    def line(found: Leak | Error) -> object:
        place = repository.place_of(found)
        what = (found.kind, found.message, found.is_warning) if isinstance(found, Error) else None
        return (what, place.file, place.line) if place else id(found)

    return list(grouped(records, line).values())


def _fingerprints(findings: Findings, repository: Repository) -> dict[int, str]:
    """Returns each finding's fingerprint, by its id. It goes by the function that has the line, whoever calls that.

    Lines of one function are numbered in their order.
    """

    def name(found: Leak | Error) -> str:
        place = repository.place_of(found)
        if not place:
            return json.dumps(identify(found, repository.source)[0])
        return json.dumps(
            ["leak" if isinstance(found, Leak) else found.kind, call_of(place, Source(place.file))]
        )

    def order(group: list[Leak | Error]) -> tuple[bool, list[int], str]:
        # Old ones keep their numbers when a new one appears above them.
        is_new = all(found.baseline and found.baseline.state == "new" for found in group)
        place = repository.place_of(group[0])
        return is_new, [frame.line for frame in ((place,) if place else group[0].stack[::-1])], group[0].kind

    seen: Counter[str] = Counter()
    fingerprints = {}
    for group in sorted(_by_line(findings.records, repository), key=order):
        seen[identity := name(group[0])] += 1
        fingerprint = hashlib.sha256(f"{identity}{seen[identity]}".encode()).hexdigest()[:32]
        fingerprints.update({id(found): fingerprint for found in group})
    return fingerprints


def _joined(group: list[Leak | Error]) -> Leak | Error:
    """Returns the first finding, with the figures of all."""
    first = group[0]
    if len(group) == 1:
        return first
    if isinstance(first, Error):
        first = first._replace(count=sum(found.count for found in group if isinstance(found, Error)))
    return first._replace(
        nbytes=sum(found.nbytes for found in group),
        blocks=sum(found.blocks for found in group),
        processes=distinct(process for found in group for process in found.processes),
        related=(*first.related, (f"That is one of {len(group):,} stacks that reach this line", ())),
    )


def _program(found: Leak | Error, findings: Findings, repository: Repository) -> Frame:
    process = [*found.processes, *(run.program for run in findings.runs), findings.program][0]
    scripts = repository.frames(tuple(Frame("", word, 1) for word in process.command[:2]))
    return (
        scripts[-1] if scripts else Frame("", os.path.basename("".join(process.command[:1])) or "unknown", 1)
    )


def alerts(findings: Findings, repository: Repository) -> list[Alert]:
    """Returns an alert for each line at which the text report shows a finding."""
    fingerprints = _fingerprints(findings, repository)

    def relative(stack: Stack) -> Stack:
        return tuple(frame._replace(file=repository.path(frame) or frame.file) for frame in stack)

    def alert(group: list[Leak | Error]) -> Alert:
        found = _joined(group)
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
            fingerprints[id(group[0])],
            [(title, frames) for title, stack in stacks if (frames := repository.frames(stack))],
        )

    return [alert(group) for group in _by_line(_shown(findings), repository)]
