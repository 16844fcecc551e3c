"""The gate around real mpool programs, on real pinned memory."""

import json
import re
import signal
import sys

import pytest
from sources import program

import leakcheck
import mpool
from leakcheck._api import process_ledger
from support import run_python


def report(project):
    return json.loads(project.read("a.json"))


def leaks(project):
    found = report(project)["leaks"]
    return sorted((leak["kind"], leak["nbytes"], leak["stack"][0]["line"]) for leak in found)


def test_all_four_kinds_are_reported_once_at_their_lines(project):
    result = project.gate(
        program("four_kinds.py"),
        "--json-file=a.json",
        "--kernel-check=fail",
    )
    assert result.returncode == 23
    assert leaks(project) == [
        ("definite", 100, 8),
        ("definite", 2000, 9),
        ("definite", 5000, 12),
        ("indirect", 2000, 9),
        ("possible", 300, 10),
        ("reachable", 400, 11),
    ]
    assert report(project)["errors"] == []
    assert re.search(r"Held by: __main__\.cache\['w'\]$", result.stderr, re.M), result.stderr
    assert result.stderr.count("LEAK SUMMARY") == 1


def test_a_clean_program_passes_and_the_kernel_agrees_with_the_ledger(project):
    result = project.gate(
        program("pins_and_releases.py"),
        "-q",
        "--require-activity=yes",
        "--json-file=a.json",
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert report(project)["processes"][0]["peak_pinned_bytes"] >= 2 << 20


def test_a_double_free_that_the_program_swallows_fails_the_gate(project):
    result = project.gate("""
        import contextlib, mpool
        with mpool.Runtime() as rt:
            block = rt.alloc(64)
            block.free()
            with contextlib.suppress(mpool.InvalidFreeError):
                block.free()
    """)
    assert result.returncode == 23
    assert re.findall(r"at 0x0: <module> \(program.py:(\d)\)", result.stderr) == ["6", "4", "3"]


def test_a_crash_still_names_the_line(project):
    result = project.gate(
        """
        import ctypes, mpool, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        block = mpool.Runtime().alloc(4096)
        ctypes.string_at(0)
        """,
        "--json-file=a.json",
    )
    assert (result.returncode, leaks(project)) == (-signal.SIGSEGV, [("possible", 4096, 3)])
    assert report(project)["errors"] == []


def test_children_answer_for_their_own_runtimes_only(project):
    project.gate(
        program("leaking_children.py"),
        "--json-file=a.json",
        "--num-callers=1",
    )
    assert leaks(project) == [("definite", 321, 9)]
    assert len(report(project)["leaks"][0]["processes"]) == 3


def test_check_around_runtimes_that_finalize_inside_and_outside_it():
    result = run_python(program("checks_around_runtimes.py"))
    assert result.stdout == "None [('definite', 3, 3)] [('definite', 10, 3)] None\n", result.stderr


def test_the_plugin_around_runtimes_of_each_scope(project):
    project.write(
        "test_suite.py",
        program("runtime_suite.py"),
    )
    result = project.run(sys.executable, "-m", "pytest", "--leakcheck")
    assert re.findall(r"^FAILED \S+::(\w+)", result.stdout, re.M) == [
        "test_leaks_a_registration",
        "test_leaks_with_its_own",
    ]
    assert "2 failed, 3 passed in" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("use", "kind"), [("id", "definite"), ("kept.append", "reachable")])
def test_a_million_blocks_from_ten_sites_give_ten_records(project, use, kind):
    start = "import mpool\nrt = mpool.Runtime()\nkept = []\n"
    project.gate(start + f"for _ in range(100_000): {use}(rt.alloc(64))\n" * 10, "--json-file=a.json")
    assert leaks(project) == [(kind, 6_400_000, line) for line in range(4, 14)]


def test_a_check_reads_few_records_and_finds_a_leak_in_any_reused_slot():
    with mpool.Runtime("mlock") as rt:
        blocks = [rt.alloc(64) for _ in range(70_000)]
        ledger = process_ledger.current()
        for index in (0, 127, 128, 32_767, 32_768, 69_999):
            since = ledger.next_epoch()
            with pytest.raises(leakcheck.LeakError, match="leaked 65 bytes in 1 blocks"), leakcheck.check():
                blocks[index].free()
                blocks[index] = rt.alloc(65)
            runs = [run for table in ledger.tables for run in table.columns().touched_since(since)]
            assert sum(run.stop - run.start for run in runs) < len(blocks) / 50
        for block in blocks:
            block.free()
