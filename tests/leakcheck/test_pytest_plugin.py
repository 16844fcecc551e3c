"""`pytest --leakcheck`, in child processes."""

import re
import sys

import pytest

SUITE = """
    import itertools, threading, pytest, handmade, leakcheck

    addresses = itertools.count(1)

    def take(nbytes):
        leakcheck.track(address := next(addresses), nbytes, "buffer")
        return address

    @pytest.fixture
    def cleans_up():
        made = [take(1)]
        yield made
        for address in made:
            leakcheck.untrack(address)

    @pytest.fixture
    def leaky():
        take(2)

    @pytest.fixture(scope="module")
    def shared():
        address = take(3)
        yield
        leakcheck.untrack(address)

    @pytest.fixture(scope="module")
    def writer(shared):
        made = handmade.Writer()
        yield made
        made.finalize()

    @pytest.fixture(scope="class")
    def leaky_class(shared):
        take(40)
        yield
        take(500)

    def test_clean(cleans_up, shared): cleans_up.append(take(4))
    def test_leaks(): take(1234)
    def test_after_a_leak(shared): pass
    def test_leaky_fixture(leaky): pass
    def test_leaks_into_a_wider_scope(writer): writer.make(5)
    def test_asks_late(request): request.getfixturevalue("writer")
    def test_fails_anyway(): take(6); assert "own" == "reason"
    def test_suppressed(): take(7)

    def test_leaks_on_a_thread():
        thread = threading.Thread(target=take, args=(8,))
        thread.start()
        thread.join()

    def test_leaks_at_finalize():
        own = handmade.Writer()
        own.make(9)
        own.finalize()

    class TestWider:
        def test_first(self, leaky_class): pass
        def test_last(self, leaky_class): pass

    @pytest.mark.allow_leaks
    def test_allowed(): take(1 << 30)
    @pytest.mark.allow_leaks(max_bytes=10)
    def test_within(): take(10)
    @pytest.mark.allow_leaks(max_bytes=10)
    def test_beyond(): take(11)
    @pytest.mark.allow_leaks(bytes="many")
    def test_bad_marker(): pass
    def test_last_of_all(): pass
"""
LEAKING = {
    "test_leaks",
    "test_leaky_fixture",
    "test_leaks_into_a_wider_scope",
    "test_leaks_on_a_thread",
    "test_leaks_at_finalize",
    "test_beyond",
}


def run_pytest(project, *arguments):
    plugins = ["-p", "leakcheck._pytest_plugin", "-p", "xdist.plugin"]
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
            assert "leakcheck._pytest_gate" not in sys.modules
            assert not sys.modules["leakcheck._ledger"]._ledgers
        """,
    )
    result = project.run(sys.executable, "-m", "pytest", "--strict-markers", "-p", "no:mpool")
    assert result.returncode == 0, result.stdout
