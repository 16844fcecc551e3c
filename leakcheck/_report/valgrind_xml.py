"""Valgrind's XML, protocol 4. It uses only memcheck's own error kinds, since readers refuse any other."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from xml.etree.ElementTree import Element, SubElement

from leakcheck._analysis.findings import Error, Findings, Leak
from leakcheck._ledger.stacks import Frame, Stack
from leakcheck._report.elements import add_text, document
from leakcheck._report.text import error_headline, extra_lines, shown_leaks

_KINDS = {
    "definite": "Leak_DefinitelyLost",
    "indirect": "Leak_IndirectlyLost",
    "possible": "Leak_PossiblyLost",
    "reachable": "Leak_StillReachable",
    "invalid-free": "InvalidFree",
    "invalid-release": "InvalidFree",
    "mismatched-free": "MismatchedFree",
    "invalid-write": "InvalidWrite",
}
_FILLER = Frame("(below main)")


def _add_stack(parent: Element, stack: Stack) -> None:
    element = SubElement(parent, "stack")
    # Some readers need two frames, and some drop a frame that has no <obj>.
    for frame in stack + (_FILLER,) * (2 - len(stack)):
        child = SubElement(element, "frame")
        add_text(
            child, ip=f"0x{frame.address:X}", obj=frame.library or frame.file or "???", fn=frame.function
        )
        if frame.file:
            folder, file = os.path.split(frame.file)
            add_text(child, dir=folder or os.curdir, file=file, line=frame.line)


def _add_suppression(parent: Element, lines: list[str]) -> None:
    name, kind, *rest = (line.strip() for line in lines[1:-1])
    element = SubElement(parent, "suppression")
    add_text(element, sname=name.strip("<>"), skind=kind)
    for line in rest:
        prefix, _, pattern = line.partition(":")
        if prefix == "match-leak-kinds":
            add_text(element, skaux=line)
        else:
            add_text(SubElement(element, "sframe"), **{prefix: pattern})
    SubElement(element, "rawtext").text = "\n".join(["", *lines, ""])


def _add_error(root: Element, unique: int, headline: str, found: Leak | Error, findings: Findings) -> Element:
    element = SubElement(root, "error")
    is_warning = isinstance(found, Error) and found.is_warning
    kind = "ClientCheck" if is_warning else _KINDS.get(found.kind, "ClientCheck")
    add_text(element, unique=hex(unique), tid=1, kind=kind)
    if isinstance(found, Leak):
        nbytes = found.nbytes + found.indirect_bytes
        add_text(SubElement(element, "xwhat"), text=headline, leakedbytes=nbytes, leakedblocks=found.blocks)
    else:
        add_text(element, what=headline)
    _add_stack(element, found.stack)
    for title, stack in found.related:
        add_text(element, auxwhat=title)
        if stack:
            _add_stack(element, stack)
    for line in extra_lines(found, findings):
        add_text(element, auxwhat=line)
    return element


def _add_command(parent: Element, tag: str, words: Sequence[str]) -> None:
    element = SubElement(parent, tag)
    for index, word in enumerate(words):
        add_text(element, **{"arg" if index else "exe": word})


def _add_status(root: Element, state: str, seconds: float) -> None:
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(int(minutes), 60)
    time = f"{hours // 24:02}:{hours % 24:02}:{minutes:02}:{seconds:06.3f} "
    add_text(SubElement(root, "status"), state=state, time=time)


def _add_fatal_signal(root: Element, findings: Findings) -> None:
    statuses = {run.status for run in findings.runs}
    if fatal := next((number for number in signal.Signals if -number in statuses), None):
        element = SubElement(root, "fatal_signal")
        add_text(element, tid=1, signo=fatal.value, signame=fatal.name)
        _add_stack(element, ())


def render(
    findings: Findings,
    options: Sequence[str] = (),
    suppression_for: Callable[[Leak | Error], list[str]] | None = None,
) -> str:
    program = findings.program
    root = Element("valgrindoutput")
    add_text(root, protocolversion=4, protocoltool="memcheck")
    preamble = SubElement(root, "preamble")
    banner = "Leakcheck, a leak checker for registered memory", f"Command: {' '.join(program.command)}"
    for line in (*banner, *findings.remarks):
        add_text(preamble, line=line)
    add_text(root, pid=program.pid, ppid=program.parent, tool="memcheck")
    arguments = SubElement(root, "args")
    _add_command(arguments, "vargv", [sys.argv[0] or "leakcheck", *options])
    _add_command(arguments, "argv", program.command)

    def add(unique: int, headline: str, found: Leak | Error) -> None:
        element = _add_error(root, unique, headline, found, findings)
        if lines := suppression_for(found) if suppression_for else []:
            # Twice, as valgrind 3.19 has it: readers look in one place or the other.
            _add_suppression(element, lines)
            _add_suppression(root, lines)

    errors = findings.shown_errors
    _add_status(root, "RUNNING", 0)
    for unique, error in enumerate(errors):
        add(unique, error_headline(error), error)
    _add_fatal_signal(root, findings)
    _add_status(root, "FINISHED", max((run.seconds for run in findings.runs), default=0))
    for unique, (headline, leak) in enumerate(shown_leaks(findings), len(errors)):
        add(unique, headline, leak)

    counts = SubElement(root, "errorcounts")
    for unique, error in enumerate(errors):
        add_text(SubElement(counts, "pair"), count=error.count, unique=hex(unique))
    counts = SubElement(root, "suppcounts")
    for use in findings.suppressions:
        if use.matches:
            add_text(SubElement(counts, "pair"), count=use.matches, name=use.name)
    return document(root)
