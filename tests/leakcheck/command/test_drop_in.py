"""What valgrind's users bring with them: stored options, harnesses, scripts and suppressions."""

import os
import re
import sys

import pytest

from leakcheck._command import options, suppressions
from support import compile_c, need_program

LEAKS = "import leakcheck; leakcheck.track(1, 100, 'x')"
CXX_LEAK = """
    #include <sys/mman.h>
    namespace io { char page[4096]; void pin(int size) { mlock(page, size); } }
    int main() { io::pin(4096); }
"""


@pytest.fixture
def load(project, monkeypatch):
    (project.path / "home").mkdir()
    monkeypatch.setenv("HOME", str(project.path / "home"))
    for name in ("LEAKCHECK_OPTS", "VALGRIND_OPTS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(project.path)
    return lambda *arguments: options.load(arguments, project.path)


def test_a_quiet_clean_run_writes_nothing(project):
    curls = "--tool=memcheck --quiet --leak-check=yes --num-callers=16 --track-origins=yes --log-file=log"
    result = project.leakcheck(*curls.split(), "true", env={"VALGRIND_OPTS": "--error-exitcode=0 --new"})
    assert (result.returncode, result.stdout, result.stderr, project.read("log")) == (0, "", "", "")


def test_valgrinds_stored_options_lie_beneath_ours(load, project, monkeypatch):
    project.write("a b.supp", "")
    project.write("home/.valgrindrc", "--num-callers=1 --error-exitcode=1\n--memcheck:leak-resolution=low\n")
    monkeypatch.setenv("VALGRIND_OPTS", "--num-callers=2 --error-exitcode=2 --suppressions='a b.supp'")
    project.write(
        ".valgrindrc", "--num-callers=3\n# --num-callers=9\n--tool=drd --new --massif:depth=3 -h stray"
    )
    monkeypatch.setenv("LEAKCHECK_OPTS", "--error-exitcode=4")
    loaded = load("true")
    assert (loaded.leak_resolution, loaded.num_callers, loaded.error_exitcode) == (2, 3, 4)
    assert (loaded.suppressions, loaded.help, loaded.notes) == (("a b.supp",), False, ())
    assert load("--command-line-only=yes", "true").num_callers == 12


def test_a_file_that_anyone_can_write_is_not_read(load, project):
    project.write(".valgrindrc", "--num-callers=3").chmod(0o666)
    loaded = load("true")
    assert (loaded.num_callers, "was not read" in loaded.notes[0]) == (12, True)


@pytest.mark.parametrize(
    "word",
    ["--error-exitcode=0", "--leak-check=summary", "--errors-for-leak-kinds=none", "--suppressions=gone"],
)
def test_a_stored_option_cannot_turn_the_gate_off(project, word):
    result = project.gate(LEAKS, "-q", env={"VALGRIND_OPTS": word})
    assert (result.returncode, f"Ignoring {word} from VALGRIND_OPTS" in result.stderr) == (23, True)


def test_every_option_of_the_installed_valgrind_is_accepted(load, project):
    listed = project.run(need_program("valgrind"), "--help-debug").stdout
    words = re.findall(r"^ {4}(--[a-z][a-z0-9-]+)(=?)", listed, re.M)
    assert len(words) > 100
    for name, equals in words:
        if name[2:] not in options._TABLE:
            load(f"{name}{equals}", "true")
    load("-d", "--show-error-list=all", "--modify-fds=high", "--max-guard-pages=1", "true")
    assert suppressions.parse("{\nx\nMemcheck:UnsafeZeroSize\nfun:realloc\n}", "a.supp")


def test_error_markers_enclose_each_finding(project):
    lines = project.gate(LEAKS, "-q", "--error-markers=BEGIN,END").stderr.splitlines()
    texts = [line.split(" ", 1)[1] for line in lines]
    assert (texts[0], texts[1][:9], texts[texts.index("END") - 1]) == ("BEGIN", "100 bytes", "")


def test_all_lists_the_suppressed_errors(project):
    project.write("a.supp", "{\nknown\nLeakcheck:Free\nfun:*\n}")
    source = "import leakcheck\ntry: leakcheck.untrack(1)\nexcept ValueError: pass"
    for value in ("yes", "all"):
        result = project.gate(source, "--suppressions=a.supp", f"--show-error-list={value}")
        assert (result.returncode, "Invalid free()" in result.stderr) == (0, value == "all")


@pytest.mark.parametrize(
    ("option", "status"),
    [
        ("--trace-children-skip=*/sed,*/helper", 0),
        ("--trace-children-skip-by-arg=leaks.py", 0),
        ("--trace-children-skip=*/sed", 23),
    ],
)
def test_a_skipped_child_is_left_out_with_what_it_starts(project, option, status):
    project.write("leaks.py", f"{LEAKS}; import time; time.sleep(0.2)")
    project.write("helper", f"#!/bin/sh\n{sys.executable} leaks.py; true").chmod(0o755)
    assert project.leakcheck(option, "sh", "-c", "./helper; true").returncode == status


def test_the_program_itself_is_never_skipped(project):
    assert project.gate(LEAKS, "--trace-children-skip=*").returncode == 23


def test_a_script_with_no_interpreter_line_runs_and_a_foreign_binary_does_not(project):
    project.write("script", 'echo "$1"; exit 3').chmod(0o755)
    for name in ("./script", "script"):
        result = project.leakcheck("-q", name, "a b", env={"PATH": f"{project.path}:{os.environ['PATH']}"})
        assert (result.returncode, result.stdout) == (3, "a b\n")
    project.write("binary", "MZ\0\0").chmod(0o755)
    assert project.leakcheck("./binary").returncode == 126


@pytest.fixture
def cxx_leak(project):
    program = project.path / "leak"
    assert (
        project.run(need_program("c++"), "-g", project.write("leak.cc", CXX_LEAK), "-o", program).returncode
        == 0
    )
    return program


@pytest.mark.parametrize(("name", "status"), [("_ZN2io3pinEi", 0), ("_ZN2io*", 0), ("_ZN2io3pinEl", 23)])
def test_a_suppression_with_a_mangled_name_matches_a_cxx_leak(project, cxx_leak, name, status):
    project.write("a.supp", f"{{\n x\n Memcheck:Leak\n ...\n fun:{name}\n fun:main\n}}\n")
    result = project.leakcheck("--suppressions=a.supp", cxx_leak)
    assert (result.returncode, "suppressed: 4,096 bytes" in result.stderr) == (status, not status)


def test_one_line_says_that_options_hid_a_native_leak(project, cxx_leak):
    hiding = "-q", "--errors-for-leak-kinds=reachable", "--show-leak-kinds=reachable"
    result = project.leakcheck(*hiding, cxx_leak)
    assert (result.returncode, result.stderr.count("hid a native leak of 4,096 bytes")) == (0, 1)
    assert "hid" not in project.leakcheck(*hiding[:2], cxx_leak).stderr
    assert project.gate(LEAKS, *hiding).stderr == ""


def test_ctest_counts_a_misuse_that_valgrind_has_no_phrase_for(project):
    source = "#include <sys/mman.h>\nchar page[64];\nint main(void) { munlock(page, 64); return 0; }\n"
    program = compile_c(project.write("misuse.c", source), project.path / "misuse")
    lists = "cmake_minimum_required(VERSION 3.13)\nproject(gate NONE)\ninclude(CTest)\n"
    project.write("CMakeLists.txt", f"{lists}add_test(NAME misuse COMMAND {program})")
    settings = [
        f"-DMEMORYCHECK_COMMAND={os.path.dirname(sys.executable)}/leakcheck",
        "-DMEMORYCHECK_TYPE=Valgrind",
        "-DMEMORYCHECK_COMMAND_OPTIONS=-q --fail-on-warnings=yes",
    ]
    assert project.run(need_program("cmake"), "-B", "build", *settings).returncode == 0
    assert "\nFIM - 1\n" in project.run("ctest", "--test-dir", "build", "-T", "memcheck").stdout
    # On standard error a person is reading, whom the phrase would mislead.
    printed = project.leakcheck(program).stderr
    assert "Invalid release" in printed and "Invalid free" not in printed
