"""The JSON report, written and read. Within a version, fields are only ever added."""

import json
from typing import Any

from leakcheck._analysis.findings import (
    LEAK_KINDS,
    Comparison,
    Error,
    Findings,
    Improvement,
    Leak,
    Run,
    Standing,
    Usage,
    distinct,
)
from leakcheck._ledger.stacks import Frame, Stack
from leakcheck._report.repository import Repository, Source
from leakcheck._support.input import Added, InputError, Nullable, check_shape, read_text
from leakcheck._support.procfs import Process

_FORMAT = "leakcheck-report"
_VERSION = 1
_MAX_BYTES = 256 << 20

# The first reports of this version lack the fields that are marked `Added`.
_STACK = [{"function": str, "file": str, "line": int, "library": str, "address": int, "mangled": Added(str)}]
_MEMORY = {"nbytes": Added(int), "blocks": Added(int), "holders": Added([str])}
_PROCESS = {"pid": int, "parent": int, "host": str, "rank": Nullable(int), "command": [str]}
_USAGE = {
    "made": int,
    "ended": int,
    "made_bytes": int,
    "peak_pinned_bytes": int,
    "pinned_over_time": [(float, int)],
}


def _shape(processes: int) -> dict[str, object]:
    found = {"stack": _STACK, "processes": [range(processes)], "suppressed_by": Nullable(str)}
    sizes = {"nbytes": int, "blocks": int, "indirect_bytes": int}
    related = [{"title": str, "stack": _STACK}]
    error = {"kind": str, "message": str, "count": int, "related": related, **_MEMORY, **found}
    leak = {"kind": frozenset(LEAK_KINDS), **sizes, "origins": [str], "holders": [str], **found}
    return {
        "runs": [{"id": str, "program": _PROCESS, "status": Nullable(range(-128, 256)), "seconds": float}],
        "leaks": [leak | {"related": Added(related)}],
        "errors": [error],
        "warning_records": Added([error]),
        "notes": [str],
        "warnings": [str],
        "blind_spots": Added([str]),
        "sources": Added([{"file": str, "line": int, "path": str, "digest": str}]),
    }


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
        "format": _FORMAT,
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
        "blind_spots": findings.blind_spots,
        "suppressions": [use._asdict() for use in findings.suppressions],
        "runs": [run._asdict() | {"program": run.program._asdict()} for run in findings.runs],
        "processes": [process._asdict() | usage._asdict() for process, usage in findings.usage.items()],
        "baseline": findings.comparison and _comparison(findings.comparison),
        "sources": _sources(findings),
    }
    return json.dumps(report, indent=1) + "\n"


def _stack(frames: list[dict[str, Any]]) -> Stack:
    return tuple(Frame._make(frame.get(name, "") for name in Frame._fields) for frame in frames)


def _process(fields: dict[str, Any]) -> Process:
    return Process(fields["pid"], fields["parent"], fields["host"], fields["rank"], tuple(fields["command"]))


def _usage(fields: dict[str, Any]) -> Usage:
    usage = Usage._make(fields[name] for name in Usage._fields)
    return usage._replace(
        pinned_over_time=tuple((seconds, nbytes) for seconds, nbytes in usage.pinned_over_time)
    )


def _findings(report: dict[str, Any]) -> Findings:
    processes = [_process(fields) for fields in report["processes"]]

    def common(fields: dict[str, Any]) -> dict[str, Any]:
        return {
            "kind": fields["kind"],
            "stack": _stack(fields["stack"]),
            "related": tuple((line["title"], _stack(line["stack"])) for line in fields.get("related", ())),
            "processes": tuple(processes[number] for number in fields["processes"]),
            "suppressed_by": fields["suppressed_by"] or "",
        }

    def leak(fields: dict[str, Any]) -> Leak:
        sizes = {name: fields[name] for name in ("nbytes", "blocks", "indirect_bytes")}
        return Leak(
            origins=tuple(fields["origins"]), holders=tuple(fields["holders"]), **sizes, **common(fields)
        )

    def error(fields: dict[str, Any], *, is_warning: bool = False) -> Error:
        return Error(
            message=fields["message"],
            count=fields["count"],
            is_warning=is_warning,
            nbytes=fields.get("nbytes", 0),
            blocks=fields.get("blocks", 0),
            holders=tuple(fields.get("holders", ())),
            **common(fields),
        )

    warnings = (error(fields, is_warning=True) for fields in report.get("warning_records", ()))
    runs = tuple(
        Run(run["id"], _process(run["program"]), run["status"], run["seconds"]) for run in report["runs"]
    )
    return Findings(
        runs[0].program,
        leaks=tuple(map(leak, report["leaks"])),
        errors=(*map(error, report["errors"]), *warnings),
        notes=tuple(report["notes"]),
        notices=tuple(report["warnings"]),
        blind_spots=tuple(report.get("blind_spots", ())),
        runs=runs,
        usage=dict(zip(processes, map(_usage, report["processes"]), strict=True)),
    )


def _read(path: str) -> dict[str, Any]:
    try:
        report = json.loads(read_text(path, max_bytes=_MAX_BYTES))
        if not isinstance(report, dict) or report.get("format") != _FORMAT:
            raise ValueError(f'it has no "format": "{_FORMAT}"')
        if report.get("version") != _VERSION:
            version = report.get("version")
            raise InputError(
                f"{path}: is a report of version {version!r:.20}, and this leakcheck reads {_VERSION}"
            )
        check_shape(report, {"processes": [_PROCESS | _USAGE]}, "report")
        check_shape(report, _shape(len(report["processes"])), "report")
        if not report["runs"]:
            raise ValueError("it holds no run")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not a leakcheck report: {error}") from None
    return report


def load(path: str) -> Findings:
    return _findings(_read(path))


def loads(report: str) -> Findings:
    """Reads, with no checks, what `render` has just written in another of our processes."""
    return _findings(json.loads(report))


def load_with_sources(path: str) -> tuple[Findings, dict[tuple[str, int], Source]]:
    """Also returns what the report says of its frames' lines, by file and line number."""
    report = _read(path)
    rows = report.get("sources", ())
    return _findings(report), {(row["file"], row["line"]): Source(row["path"], row["digest"]) for row in rows}
