"""The text report. Valgrind's phrases are kept to the letter, since CTest and others match on them."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TextIO

from leakcheck._analysis.findings import (
    BLIND_CHECKS,
    HANDLE_LEAK,
    Amount,
    Error,
    Findings,
    Improvement,
    Leak,
    Standing,
    is_excused,
)
from leakcheck._ledger.stacks import Frame, Stack, call_site, without_pytest
from leakcheck._support.procfs import Process
from leakcheck._support.sizes import counted

LEAK_PHRASES = {
    "definite": "definitely lost",
    "indirect": "indirectly lost",
    "possible": "possibly lost",
    "reachable": "still reachable",
}
_LEAK_COLOURS = {
    "definite": "bold red",
    "indirect": "red",
    "possible": "bold yellow",
    "reachable": "bold cyan",
}
_MAX_PROCESSES_NAMED = 16
_MAX_IMPROVEMENTS_LISTED = 50
# CTest counts a defect only for one of valgrind's own phrases, so a misuse that has none gets the nearest.
_COUNTED_BY_CTEST = (
    "Invalid free() / delete / delete[]",
    "Mismatched free() / delete",
    "Invalid write of size",
)
_NEAREST_PHRASE = "CTest has no name for this, and counts it as: "


class Layout(NamedTuple):
    """How much the text report says, and how it shows paths."""

    verbosity: int = 1  # 0 with -q, 2 with -v.
    banner: bool = False
    for_ctest: bool = False  # CTest may be reading, so a finding that fails needs a phrase that it counts.
    list_suppressions: bool = False
    list_suppressed: bool = False
    markers: tuple[str, str] = ("", "")  # Lines before and after each finding.
    fullpath_after: tuple[str, ...] = ()
    suppression_for: Callable[[Leak | Error], list[str]] | None = None


class _Line(NamedTuple):
    text: str
    colour: str = ""
    prefixed: bool = True
    is_marker: bool = False  # It is the user's own option, and may be meant as a command to their CI system.

    @property
    def shown(self) -> str:
        return self.text if self.is_marker and self.text.isprintable() else printable(self.text)


_BLANK = _Line("")
_PLAIN = Layout()


def printable(text: str) -> str:
    """Returns the program's text, with whatever could steer a terminal or break a format spelled out."""
    # GitHub's runner obeys "##[command]" wherever it stands in a line of a job's log.
    text = text.replace("##[", "##\\x5b")
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def describe_frame(frame: Frame, fullpath_after: Sequence[str] = ()) -> str:
    if not frame.file:
        return f"{frame.function} (in {frame.library})" if frame.library else frame.function
    file = frame.file if fullpath_after else os.path.basename(frame.file)
    for prefix in fullpath_after:
        if prefix and prefix in file:
            file = file.partition(prefix)[2]
            break
    return f"{frame.function} ({file}:{frame.line})" if frame.line else f"{frame.function} ({file})"


def describe_processes(processes: Sequence[Process]) -> str:
    ordered = sorted(processes, key=lambda process: (process.rank is None, process.rank or 0, process.pid))
    more = len(ordered) - _MAX_PROCESSES_NAMED
    return ", ".join(map(str, ordered[:_MAX_PROCESSES_NAMED])) + (f" and {more:,} more" if more > 0 else "")


def leak_statement(leak: Leak) -> str:
    if leak.is_native and not leak.nbytes and leak.origins:  # Such as a dynamic window with nothing attached.
        subject = counted(leak.blocks, leak.origins[0].partition(" ")[0])
        return f"{subject} with no memory attached {'is' if leak.blocks == 1 else 'are'} {LEAK_PHRASES[leak.kind]}"
    size = f"{leak.nbytes + leak.indirect_bytes:,}"
    if leak.indirect_bytes:
        size += f" ({leak.nbytes:,} direct, {leak.indirect_bytes:,} indirect)"
    return f"{size} bytes in {leak.blocks:,} blocks are {LEAK_PHRASES[leak.kind]}"


def shown_leaks(findings: Findings) -> Iterator[tuple[str, Leak]]:
    """Yields each loss record to show, with its headline. Hidden records keep their numbers, as in valgrind."""
    for number, leak in enumerate(findings.leaks, 1):
        if findings.policy.shows(leak):
            yield f"{leak_statement(leak)} in loss record {number:,} of {len(findings.leaks):,}", leak


