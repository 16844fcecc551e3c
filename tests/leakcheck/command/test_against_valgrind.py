"""Real valgrind, and the real readers of its output, as the oracle."""

import re
import sys
import warnings
from pathlib import Path

import pytest

from support import compile_c, need_program

pytestmark = pytest.mark.extended

HELPERS = Path(__file__).parents[1] / "helpers"
PYTHON_LEAKS = HELPERS / "same_leaks.py"
OUR_DEFAULTS = [
    "--leak-check=full",
    "--show-leak-kinds=all",
    "--errors-for-leak-kinds=all",
    "--error-exitcode=23",
]
COMPARED = re.compile(
    r"^==\d+== +(.* in loss record .*|(?:in use at exit|total heap usage|\w+ lost|still reachable|suppressed"
    r"|ERROR SUMMARY): .*)$",
    re.M,
)
SUPPRESSIONS = """
    {
       by function
       Memcheck:Leak
       fun:malloc
       ...
       fun:mid*
    }
    {
       the parent alone
       Memcheck:Leak
       match-leak-kinds: definite,possible
       ...
       fun:lose_a_parent
    }
"""


def slow(options):
    return pytest.param(options, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def c_leaks(tmp_path_factory):
    return compile_c(HELPERS / "same_leaks.c", tmp_path_factory.mktemp("c") / "leaks", "-O0")


@pytest.mark.parametrize(
    "options",
    [
        "",
        slow("--leak-resolution=low"),
        "--leak-check=yes --num-callers=8 --leak-resolution=med",
        slow("--leak-check=summary"),
        "--suppressions=a.supp",
        "--show-leak-kinds=definite,possible --errors-for-leak-kinds=definite --error-exitcode=3",
        slow("--leak-check=no"),
        slow("--num-callers=2"),
        slow("--num-callers=3"),
        slow("--errors-for-leak-kinds=none"),
        slow("--errors-for-leak-kinds=indirect"),
        slow("--show-reachable=no --errors-for-leak-kinds=possible"),
        slow("--show-leak-kinds=none --show-reachable=yes"),
        slow("--show-possibly-lost=no --errors-for-leak-kinds=reachable"),
        slow("--suppressions=a.supp --errors-for-leak-kinds=possible"),
        slow("--suppressions=a.supp --leak-check=summary"),
        slow("--error-exitcode=0"),
        slow("-q"),
    ],
)
def test_the_same_leaks_give_the_same_records_totals_and_status(project, c_leaks, options):
    project.write("a.supp", SUPPRESSIONS)
    theirs = project.run(need_program("valgrind"), *OUR_DEFAULTS, *options.split(), c_leaks)
    ours = project.leakcheck(*options.split(), PYTHON_LEAKS)
    assert (
        COMPARED.findall(ours.stderr.replace("total usage", "total heap usage"))
        == COMPARED.findall(theirs.stderr)
        != []
    )
    assert ours.returncode == theirs.returncode


def test_valgrind_skips_the_entries_that_we_generate(project, c_leaks):
    printed = project.leakcheck("--gen-suppressions=all", PYTHON_LEAKS).stderr
    project.write("ours.supp", re.sub(r"^==.*\n", "", printed, flags=re.M))
    assert "src:same_leaks.py" in project.read("ours.supp")
    assert project.run(need_program("valgrind"), "-q", "--suppressions=ours.supp", c_leaks).returncode == 0


def test_ctest_counts_our_leaks_and_fails(project):
    project.write("clean.py", "import leakcheck; leakcheck.track(1, 1, 'x'); leakcheck.untrack(1)")
    project.write(
        "CMakeLists.txt",
        f"""
        cmake_minimum_required(VERSION 3.13)
        project(gate NONE)
        include(CTest)
        add_test(NAME leaky COMMAND {sys.executable} {PYTHON_LEAKS})
        add_test(NAME clean COMMAND {sys.executable} ${{CMAKE_SOURCE_DIR}}/clean.py)
        """,
    )
    command = Path(sys.executable).with_name("leakcheck")
    settings = [f"-DMEMORYCHECK_COMMAND={command}", "-DMEMORYCHECK_TYPE=Valgrind"]
    assert project.run(need_program("cmake"), "-B", "build", *settings).returncode == 0
    result = project.run("ctest", "--test-dir", "build", "-T", "memcheck")
    assert result.returncode != 0
    assert "1 tests failed out of 2" in result.stdout
    # CTest's own sums: the four definite records, and the possible and the reachable one.
    assert re.search(r"^Memory Leak - 4\nPotential Memory Leak - 2$", result.stdout, re.M), result.stdout


def test_valgrindci_and_valparse_read_our_xml(project):
    import valparse
    from ValgrindCI.parse import ValgrindData

    source = PYTHON_LEAKS.read_text() + (
        "\nimport os\nhere = writer.ledger.site(__import__('sys')._getframe(), 1)\n"
        "writer.scope.error('invalid-free', 'Invalid free()', site=here, detail='Address 0x1', freed=here)\n"
        "writer.scope.failure('no stack')\nwriter.finalize()\nos.kill(os.getpid(), 9)\n"
    )
    project.gate(source, "--xml=yes", "--xml-file=a.xml", "--gen-suppressions=all")
    path = str(project.path / "a.xml")

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of its own code, on 3.12.
        parsed = valparse.Parser(path)
    assert (parsed.leakcount, parsed.errcount, len(parsed.suppressions)) == (7, 2, 8)
    assert parsed.totalBytesLeaked() == 3230 + (64 + 4096) + 4096 + 14 + 500
    assert len(parsed.leaksunique) == 4
    assert parsed.hasFatalSignal()
    assert all(len(error.stack) >= 2 for error in parsed.errs)

    data = ValgrindData()
    data.parse(path)
    assert data.get_num_errors() == 9
    assert (data.errors[-1].stack[0].get_path(None), data.errors[-1].stack[0].line) == (
        str(project.path / "program.py"),
        10,
    )
    command = ["valgrind-ci", "a.xml", f"--source-dir={project.path}"]
    assert "program.py" in project.run(*command, "--summary").stdout
    assert project.run(*command, "--abort-on-errors").returncode != 0
