"""The hooks of `pytest --leakcheck`. What is made is charged to the running test, or to a fixture of wider scope.

A verdict must not depend on which test happens to be a fixture's first or last. So a test is judged before any wider
fixture is torn down, and a fixture takes over what a test has left in its keeping.
"""

import os
from collections.abc import Collection, Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol
from _pytest.terminal import TerminalReporter

from leakcheck._analysis.findings import HANDLE_LEAK, Findings
from leakcheck._api.checks import Check
from leakcheck._api.native_calls import NativeCalls, NativeShare
from leakcheck._api.process_ledger import current
from leakcheck._api.pytest_text import describe, show
from leakcheck._api.pytest_totals import Render, SessionTotals
from leakcheck._command import options
from leakcheck._command.baseline import BASELINE_VARIABLE
from leakcheck._command.pass_or_fail import PassOrFail
from leakcheck._ledger.stacks import without_pytest
from leakcheck._report import baseline_file, json_report
from leakcheck._support.input import InputError
from leakcheck._support.opaque import Opaque

_MARKER = "allow_leaks"
_SECTION = "leakcheck"
_WARNINGS_SECTION = "leakcheck warnings"
_WIDEST_FIRST = ("session", "package", "module", "class")


def _allowance(item: pytest.Item) -> float | None:
    """Returns how many bytes the test may leak, or None if it has no marker."""
    marker = item.get_closest_marker(_MARKER)
    if marker is None:
        return None
    values = [*marker.args, *marker.kwargs.values()] or [None]
    if len(values) == 1 and set(marker.kwargs) <= {"max_bytes"}:
        if values[0] is None:
            return float("inf")
        if type(values[0]) is int and values[0] >= 0:
            return values[0]
    raise pytest.UsageError(f"{item.nodeid}: {_MARKER} takes only max_bytes, a number of bytes or None")


class _Account(Opaque):
    """All that one test or one fixture answers for."""

    def __init__(self) -> None:
        self.check = Check()
        self.native = NativeShare(current().next_epoch())


class _Fixture(_Account):
    """A fixture of wider scope than a test."""

    def __init__(self, definition: pytest.FixtureDef[Any], request: pytest.FixtureRequest) -> None:
        super().__init__()
        self.definition = definition
        self.value: object = None
        self._class = request.cls if definition.scope == "class" else None

    def keeping(self) -> list[object]:
        """Returns what its teardown can reach. Its finalizers hold its generator, and so its variables."""
        attributes = vars(self._class).values() if self._class else ()
        return [self.value, *self.definition._finalizers, *attributes]  # noqa: SLF001