def error_headline(error: Error) -> str:
    message = error.message
    if error.kind == HANDLE_LEAK:
        message = f"{error.count:,} {message if error.count == 1 else message.replace(' was ', 's were ')}"
    return f"Warning: {message}" if error.is_warning else message


def finding_name(found: Leak | Error) -> str:
    """Names a finding without its sizes, so that a CI system can follow it from build to build."""
    what = LEAK_PHRASES[found.kind] if isinstance(found, Leak) else found.kind
    return printable(f"{what} at {describe_frame(call_site(found.stack))}" if found.stack else what)


def describe_memory(nbytes: int, blocks: int) -> str:
    return f"{nbytes:,} bytes in {blocks:,} blocks" if nbytes or not blocks else f"{blocks:,} empty blocks"


def _describe_amount(amount: Amount, kind: str) -> str:
    if kind == HANDLE_LEAK:
        return counted(amount.times, "handle")
    memory = [describe_memory(amount.nbytes, amount.blocks)] if amount.nbytes or amount.blocks else []
    return ", ".join(memory + [counted(amount.times, "time")] * bool(amount.times))


def _describe_change(change: Standing | Improvement, kind: str) -> str:
    now = f", now {_describe_amount(change.present, kind)}" if any(change.present) else ""
    return f"was {_describe_amount(change.earlier, kind)}{now}"


def baseline_lines(findings: Findings, most: int | None = None) -> list[str]:
    """Sums up the comparison with the baseline, and then lists up to `most` findings that shrank or went."""
    if not findings.comparison:
        return []
    file, improvements = findings.comparison
    states = Counter(found.baseline.state for found in findings.records if found.baseline)
    states.update("shrunk" if any(each.present) else "gone" for each in improvements)
    counts = ", ".join(f"{states[state]:,} {state}" for state in ("new", "grown", "known", "shrunk", "gone"))
    lines = [f"BASELINE SUMMARY: {counts} ({file})"]
    for each in improvements[:most]:
        change = _describe_change(each, each.found.kind)
        lines.append(f"  {'Shrunk' if any(each.present) else 'Gone'}: {finding_name(each.found)}: {change}")
    if more := len(improvements) - len(improvements[:most]):
        lines.append(f"  And {more:,} more, which -v lists.")
    if improvements:
        lines.append("To tighten the baseline, give --write-baseline to a whole run that passes.")
    return lines


def extra_lines(found: Leak | Error, findings: Findings) -> list[str]:
    """Returns the lines about a finding that valgrind's format does not have."""
    lines = []
    if found.baseline:
        change = "" if found.baseline.state == "new" else f": {_describe_change(found.baseline, found.kind)}"
        lines.append(f"Baseline: {found.baseline.state}{change}")
    if isinstance(found, Leak) and found.origins:
        lines.append(f"Made as: {', '.join(found.origins)}")
    if isinstance(found, Error) and found.blocks:
        lines.append(f"Concerns: {found.nbytes:,} bytes in {found.blocks:,} blocks")
    lines += [f"Held by: {holder}" for holder in found.holders]
    if any(process.pid != findings.program.pid or process.rank is not None for process in found.processes):
        lines.append(f"Seen in: {describe_processes(found.processes)}")
    return lines


def _stack_lines(stack: Stack, layout: Layout) -> Iterator[_Line]:
    for depth, frame in enumerate(stack if layout.verbosity > 1 else without_pytest(stack)):
        where = describe_frame(frame, layout.fullpath_after)
        yield _Line(f"   {'by' if depth else 'at'} 0x{frame.address:X}: {where}", "" if depth else "bold")


def _headed_lines(headline: str, found: Leak | Error, layout: Layout) -> Iterator[_Line]:
    """Yields a finding's headline and its stacks. An error has a headline of its own."""
    if isinstance(found, Leak):
        yield _Line(headline, _LEAK_COLOURS[found.kind])
    else:
        for line in error_headline(found).split("\n"):
            yield _Line(line, "bold yellow" if found.is_warning else "bold red")
    yield from _stack_lines(found.stack, layout)
    for title, stack in found.related:
        yield _Line(f" {title}")
        yield from _stack_lines(stack, layout)


