"""Adds up the findings of a whole pytest session, to compare them with a baseline or to make one.

Each test is compared with the baseline by itself, so that its verdict does not depend on the order. But tests can share
a finding, as the cases of a parametrized test do, and only their sum shows whether that has grown.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest
from _pytest.terminal import TerminalReporter

from leakcheck._analysis.findings import Error, Findings, Leak, Run, is_excused
from leakcheck._command.pass_or_fail import PassOrFail
from leakcheck._report import json_report
from leakcheck._report.text import Layout, baseline_lines, printable, render
from leakcheck._support import procfs
from leakcheck._support.input import InputError
from leakcheck._support.opaque import Opaque

_MAX_IMPROVEMENTS_LISTED = 10
Render = Callable[[Findings], str]


def _findings(records: list[Leak | Error]) -> Findings:
    process = procfs.this_process()
    return Findings(
        process,
        tuple(found._replace(processes=()) for found in records if isinstance(found, Leak)),
        tuple(found._replace(processes=()) for found in records if isinstance(found, Error)),
        runs=(Run(os.urandom(16).hex(), process, None, 0),),
    )


class SessionTotals(Opaque):
    def __init__(self, rules: PassOrFail, outputs: Mapping[Path, Render]) -> None:
        self._rules, self._outputs = rules, outputs
        # What was not excused has already failed its test, or the test was cut short and is not to blame.
        self._records: dict[str, list[Leak | Error]] = {"all": [], "excused": []}
        self._lines: list[str] = []

    def add(self, findings: Findings) -> None:
        self._records["all"] += findings.records
        self._records["excused"] += filter(is_excused, findings.records)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Under xdist, this is how the controller gets a worker's findings."""
        for name, report in getattr(node, "workeroutput", {}).get("leakcheck", {}).items():
            self._records[name] += json_report.loads(report).records

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        parts = {name: _findings(records) for name, records in self._records.items()}
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["leakcheck"] = {name: json_report.render(part) for name, part in parts.items()}
            return
        whole, excused = self._rules.apply(parts["all"]), self._rules.apply(parts["excused"])
        if not excused.ok:
            self._lines.append("No one test exceeds the baseline here, but together they do:")
            self._lines += render(excused._replace(comparison=None), Layout(verbosity=0)).splitlines()
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if session.testscollected and not session.config.option.collectonly:
            most = None if session.config.option.verbose > 0 else _MAX_IMPROVEMENTS_LISTED
            self._lines += map(printable, baseline_lines(whole, most))
        for path, render_output in self._outputs.items():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(render_output(whole))
            except (OSError, InputError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                self._lines.append(f"leakcheck: cannot write a report to {path}: {cause}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._lines:
            terminalreporter.section("leakcheck baseline")
        for line in self._lines:
            terminalreporter.line(line)
