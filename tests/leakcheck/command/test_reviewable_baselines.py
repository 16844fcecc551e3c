"""--write-baseline, ranks, and what the first release stored."""

import json
import shutil
import sys

import pytest
from watched import LOOPBACK, built, mpi_launcher_and_program

from support import RELEASED, compile_c

pytestmark = pytest.mark.extended

STORED = RELEASED / "gate-0.2.0"
DEFINITE = "--errors-for-leak-kinds=definite"
SUITE = """
    import leakcheck
    def pin(address): leakcheck.track(address, 4096, "x")
    def test_one(): pin(1)
    def test_two(): pin(2)
"""


@pytest.fixture
def pins(project):
    return compile_c(shutil.copy(STORED / "pins.c", project.path), project.path / "pins")


def ranks(*pages):
    return "sh", "-c", "".join(f"RANK={rank} ./pins {count}; " for rank, count in enumerate(pages)) + "true"


def test_the_same_leaks_give_the_same_few_lines(project, pins):
    project.leakcheck("--write-baseline=first.json", "--report-dir=reports", pins, 2)
    project.leakcheck("--write-baseline=merged.json", "--merge", "reports")
    project.write("pins.c", f"/* A new line. */\n{project.read('pins.c')}")
    compile_c(project.path / "pins.c", pins)
    project.leakcheck("--write-baseline=ranks.json", *ranks(2, 2, 2))
    text = project.read("first.json")
    assert text == project.read("merged.json") == project.read("ranks.json")
    assert text.count("\n") == 6 and '["load", "pins.c", ' in text
    results = [project.leakcheck("-q", "--baseline=first.json", pins, pages) for pages in (2, 1, 3)]
    assert [result.returncode for result in results] == [0, 0, 23] and results[0].stderr == ""
    assert (
        "Gone: definitely lost at load (pins.c)" in project.leakcheck("--baseline=first.json", "true").stderr
    )


@pytest.mark.parametrize("option", ["--write-baseline", "--json-file"])
def test_more_ranks_are_no_growth_but_more_in_one_rank_is(project, pins, option):
    project.leakcheck(f"{option}=base.json", *ranks(1, 3))
    assert project.leakcheck("--baseline=base.json", "--report-dir=more", *ranks(1, 3, 3, 3)).returncode == 0
    assert project.leakcheck("--baseline=base.json", "--merge", "more").returncode == 0
    assert project.leakcheck("--baseline=base.json", *ranks(1, 4, 1)).returncode == 23
    project.leakcheck("--report-dir=more", *ranks(1, 3))  # A second job leaks as well.
    assert project.leakcheck("--baseline=base.json", "--merge", "more").returncode == 23


@pytest.mark.parametrize("options", [(), (DEFINITE,)])
def test_what_the_first_release_wrote_still_holds(project, pins, options):
    def status(*arguments):
        return project.leakcheck(*options, *arguments).returncode

    assert [status(f"--baseline={STORED / 'baseline.json'}", pins, pages) for pages in (2, 3)] == [0, 23]
    assert [status(f"--suppressions={STORED / 'generated.supp'}", pins, 2), status(pins, 2)] == [0, 23]
    two_ranks = f"--baseline={STORED / 'two-ranks.json'}"
    assert [status(two_ranks, *ranks(*pages)) for pages in ((3, 1), (2, 2, 2), (4, 1))] == [0, 0, 23]


def test_a_missing_addr2line_is_an_error_of_the_run(project, pins):
    project.leakcheck("--write-baseline=base.json", pins, 1)
    before = project.read("base.json")
    result = project.leakcheck("--baseline=base.json", pins, 1, env={"PATH": "/nonexistent"})
    assert (result.returncode, "addr2line (from binutils) is not on PATH" in result.stderr) == (23, True)
    assert "0 new, 0 grown, 0 known, 0 shrunk, 0 gone" in result.stderr
    result = project.leakcheck("--write-baseline=base.json", pins, 1, env={"PATH": "/nonexistent"})
    assert (result.returncode, project.read("base.json")) == (2, before)


def test_the_plugin_writes_one_and_a_line_is_one_alert_however_many_tests_reach_it(project):
    project.write("test_it.py", SUITE)
    pytest_ = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"
    assert (
        project.run(*pytest_, "--leakcheck-write-baseline=b.json", "--leakcheck-json=a.json").returncode == 1
    )
    assert project.run(*pytest_, "--leakcheck-baseline=b.json").returncode == 0
    result = project.leakcheck("--annotate=github", "--sarif-file=a.sarif", "--merge", "a.json")
    assert result.stdout.count("::error") == 1 and "line=2," in result.stdout
    assert "8,192 bytes in 2 blocks" in result.stdout
    assert len(json.loads(project.read("a.sarif"))["runs"][0]["results"]) == 1


def mpi_job(count, *arguments):
    launcher, program = mpi_launcher_and_program("openmpi", "leaky_window.c")
    return launcher, "-n", count, program, *arguments


def test_an_mpi_job_may_gain_a_rank(project):
    project.leakcheck("--write-baseline=base.json", *mpi_job(2, 1), env=LOOPBACK)
    result = project.leakcheck("--baseline=base.json", *mpi_job(3, 1), env=LOOPBACK)
    assert (result.returncode, "1 known" in result.stderr) == (0, True)


def test_a_leaked_dynamic_window_is_not_called_zero_bytes(project):
    result = project.leakcheck("-q", "--json-file=a.json", *mpi_job(2, "dynamic"), env=LOOPBACK)
    assert "2 windows with no memory attached are definitely lost" in result.stderr
    assert "0 bytes" not in result.stderr
    for_ctest = project.leakcheck("--log-fd=1", "--merge", "a.json").stdout
    assert "0 bytes in 2 blocks are definitely lost in loss record 1 of 1" in for_ctest


@pytest.mark.parametrize(
    ("tools", "frames", "status"),
    [
        ("Memcheck", "...\nobj:*/libmpi.so*", 23),
        ("Memcheck", "fun:MPI_Alloc_mem\nobj:*", 23),
        ("Memcheck", "fun:MPI_Alloc_mem\n...\nfun:main", 0),
        ("Memcheck", "...\nsrc:over_middleware.c", 0),
        ("Memcheck,Leakcheck", "...\nobj:*/libmpi.so*", 0),
    ],
)
def test_an_entry_for_the_heap_must_name_a_frame_of_the_programs_own(project, tools, frames, status):
    library = built("middleware.c", "-shared", "-fPIC", name="libmpi.so.40")
    project.write("a.supp", f"{{\nnoise\n{tools}:Leak\n{frames}\n}}\n")
    result = project.leakcheck(
        "-q", "--suppressions=a.supp", built("over_middleware.c", str(library)), "leak"
    )
    assert (result.returncode, result.stderr.count("change its tool to Memcheck,Leakcheck")) == (
        status,
        bool(status),
    )