def _record_lines(headline: str, found: Leak | Error, findings: Findings, layout: Layout) -> Iterator[_Line]:
    yield from _headed_lines(headline, found, layout)
    if isinstance(found, Error) and found.count > 1 and found.kind != HANDLE_LEAK:
        yield _Line(f" This happened {found.count:,} times")
    for line in extra_lines(found, findings):
        yield _Line(f" {line}", "green")


def _entry_lines(headline: str, found: Leak | Error, findings: Findings, layout: Layout) -> Iterator[_Line]:
    begin, end = layout.markers
    if begin:
        yield _Line(begin, is_marker=True)
    yield from _record_lines(headline, found, findings, layout)
    is_misuse = isinstance(found, Error) and found.stack and findings.policy.fails(found)
    if layout.for_ctest and is_misuse and not headline.startswith(_COUNTED_BY_CTEST):
        yield _Line(f" {_NEAREST_PHRASE}Invalid free() / delete / delete[] / realloc()", "dim")
    if layout.for_ctest and isinstance(found, Leak) and " bytes in " not in headline:
        record = headline[headline.rindex(" in loss record") :]
        yield _Line(f" {_NEAREST_PHRASE}{leak_statement(found._replace(origins=()))}{record}", "dim")
    yield _BLANK
    if end:
        yield _Line(end, is_marker=True)
    if layout.suppression_for:
        for line in layout.suppression_for(found):
            yield _Line(line, prefixed=False)


def _usage_summary(findings: Findings, layout: Layout) -> Iterator[_Line]:
    nbytes, blocks = map(sum, zip(*findings.totals().values(), strict=True))
    yield _Line("REGISTERED MEMORY SUMMARY:", "bold")
    yield _Line(f"    in use at exit: {nbytes:,} bytes in {blocks:,} blocks")
    if usages := findings.usage.values():
        yield _Line(
            f"       total usage: {sum(usage.made for usage in usages):,} allocs,"
            f" {sum(usage.ended for usage in usages):,} frees,"
            f" {sum(usage.made_bytes for usage in usages):,} bytes allocated"
        )
        yield _Line(f"       peak pinned: {max(usage.peak_pinned_bytes for usage in usages):,} bytes")
    if layout.verbosity > 1:
        for process, usage in findings.usage.items():
            yield _Line(
                f"  {process}: {usage.made:,} allocs, {usage.ended:,} frees,"
                f" peak {usage.peak_pinned_bytes:,} bytes pinned: {' '.join(process.command)}"
            )
    yield _Line("Memory from malloc was not checked. Valgrind or a sanitizer does that.")
    yield _BLANK


def _leaks_are_possible(findings: Findings) -> bool:
    doubts = (error.kind in BLIND_CHECKS or error.blocks for error in findings.errors)
    return bool(findings.leaks or findings.blind_spots or any(doubts))


def _hidden_native_leaks(findings: Findings) -> tuple[str, ...]:
    """A valgrind recipe often asks for definite leaks alone, and would pass over native ones without a word."""
    hidden = [
        leak
        for leak in findings.leaks
        if leak.is_native and not is_excused(leak) and not findings.policy.shows(leak)
    ]
    if not hidden or findings.policy.leak_check != "full":
        return ()
    nbytes, blocks = sum(leak.nbytes for leak in hidden), sum(leak.blocks for leak in hidden)
    kinds = ",".join(sorted({leak.kind for leak in hidden}))
    return (
        f"--show-leak-kinds and --errors-for-leak-kinds hid a native leak of {describe_memory(nbytes, blocks)}."
        f" Add {kinds} to either one to see it.",
    )


def _leak_summary(findings: Findings) -> Iterator[_Line]:
    if not _leaks_are_possible(findings):
        yield _Line("No leak of registered memory was found", "green")
    else:
        yield _Line("LEAK SUMMARY:", "bold")
        for row, (nbytes, blocks) in findings.totals().items():
            colour = _LEAK_COLOURS.get(row, "") if blocks else ""
            yield _Line(f"{LEAK_PHRASES.get(row, row):>18}: {nbytes:,} bytes in {blocks:,} blocks", colour)
        if findings.policy.leak_check == "summary":
            yield _Line("Rerun with --leak-check=full to see details of leaked memory")
    yield _BLANK


