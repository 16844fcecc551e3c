import os
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A background job, or nohup, starts with these ignored. Children would inherit that, and the tests send them.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)

# Many container images set this. It would hide output that a child loses on other machines, for want of a flush.
os.environ.pop("PYTHONUNBUFFERED", None)


def pytest_collection_modifyitems(items):
    """The tests that a tracer upsets still run under coverage.py, so that the lines that they reach count."""
    if os.environ.get("COVERAGE_RUN"):
        for item in items:
            if item.get_closest_marker("untraced"):
                item.add_marker(
                    pytest.mark.xfail(reason="coverage.py keeps objects alive and imports modules")
                )


def _is_excused(report):
    """TESTS_MAY_LACK names the packages that .ci/run does not install for this Python."""
    reason = report.longrepr[-1]
    return any(
        f"could not import {package!r}" in reason or f"{package} is not installed" in reason
        for package in os.environ.get("TESTS_MAY_LACK", "").split()
    )


def _fail_a_skip_in_ci(report):
    if (
        report.skipped
        and os.environ.get("CI")
        and not hasattr(report, "wasxfail")
        and not _is_excused(report)
    ):
        report.outcome = "failed"
        report.longrepr = f"CI installs everything, so a skip is a failure: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield))
