"""Applies the options to raw findings: budgets, suppressions, grouping and the baseline."""

from collections import Counter
from collections.abc import Iterable

from leakcheck._analysis.findings import (
    HANDLE_LEAK,
    HANDLES_CHECKED,
    UNSEEN,
    Error,
    Findings,
    Found,
    SuppressionUse,
    group_errors,
    group_key,
    group_leaks,
    is_excused,
)
from leakcheck._command import suppressions
from leakcheck._command.baseline import Baseline
from leakcheck._command.options import Options
from leakcheck._command.suppression_index import SuppressionIndex
from leakcheck._support.grouping import distinct

NOTHING_TRACKED = (
    "Nothing was tracked: no process allocated or registered memory through mpool or a watched native call,"
    " or called leakcheck.track."
)


class PassOrFail:
    """The rules of one run. After `apply`, `Findings.ok` says whether the run passes."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._suppressions = SuppressionIndex(suppressions.load(options.suppressions))
        self._baseline = Baseline(options.baseline, options.leak_resolution) if options.baseline else None

    def apply(self, findings: Findings, *, is_whole: bool = True) -> Findings:
        findings = self._without_baseline(findings)
        if self._baseline:
            findings = self._baseline.compare(findings, is_whole=is_whole)
        return self._with_advice(findings)

    def _with_advice(self, findings: Findings) -> Findings:
        """Adds a line for each of valgrind's entries that fits a finding, and yet does not hide it."""
        shown = (found for found in findings.records if not is_excused(found))
        entries = (self._suppressions.first_match(found, is_strict=False) for found in shown)
        advice = (suppressions.advice(entry) for entry in entries if entry)
        return findings._replace(notices=distinct((*findings.notices, *advice)))

    def apply_to_parts(self, parts: Iterable[Findings], whole: Findings) -> list[Findings]:
        """Judges each process's part of a run. The baseline has totals, so its verdicts come from `whole`."""
        depth = self._options.leak_resolution
        standings = {group_key(found, depth): found.baseline for found in whole.records}
        judged = []
        for part in map(self._without_baseline, parts):
            part = part.map(lambda found: found._replace(baseline=standings.get(group_key(found, depth))))
            comparison = whole.comparison if part.program == whole.program else None
            judged.append(self._with_advice(part._replace(comparison=comparison)))
        return judged

    def _without_baseline(self, findings: Findings) -> Findings:
        uses: Counter[str] = Counter()

        def marked(found: Found) -> Found:
            entry = self._suppressions.first_match(found)
            if entry is None or found.suppressed_by:
                return found
            uses[entry.location] += found.count if isinstance(found, Error) else 1
            return found._replace(suppressed_by=entry.name)

        findings = self._with_checks(findings)
        # Suppressed before a low resolution joins them, so no entry hides a stack it does not match.
        leaks = group_leaks(map(marked, group_leaks(findings.leaks)), self._options.leak_resolution)
        errors = group_errors(map(marked, findings.errors))
        return findings._replace(
            leaks=leaks,
            errors=errors,
            policy=self._options.policy,
            suppressions=tuple(
                SuppressionUse(entry.name, entry.location, uses[entry.location])
                for entry in self._suppressions.entries
            ),
        )

    def _with_checks(self, findings: Findings) -> Findings:
        budget = self._options.max_pinned_bytes
        handles = self._options.handles
        errors = [
            error._replace(is_warning=handles != "fail") if error.kind == HANDLE_LEAK else error
            for error in findings.errors
            if error.kind != HANDLE_LEAK or handles != "no"
        ]
        # A merged report may have the error already.
        reported = {(old.message, process) for old in errors for process in old.processes}
        for process, usage in findings.usage.items():
            if budget is not None and usage.peak_pinned_bytes > budget:
                message = (
                    f"Pinned memory peaked at {usage.peak_pinned_bytes:,} bytes,"
                    f" over the budget of {budget:,} (--max-pinned-bytes)"
                )
                error = Error("over-budget", message, processes=(process,))
                if (message, process) not in reported:
                    errors.append(error)
        return findings._replace(errors=tuple(errors))


def check_activity(whole: Findings, parts: list[Findings], options: Options) -> Findings:
    """Adds a blind spot, or an error if activity is required, when the run tracked nothing and so proves nothing."""
    for part in (whole, *parts):
        has_errors = any(not (error.is_warning and error.kind in UNSEEN) for error in part.errors)
        has_made = HANDLES_CHECKED in part.notes or any(usage.made for usage in part.usage.values())
        if part.leaks or has_errors or has_made:
            return whole
    if options.require_activity:
        error = Error("no-activity", f"{NOTHING_TRACKED} (--require-activity=yes)")
        return whole._replace(errors=(*whole.errors, error))
    return whole._replace(blind_spots=(*whole.blind_spots, NOTHING_TRACKED))