class LeakCheckHooks(Opaque):
    def __init__(self, config: pytest.Config) -> None:
        try:
            chosen = options.load([], config.rootpath)
            inherited = os.environ.get(BASELINE_VARIABLE, chosen.baseline)
            typed = config.getoption("leakcheck_baseline")
            chosen.baseline = inherited if typed is None else typed
            chosen.handles = os.environ.get(options.HANDLES_VARIABLE, chosen.handles)
            self._rules = PassOrFail(chosen)
        except InputError as error:
            raise pytest.UsageError(f"leakcheck: {error}") from None
        depth = chosen.leak_resolution
        wanted: list[tuple[str | None, Render]] = [
            (config.getoption("leakcheck_json"), json_report.render),
            (config.getoption("leakcheck_write_baseline"), partial(baseline_file.render, depth=depth)),
        ]
        # The paths are made absolute now, since a test may change the current folder.
        outputs = {Path(path).absolute(): render for path, render in wanted if path is not None}
        self._totals = SessionTotals(self._rules, outputs)
        if chosen.baseline or outputs:
            config.pluginmanager.register(self._totals, "leakcheck-totals")
        current().shown_frames = without_pytest
        self._native = NativeCalls()
        self._accounts: list[_Account] = []  # The last is running, and the others are paused.
        self._fixtures: list[_Fixture] = []  # Those that are set up.
        self._test: _Account | None = None
        # The fixtures' values, which pytest keeps until the test has ended.
        self._arguments: dict[str, object] = {}
        self._allowed: float | None = None
        self._findings: Findings | None = None  # Of the test, from its judgement until its last report.
        self._call: pytest.TestReport | None = None
        self._holding_reports = False
        self._sections: list[tuple[str, str]] = []
        self._warnings: list[tuple[str, str]] = []

    def _pause(self) -> None:
        self._native.charge(self._accounts[-1].native if self._accounts else NativeShare(-1))
        if self._accounts:
            self._accounts[-1].check.pause()

    def _enter(self, account: _Account) -> None:
        self._pause()
        self._accounts.append(account)
        account.check.resume()

    def _leave(self, account: _Account) -> None:
        self._pause()
        self._accounts.remove(account)
        if self._accounts:
            self._accounts[-1].check.resume()

    def _judge(self, account: _Account, heirs: Collection[str]) -> Findings:
        """`heirs` names the fixtures that may take over what they hold."""
        self._leave(account)
        for fixture in sorted(self._fixtures, key=lambda each: _WIDEST_FIRST.index(each.definition.scope)):
            if fixture.definition.argname in heirs:
                account.check.hand_over(fixture.check, fixture.keeping())
        findings = account.check.findings()
        leaks, errors = self._native.judge(account.native)
        findings = findings._replace(leaks=(*findings.leaks, *leaks), errors=(*findings.errors, *errors))
        return self._rules.apply(findings, is_whole=False)

    def _judge_test(self, item: pytest.Item) -> None:
        test, self._test = self._test, None
        if test is None:
            return
        try:
            # A test with the marker answers for all that it made, since the fixture would not be allowed it.
            request = getattr(item, "_request", None) if self._allowed is None else None
            self._findings = findings = self._judge(test, request.fixturenames if request else ())
            leaked = sum(leak.nbytes for leak in findings.failing_leaks)
            others = tuple(error for error in findings.errors if error.kind != HANDLE_LEAK)
            has_leaked = findings.failing_leaks or others != findings.errors
            if self._allowed is not None and has_leaked and leaked <= self._allowed:
                test.check.allow_leaks()
                self._native.allow(test.native)
                what = f"{leaked:,} bytes" if findings.failing_leaks else "MPI handles"
                current().publish("note", f"{item.nodeid} leaked {what}, which {_MARKER} allows.")
                self._findings = findings._replace(leaks=(), errors=others)
            self._totals.add(self._findings)
        finally:
            test.check.close()

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """Runs a test as pytest does, but holds its reports until teardown shows whether it leaked."""
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._holding_reports = True
        try:
            reports = runtestprotocol(item, log=False, nextitem=nextitem)
        finally:
            self._holding_reports = False
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._call = self._allowed = None
        self._test = test = _Account()
        self._arguments = getattr(item, "funcargs", {})
        self._enter(test)
        yield
        self._allowed = _allowance(item)
        test.check.may_allow_leaks = self._allowed is not None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        if self._call and item.parent and not (nextitem and item.parent in nextitem.listchain()):
            # Finalizers run newest first, so this comes after the test's own and before any of wider scope.
            item.parent.addfinalizer(lambda: self._judge_test(item))
        yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "call":
            self._call = report
        if report.when == "teardown":
            self._judge_test(item)
            findings, self._findings = self._findings, None
            if findings and not findings.ok:
                has_limit = self._allowed is not None and findings.failing_leaks
                limit = f", and {_MARKER} allows {self._allowed:,}" if has_limit else ""
                self._blame(report, describe("The test", findings, limit))
            elif findings and findings.warnings:
                self._sections.append((_WARNINGS_SECTION, show(findings)))
            report.sections += self._sections
            self._sections.clear()
            self._arguments = {}
            current().leaving.clear()
        return report

    def _blame(self, teardown: pytest.TestReport, text: str) -> None:
        call = self._call
        if call is None or not call.passed:
            # It was cut short, which is reason enough for a leak. Its own outcome stands.
            (call or teardown).sections.append((_SECTION, text))
            return
        # If another plugin runs the protocol, the call's report has gone out already.
        report = call if self._holding_reports else teardown
        report.longrepr = f"{report.longreprtext}\n{text}" if report.failed else text
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            value = yield
        else:
            value = yield from self._set_up_wider(fixturedef, request)
        # pytest keeps a fixture's value until after its teardown, and that may be a view of a block that it frees.
        fixturedef.addfinalizer(lambda: current().leaving.append(value))
        return value

    def _set_up_wider(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        fixture = _Fixture(fixturedef, request)
        heirs = request.fixturenames

        def judge() -> None:
            completed = fixture in self._fixtures
            if completed:
                self._fixtures.remove(fixture)
            try:
                findings = self._judge(fixture, heirs)
                self._totals.add(findings)
            finally:
                fixture.check.close()
                # A value that the test does not have must not live on here.
                if self._arguments.get(fixturedef.argname) is not fixture.value:
                    current().leaving[:] = [each for each in current().leaving if each is not fixture.value]
            # With no test in progress, the session was cut short and there is no report to fail.
            if not completed or not (self._test or self._findings):
                return
            if not findings.ok:
                culprit = f"The {fixturedef.scope}-scoped fixture {fixturedef.argname!r}"
                pytest.fail(describe(culprit, findings), pytrace=False)
            if findings.warnings:
                self._sections.append((_WARNINGS_SECTION, show(findings)))

        # Finalizers run newest first, so these two enclose the fixture's own.
        fixturedef.addfinalizer(judge)
        self._enter(fixture)
        try:
            fixture.value = yield
            self._fixtures.append(fixture)
            return fixture.value
        finally:
            self._leave(fixture)
            fixturedef.addfinalizer(lambda: self._enter(fixture))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Under xdist, this is how the controller learns of a worker's warnings."""
        self._warnings += [
            (report.nodeid, text) for title, text in report.sections if title == _WARNINGS_SECTION
        ]

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._warnings:
            terminalreporter.section(_WARNINGS_SECTION, yellow=True)
        for nodeid, text in self._warnings:
            terminalreporter.line(f"{nodeid}\n{text}")

    def pytest_unconfigure(self) -> None:
        if self._test:  # The session was cut short.
            self._test.check.close()
