"""The pytest plugin with a baseline."""

import re
import sys

import pytest
from sources import program

pytestmark = pytest.mark.extended

SUITE = program("growing_suite.py")
NATIVE = """
import ctypes, mmap
page = mmap.mmap(-1, 1 << 16)
def test_native(): ctypes.CDLL(None).mlock(ctypes.byref(ctypes.c_char.from_buffer(page)), 4096)
"""
PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"


def edit(project, old, new):
    text = project.read("test_it.py")
    assert old in text
    project.write("test_it.py", text.replace(old, new))


def failed(result):
    return re.findall(r"^(?:FAILED|ERROR) test_it.py::(\w+)", result.stdout, re.M)


def test_only_new_and_grown_leaks_fail_their_tests(project):
    project.write("test_it.py", SUITE)
    assert project.run(*PYTEST, "--leakcheck-json=base.json").returncode == 1
    edit(project, "import pytest", "# A comment.\nimport pytest")
    gate = *PYTEST, "--leakcheck-baseline=base.json"
    result = project.run(*gate)
    assert (result.returncode, "0 new, 0 grown, 3 known, 0 shrunk, 0 gone" in result.stdout) == (0, True), (
        result.stdout
    )

    edit(project, "def test_clean():\n    pass", "def test_clean():\n    pin(1)")
    edit(project, "(shared):\n    pin(1)", "(shared):\n    pin(3)")
    result = project.run(*gate)
    assert failed(result) == ["test_old", "test_clean"]
    assert "Baseline: grown: was 4,096 bytes in 1 blocks, now 12,288" in result.stdout

    edit(project, "def test_clean():\n    pin(1)", "def test_clean():\n    pass")
    edit(project, "(shared):\n    pin(3)", "(shared):\n    pass")
    result = project.run(*gate)
    assert (result.returncode, result.stdout.count("Gone: ")) == (0, 1)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_cases_that_grow_together_fail_the_session(project, workers):
    project.write("test_it.py", SUITE.replace("test_old(shared)", "test_old()"))
    project.run(*PYTEST, "-n", workers, "--leakcheck-json=base.json")
    gate = *PYTEST, "-n", workers, "--leakcheck-baseline=base.json"
    assert project.run(*gate).returncode == 0
    edit(project, "(case):\n    pin(1)", "(case):\n    pin(3)")
    result = project.run(*gate)
    assert (result.returncode, failed(result)) == (1, [])
    assert "was 12,288 bytes in 3 blocks, now 36,864 bytes in 9 blocks" in result.stdout


def test_the_command_hands_its_baseline_to_the_plugin(project):
    project.write("test_it.py", SUITE + NATIVE)
    first = project.leakcheck("--json-file=base.json", *PYTEST, "--leakcheck")
    assert "test_native" in failed(first)
    gate = "--baseline=base.json", *PYTEST, "--leakcheck"
    result = project.leakcheck(*gate)
    assert result.returncode == 0, result.stdout + result.stderr
    edit(project, "(page)), 4096", "(page)), 8192")
    result = project.leakcheck(*gate)
    assert (result.returncode, failed(result)) == (1, ["test_native"])


def test_a_baseline_that_is_no_report_stops_pytest(project):
    project.write("test_it.py", SUITE)
    result = project.run(*PYTEST, "--leakcheck-baseline", "test_it.py")
    assert (result.returncode, "test_it.py: is not a leakcheck report" in result.stderr) == (4, True)


def test_an_empty_baseline_still_implies_the_check(project):
    project.write("test_it.py", SUITE)
    assert "test_old" in failed(project.run(*PYTEST, "--leakcheck-baseline="))
