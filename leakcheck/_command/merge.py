"""Joins the JSON reports of several runs, such as the ranks of an MPI job."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice

from leakcheck._analysis.findings import Error, Findings, Run, combine
from leakcheck._command.pass_or_fail import NOTHING_TRACKED
from leakcheck._report import json_report
from leakcheck._support import procfs
from leakcheck._support.input import InputError

_MAX_RANKS_NAMED = 16
_MAX_COMMAND_SHOWN = 200


def _files(paths: Sequence[str]) -> Iterator[str]:
    for path in paths:
        if os.path.isdir(path):
            # In subfolders too: CI systems unpack each job's artifacts into one of its own.
            for folder, _, names in sorted(os.walk(path, onerror=_refuse_folder)):
                yield from (os.path.join(folder, name) for name in sorted(names) if name.endswith(".json"))
        else:
            yield path


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"{error.filename}: cannot be read: {error.strerror}")


def _each_run_once(reports: dict[str, Findings]) -> list[Findings]:
    """Leaves out copies, and the result of an earlier merge that lies beside its sources."""
    seen: set[str] = set()
    kept = []
    for path, report in sorted(reports.items(), key=lambda item: len(item[1].runs)):
        runs = {run.id for run in report.runs}
        if runs <= seen:
            continue
        if runs & seen:
            raise InputError(f"{path}: is a merge of runs of which some are also given on their own")
        seen |= runs
        kept.append(report)
    return kept


def _missing(runs: Sequence[Run], expected: int | None) -> str:
    if expected is None:
        return "" if runs else "There are no reports to merge"
    ranks = {run.program.rank for run in runs}
    found = f"Expected {expected:,} reports (--expect-reports), and found {len(runs):,}"
    if runs and None not in ranks:
        # Counting is not enough: a stale report of one rank must not stand in for another.
        absent = list(
            islice((str(rank) for rank in range(expected) if rank not in ranks), _MAX_RANKS_NAMED + 1)
        )
        if absent:
            more = " and more" if len(absent) > _MAX_RANKS_NAMED else ""
            return f"{found}: there is none from rank {', '.join(absent[:_MAX_RANKS_NAMED])}{more}"
    return found if len(runs) < expected else ""


def _describe_failure(run: Run) -> str:
    command = " ".join(run.program.command)
    if len(command) > _MAX_COMMAND_SHOWN:
        command = f"{command[:_MAX_COMMAND_SHOWN]}..."
    return f"{run.program} exited with status {run.status}, so its report may lack leaks: {command}"


def merge(paths: Sequence[str], expected: int | None) -> Findings:
    reports = _each_run_once({path: json_report.load(path) for path in _files(paths)})
    merged = combine(procfs.this_process()._replace(command=("--merge", *paths)), reports)
    missing = _missing(merged.runs, expected)
    failed = [_describe_failure(run) for run in merged.runs if (run.status or 0) > 0]
    return merged._replace(
        errors=merged.errors + ((Error("missing-report", missing),) if missing else ()),
        notes=(*merged.notes, f"Merged {len(merged.runs):,} reports."),
        # One idle rank is no cause for a notice. The gate looks at the whole again.
        notices=(*(notice for notice in merged.notices if notice != NOTHING_TRACKED), *failed),
        blind_spots=tuple(text for text in merged.blind_spots if text != NOTHING_TRACKED),
    )
