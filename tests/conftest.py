import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
