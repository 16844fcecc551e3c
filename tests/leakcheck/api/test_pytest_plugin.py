"""`pytest --leakcheck`, in child processes."""

import re
import sys

import pytest
from sources import program

SUITE = program("leaky_suite.py")
LEAKING = {
    "test_leaks",
    "test_leaky_fixture",
    "test_leaks_into_a_wider_scope",
    "test_leaks_on_a_thread",
    "test_leaks_at_finalize",
    "test_beyond",
}


def run_pytest(project, *arguments):
    plugins = ["-p", "leakcheck._api.pytest_plugin", "-p", "xdist.plugin"]
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    return project.run(
        sys.executable, "-m", "pytest", *plugins, "--strict-markers", *arguments, env=environment
    )


def named(outcome, result):
    return set(re.findall(rf"^{outcome} \S+::(\w+)", result.stdout, re.M))


@pytest.mark.parametrize("workers", [[], ["-n2", "--dist=loadscope"]], ids=["alone", "xdist"])
def test_the_test_that_leaked_fails_and_no_other(project, workers):
    project.write("test_suite.py", SUITE)
    project.write(
        "pyproject.toml", '[tool.leakcheck]\nsuppressions = "known.supp"\n[tool.pytest.ini_options]'
    )
    project.write("known.supp", "{\nknown\nLeakcheck:Leak\n...\nfun:test_suppressed\n}")
    result = run_pytest(project, "--leakcheck", *workers)
    assert named("FAILED", result) == {*LEAKING, "test_fails_anyway"}, result.stdout
    assert named("ERROR", result) == {"test_last", "test_bad_marker"}
    assert "7 failed, 9 passed, 2 errors" in result.stdout
    assert "The class-scoped fixture 'leaky_class' leaked 540 bytes in 2 blocks" in result.stdout
    assert "The test leaked 1,234 bytes in 1 blocks" in result.stdout
    assert "by 0x0: test_leaks (test_suite.py:" in result.stdout
    assert "leaked 11 bytes in 1 blocks, and allow_leaks allows 10" in result.stdout
    assert "allow_leaks takes only max_bytes" in result.stdout
    assert "test_fails_anyway - AssertionError" in result.stdout


def test_under_another_plugins_protocol_a_leak_is_an_error_at_teardown(project):
    project.write("test_suite.py", SUITE)
    project.write(
        "conftest.py",
        """
        import pytest
        from _pytest import runner
        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_protocol(item, nextitem):
            return runner.pytest_runtest_protocol(item, nextitem)
        """,
    )
    assert named("ERROR", run_pytest(project, "--leakcheck", "-k", "test_beyond or within")) == {
        "test_beyond"
    }


def test_when_off_it_loads_no_gate_and_opens_no_ledger(project):
    project.write(
        "test_off.py",
        """
        import sys, pytest
        @pytest.mark.allow_leaks
        def test_off(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("leakcheck")
            assert "leakcheck._api.pytest_hooks" not in sys.modules
            assert not sys.modules["leakcheck._api.process_ledger"]._ledgers
        """,
    )
    result = project.run(sys.executable, "-m", "pytest", "--strict-markers", "-p", "no:mpool")
    assert result.returncode == 0, result.stdout
