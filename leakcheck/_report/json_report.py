"""The JSON report, written and read. Within a version, fields are only ever added."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import asdict, astuple

from leakcheck._analysis.findings import (
    UNSEEN,
    Comparison,
    Error,
    Findings,
    Improvement,
    Leak,
    LeakKind,
    Run,
    Standing,
    Usage,
)
from leakcheck._ledger.stacks import Frame, Stack
from leakcheck._report.repository import Repository, Source
from leakcheck._support.grouping import distinct
from leakcheck._support.input import InputError, read_text
from leakcheck._support.procfs import Process
from leakcheck._support.schema import Count, Seconds, checked, parse

FORMAT = "leakcheck-report"
_VERSION = 1
_MAX_BYTES = 256 << 20
_Decoded = TypeVar("_Decoded")


# What is read back. The first reports of this version lack the fields that have defaults.
class _Frame(Struct):
    function: str
    file: str
    line: Count
    library: str
    address: Count
    mangled: str = ""


class _Related(Struct):
    title: str
    stack: list[_Frame]


class _Found(Struct, kw_only=True):
    stack: list[_Frame]
    processes: list[Count]
    suppressed_by: str | None
    related: tuple[_Related, ...] = ()
    holders: tuple[str, ...] = ()
    by_rank: tuple[tuple[Count | None, Count, Count, Count], ...] = ()


class _Leak(_Found):
    kind: LeakKind
    nbytes: Count
    blocks: Count
    indirect_bytes: Count
    origins: tuple[str, ...]


class _Error(_Found):
    kind: str
    message: str
    count: Count
    nbytes: Count = 0
    blocks: Count = 0


class _Process(Struct):
    pid: Count
    parent: Count
    host: str
    rank: Count | None
    command: tuple[str, ...]


class _ProcessWithUsage(_Process):
    made: Count
    ended: Count
    made_bytes: Count
    peak_pinned_bytes: Count
    pinned_over_time: tuple[tuple[Seconds, Count], ...]


class _Run(Struct):
    id: str
    program: _Process
    status: Annotated[int, Meta(ge=-128, lt=256)] | None
    seconds: Seconds


class _Source(Struct):
    file: str
    line: Count
    path: str
    digest: str


class _Report(Struct):
    processes: list[_ProcessWithUsage]
    runs: list[_Run]
    leaks: list[_Leak]
    errors: list[_Error]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    warning_records: tuple[_Error, ...] = ()
    blind_spots: tuple[str, ...] = ()
    sources: tuple[_Source, ...] = ()


def _frames(stack: Stack) -> list[dict[str, Any]]:
    return [frame._asdict() for frame in stack]


def _sources(findings: Findings) -> list[dict[str, Any]]:
    """Describes each line of the repository that a stack has, for when this report serves as a baseline."""
    frames = {(frame.file, frame.line): frame for found in findings.records for frame in found.stack}
    repository = Repository()
    sources = ((frame, repository.source(frame)) for frame in frames.values())
    return [
        {"file": frame.file, "line": frame.line} | source._asdict()
        for frame, source in sources
        if source.path
    ]


def _figures(change: Standing | Improvement) -> dict[str, Any]:
    return {"earlier": change.earlier._asdict(), "present": change.present._asdict()}


def _comparison(comparison: Comparison) -> dict[str, Any]:
    improvements = [
        {"kind": each.found.kind, "stack": _frames(each.found.stack), **_figures(each)}
        for each in comparison.improvements
    ]
    return {"file": comparison.file, "improvements": improvements}


def render(findings: Findings) -> str:
    numbers = {process: number for number, process in enumerate(findings.usage)}

    def common(found: Leak | Error) -> dict[str, Any]:
        return found._asdict() | {
            "stack": _frames(found.stack),
            "related": [{"title": title, "stack": _frames(stack)} for title, stack in found.related],
            "processes": [numbers[process] for process in found.processes],
            "suppressed_by": found.suppressed_by or None,
            "fails": findings.policy.fails(found),
            "baseline": found.baseline and {"state": found.baseline.state, **_figures(found.baseline)},
        }

    def error_fields(error: Error) -> dict[str, Any]:
        fields = common(error)
        del fields["is_warning"]  # The list that it is in says so.
        return fields

    only_notes = set(findings.notes) - set(findings.notices)
    report = {
        "format": FORMAT,
        "version": _VERSION,
        "ok": findings.ok,
        "totals": {
            row: {"nbytes": nbytes, "blocks": blocks} for row, (nbytes, blocks) in findings.totals().items()
        },
        "leaks": [common(leak) for leak in findings.leaks],
        "errors": [error_fields(error) for error in findings.errors if not error.is_warning],
        "warning_records": [error_fields(error) for error in findings.errors if error.is_warning],
        "notes": findings.notes,
        "warnings": [
            text for text in distinct(findings.notices + findings.blind_spots) if text not in only_notes
        ],
        "blind_spots": [
            *findings.blind_spots,
            *(error.message for error in findings.errors if error.kind in UNSEEN),
        ],
        "suppressions": [use._asdict() for use in findings.suppressions],
        "runs": [run._asdict() | {"program": run.program._asdict()} for run in findings.runs],
        "processes": [process._asdict() | usage._asdict() for process, usage in findings.usage.items()],
        "baseline": findings.comparison and _comparison(findings.comparison),
        "sources": _sources(findings),
    }
    return json.dumps(report, indent=1) + "\n"


def _stack(frames: list[_Frame]) -> Stack:
    return tuple(Frame(*astuple(frame)) for frame in frames)


def _process(row: _Process) -> Process:
    return Process(row.pid, row.parent, row.host, row.rank, row.command)


def decode(document: object) -> tuple[Findings, dict[tuple[str, int], Source]]:
    """Also returns what the report says of its frames' lines, by file and line number."""
    report = checked(document, _Report)
    if not report.runs:
        raise ValueError("it holds no run")
    processes = [_process(row) for row in report.processes]

    def fields(row: _Found) -> dict[str, Any]:
        if max(row.processes, default=-1) >= len(processes):
            raise ValueError("a finding names a process that is not in `$.processes`")
        return asdict(row) | {
            "stack": _stack(row.stack),
            "related": tuple((line.title, _stack(line.stack)) for line in row.related),
            "processes": tuple(processes[number] for number in row.processes),
            "suppressed_by": row.suppressed_by or "",
        }

    errors = [Error(**fields(row)) for row in report.errors]
    errors += [Error(**fields(row), is_warning=True) for row in report.warning_records]
    messages = {error.message for error in errors}
    usages = (Usage(*astuple(row)[len(Process._fields) :]) for row in report.processes)
    findings = Findings(
        _process(report.runs[0].program),
        leaks=tuple(Leak(**fields(row)) for row in report.leaks),
        errors=tuple(errors),
        notes=report.notes,
        notices=report.warnings,
        blind_spots=tuple(text for text in report.blind_spots if text not in messages),
        runs=tuple(Run(run.id, _process(run.program), run.status, run.seconds) for run in report.runs),
        usage=dict(zip(processes, usages, strict=True)),
    )
    return findings, {(row.file, row.line): Source(row.path, row.digest) for row in report.sources}


def read(path: str, decoders: Mapping[str, Callable[[object], _Decoded]]) -> _Decoded:
    """Reads one of our JSON files, by the decoder that its "format" names."""
    try:
        document = parse(read_text(path, max_bytes=_MAX_BYTES))
        if not isinstance(document, dict) or str(document.get("format")) not in decoders:
            raise ValueError(f'it has no "format": {" or ".join(map(json.dumps, decoders))}')
        if (version := document.get("version")) != _VERSION:
            raise InputError(
                f"{path}: is a report of version {version!r:.20}, and this leakcheck reads {_VERSION}"
            )
        return decoders[document["format"]](document)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not a leakcheck report: {error}") from None


def load(path: str) -> Findings:
    return read(path, {FORMAT: decode})[0]


def loads(report: str) -> Findings:
    """Reads what `render` has just written in another of our processes."""
    return decode(parse(report))[0]