def _error_summary(findings: Findings) -> _Line:
    failing = [error.count for error in findings.failing_errors] + [1] * len(findings.failing_leaks)
    suppressed = [
        found.count if isinstance(found, Error) else 1
        for found in findings.records
        if found.suppressed_by and findings.policy.fails(found._replace(suppressed_by=""))
    ]
    return _Line(
        f"ERROR SUMMARY: {sum(failing)} errors from {len(failing)} contexts"
        f" (suppressed: {sum(suppressed)} from {len(suppressed)})",
        "bold red" if failing else "bold green",
    )


def _suppression_lines(findings: Findings) -> Iterator[_Line]:
    for use in sorted(findings.suppressions, key=lambda use: -use.matches):
        label = f"used_suppression: {use.matches:6}" if use.matches else "unused_suppression:"
        yield _Line(f"--{findings.program.pid}-- {label} {use.name} {use.location}", "dim", prefixed=False)
    if findings.suppressions:
        yield _BLANK


def _suppressed_errors(findings: Findings, layout: Layout) -> Iterator[_Line]:
    for error in findings.errors:
        if error.suppressed_by:
            yield _Line(f"{error.count} errors suppressed by {error.suppressed_by}:", "dim")
            yield from _record_lines("", error, findings, layout)
            yield _BLANK


def _report_lines(findings: Findings, layout: Layout) -> Iterator[_Line]:
    summaries = layout.verbosity > 0
    if layout.banner and summaries:
        yield _Line("Leakcheck, a leak checker for registered memory", "bold")
        yield _Line(f"Command: {' '.join(findings.program.command)}")
        yield _BLANK
    for error in findings.shown_errors:
        yield from _entry_lines(error.message, error, findings, layout)
    if summaries:
        yield from _usage_summary(findings, layout)
    for headline, leak in shown_leaks(findings):
        yield from _entry_lines(headline, leak, findings, layout)
    if summaries and findings.policy.leak_check != "no":
        yield from _leak_summary(findings)
    remarks = findings.remarks if summaries or not findings.ok else findings.notices
    if remarks := remarks + _hidden_native_leaks(findings):
        yield from (_Line(line, "yellow") for remark in remarks for line in remark.split("\n"))
        yield _BLANK
    if findings.comparison and (summaries or findings.comparison.improvements):
        yield from map(
            _Line, baseline_lines(findings, None if layout.verbosity > 1 else _MAX_IMPROVEMENTS_LISTED)
        )
        yield _BLANK
    if layout.list_suppressed:
        yield from _suppressed_errors(findings, layout)
    if layout.list_suppressions:
        yield from _suppression_lines(findings)
    if summaries or layout.list_suppressions:
        yield _error_summary(findings)


def _without_prefix(lines: Iterable[_Line]) -> str:
    return "\n".join(line.shown for line in lines)


def error_text(error: Error) -> str:
    """Returns one error with its stacks, for an exception's message."""
    return _without_prefix(_headed_lines("", error, _PLAIN))


def record_text(headline: str, found: Leak | Error, findings: Findings) -> str:
    """Returns one loss record or error with full paths, for formats that embed text."""
    return _without_prefix(_record_lines(headline, found, findings, Layout(fullpath_after=("",))))


def render(findings: Findings, layout: Layout = _PLAIN) -> str:
    prefix = f"=={findings.program.pid}== "
    lines = _report_lines(findings, layout)
    return "".join(f"{prefix * line.prefixed}{line.shown}\n" for line in lines)


def write(findings: Findings, layout: Layout, stream: TextIO) -> None:
    """Writes the report, in colour if the stream is a terminal."""
    if not (stream.isatty() and _write_in_colour(findings, layout, stream)):
        stream.write(render(findings, layout))
    stream.flush()


def _write_in_colour(findings: Findings, layout: Layout, stream: TextIO) -> bool:
    """Returns False if rich cannot be imported, as in a process that has changed user."""
    try:
        from rich.console import Console
        from rich.text import Text

        text = Text()
        for line in _report_lines(findings, layout):
            text.append(f"=={findings.program.pid}== " * line.prefixed, "dim")
            text.append(line.shown, line.colour)
            text.append("\n")
        Console(file=stream, soft_wrap=True).print(text, end="")
    except (ImportError, PermissionError):
        return False
    return True


def print_findings(findings: Findings, layout: Layout = _PLAIN) -> None:
    """Print to standard error. A closed one must change neither teardown nor the exit status."""
    with suppress(OSError, ValueError):
        if sys.stderr is not None:
            write(findings, layout, sys.stderr)
