"""The hooks of `pytest --leakcheck`. What is made is charged to the running test, or to a fixture of wider scope."""

from collections.abc import Generator
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from leakcheck._analysis.findings import Findings
from leakcheck._api.checks import Check
from leakcheck._command import options
from leakcheck._command.pass_or_fail import PassOrFail
from leakcheck._report.report import describe_failure
from leakcheck._report.text import Layout, render
from leakcheck._support.input import InputError

_MARKER = "allow_leaks"


def _leaked_bytes(findings: Findings) -> int:
    return sum(leak.nbytes for leak in findings.failing_leaks)


def _describe(culprit: str, findings: Findings, limit: str = "") -> str:
    return f"{culprit} {describe_failure(findings)}{limit}\n{render(findings, Layout(verbosity=0))}"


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


class LeakCheckHooks:
    def __init__(self, config: pytest.Config) -> None:
        try:
            self._rules = PassOrFail(options.load([], config.rootpath))
        except InputError as error:
            raise pytest.UsageError(f"leakcheck: {error}") from None
        self._checks: list[Check] = []  # The last is running, and the others are paused.
        self._test: Check | None = None
        self._call: pytest.TestReport | None = None
        self._allowed: float | None = None
        self._holding_reports = False

    def _enter(self, check: Check) -> None:
        if self._checks:
            self._checks[-1].pause()
        self._checks.append(check)
        check.resume()

    def _leave(self, check: Check) -> None:
        check.pause()
        self._checks.remove(check)
        if self._checks:
            self._checks[-1].resume()

    def _judge(self, check: Check) -> Findings:
        self._leave(check)
        return self._rules.apply(check.finish())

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
        self._test = Check()
        self._enter(self._test)
        yield
        self._allowed = _allowance(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "call":
            self._call = report
        if report.when == "teardown" and self._test:
            findings, self._test = self._judge(self._test), None
            allowed = None if findings.failing_errors else self._allowed  # The marker allows only leaks.
            if not findings.ok and (allowed is None or _leaked_bytes(findings) > allowed):
                limit = "" if allowed is None else f", and {_MARKER} allows {allowed:,}"
                self._blame(report, _describe("The test", findings, limit))
            elif findings.warnings:
                report.sections.append(("leakcheck", render(findings, Layout(verbosity=0))))
        return report

    def _blame(self, teardown: pytest.TestReport, text: str) -> None:
        call = self._call
        if call is None or not call.passed:
            # It was cut short, which is reason enough for a leak. Its own outcome stands.
            (call or teardown).sections.append(("leakcheck", text))
            return
        # If another plugin runs the protocol, the call's report has gone out already.
        report = call if self._holding_reports else teardown
        report.longrepr = f"{report.longreprtext}\n{text}" if report.failed else text
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        check = Check()

        def judge() -> None:
            findings = self._judge(check)
            # With no test in progress, the session was cut short and there is no report to fail.
            if not findings.ok and completed and self._test:
                culprit = f"The {fixturedef.scope}-scoped fixture {fixturedef.argname!r}"
                pytest.fail(_describe(culprit, findings), pytrace=False)

        # Finalizers run newest first, so these two enclose the fixture's own.
        completed = False
        fixturedef.addfinalizer(judge)
        self._enter(check)
        try:
            value = yield
            completed = True
            return value
        finally:
            self._leave(check)
            fixturedef.addfinalizer(lambda: self._enter(check))
