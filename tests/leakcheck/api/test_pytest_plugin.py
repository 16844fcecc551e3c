"""`pytest --leakcheck`, in child processes."""

import re
import sys

import pytest
from sources import program
from watched import Watched, line, mpi4py_launcher_and_environment

from support import PAGE

pytestmark = pytest.mark.extended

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


def outcomes(result):
    return named("FAILED", result), named("ERROR", result)


@pytest.mark.parametrize("order", ["", "items.reverse()", "items.append(items.pop(6))"])
def test_a_verdict_is_the_same_in_any_order(project, order):
    project.write("test_suite.py", program("ordered_suite.py"))
    project.write("conftest.py", f"def pytest_collection_modifyitems(items):\n    {order or 'pass'}")
    result = run_pytest(project, "--leakcheck")
    assert outcomes(result) == ({"test_keeps_in_a_global", "test_frees_twice", "test_tracks"}, set())
    assert "3 failed, 9 passed in" in result.stdout
    assert "The test leaked 1,000 bytes in 1 blocks" in result.stdout
    assert "The test caused 1 error\n" in result.stdout
    warnings = result.stdout.partition(" leakcheck warnings =")[2]
    assert re.findall(r"Concerns: (\S+)", warnings) == ["2,000"]
    assert re.search(
        r"::test_keeps_a_view\n.*A view outlives.*\n.*\n.*\n.*Held by: test_suite.KEPT\[", warnings
    )
    assert set(re.findall(r"(?:at|by) 0x0: .* \((\S+):", result.stdout)) == {"test_suite.py"}


def test_a_fixture_answers_for_what_it_was_left_and_never_freed(project):
    project.write("test_suite.py", program("ordered_suite.py").replace("in blocks:", "in blocks[1:]:"))
    result = run_pytest(project, "--leakcheck", "-k", "stores")
    assert "2 passed, 10 deselected, 1 error" in result.stdout
    assert "The module-scoped fixture 'store' leaked 100 bytes in 1 blocks" in result.stdout
    assert "by 0x0: test_stores (test_suite.py:" in result.stdout


def test_a_warning_reaches_the_xdist_controller_and_fails_on_request(project):
    project.write("test_suite.py", program("ordered_suite.py"))
    result = run_pytest(project, "--leakcheck", "-k", "view or arrays", "-n1")
    assert (result.returncode, result.stdout.count("A view outlives")) == (0, 1)
    project.write("pyproject.toml", "[tool.leakcheck]\nfail-on-warnings = true\n[tool.pytest.ini_options]")
    result = run_pytest(project, "--leakcheck", "-k", "view or arrays")
    assert outcomes(result) == ({"test_keeps_a_view"}, set())


def test_a_suppression_allows_a_misuse_and_may_name_pytests_frames(project):
    project.write("test_suite.py", program("ordered_suite.py"))
    project.write("pyproject.toml", '[tool.leakcheck]\nsuppressions = "s"\n[tool.pytest.ini_options]')
    project.write("s", "{\nx\nLeakcheck:Free\nfun:test_frees_twice\nfun:pytest_pyfunc_call\n}")
    assert run_pytest(project, "--leakcheck", "-k", "twice").returncode == 0


def test_a_fixtures_value_lives_no_longer_than_without_the_plugin(project):
    project.write(
        "test_suite.py",
        program("fixture_lifetime_suite.py"),
    )
    assert "2 passed" in run_pytest(project, "--leakcheck").stdout


def under_the_command(project, *arguments):
    launcher, env = mpi4py_launcher_and_environment("mpich")
    command = launcher, "-n", "1", sys.executable, "-m", "pytest", "--leakcheck", *arguments
    plugin = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "leakcheck._api.pytest_plugin"}
    project.write("test_suite.py", program("native_suite.py"))
    return Watched(*command, env=env | plugin, cwd=project.path)


def test_under_the_command_a_native_leak_fails_the_test_that_made_it(project):
    run = under_the_command(project)
    assert set(re.findall(r"^(?:FAILED|ERROR) \S+::(\w+)", run.output, re.M)) == {
        "test_leaks_mpi_memory",
        "test_leaks_a_lock",
        "test_unlocks_what_is_not_locked",
        "test_writes_after_free",
        "test_beyond_its_limit",
    }, run.output
    assert "5 failed, 3 passed in" in run.output
    assert "leakcheck warnings" not in run.output
    _, number = line(project.path / "test_suite.py", "leak")
    stack = rf"leaked 12,345 bytes.*\n.*\n.*MPI_Alloc_mem.*\n(.*\n)*?.*\(test_suite.py:{number}\)\n.*Made as"
    assert re.search(stack, run.output), run.output
    assert sorted(leak["nbytes"] for leak in run.leaks) == sorted([PAGE, 4321, 12345])


def test_the_command_honours_allow_leaks(project):
    run = under_the_command(project, "-k", "allowed or clean")
    run.assert_clean()
    assert f"test_allowed_of_each_sort leaked {PAGE + 4321:,} bytes, which allow_leaks allows" in run.text
