"""Ranks, report folders and merging."""

import json
import os
import shutil
import sys

import pytest

from leakcheck._command.main import main
from support import run

RANK = """
import os, leakcheck
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
leakcheck.track(1, 1000, "staging")
if rank not in (1, 2):
    leakcheck.untrack(1)
"""
HOST = os.uname().nodename


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "rank.py").write_text(RANK)
    for rank in range(4):
        command = [sys.executable, "-m", "leakcheck", "--report-dir=reports", "--error-exitcode=0", "rank.py"]
        assert run(command, cwd=folder, env={"OMPI_COMM_WORLD_RANK": str(rank)}).returncode == 0
    return folder / "reports"


@pytest.fixture
def merge(four_ranks, tmp_path, monkeypatch, capsys):
    shutil.copytree(four_ranks, tmp_path / "reports")
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(["--merge", *map(str, arguments)]), capsys.readouterr().err)


def test_identical_stacks_are_one_record_that_names_ranks_and_hosts(merge):
    status, report = merge("reports", "--expect-reports=4")
    assert status == 23
    assert "2,000 bytes in 2 blocks are possibly lost in loss record 1 of 1" in report
    assert f"Seen in: rank 1 on {HOST} (pid " in report
    assert f"), rank 2 on {HOST} (pid " in report
    assert "rank 0" not in report


def test_a_merge_is_a_gate_with_options_of_its_own(merge, tmp_path):
    assert merge("reports", "--errors-for-leak-kinds=definite")[0] == 0
    (tmp_path / "a.supp").write_text("{\nknown\nLeakcheck:Leak\nsrc:rank.py:4\n}\n")
    assert merge("reports", "--suppressions=a.supp", "--json-file=merged.json")[0] == 0
    assert merge("merged.json")[0] == 0
    assert merge("merged.json", "--max-pinned-bytes=999")[0] == 23


def test_a_missing_rank_fails_and_a_stale_report_cannot_stand_in(merge, tmp_path):
    lenient = ["reports", "--errors-for-leak-kinds=none"]
    assert merge(*lenient, "--expect-reports=4")[0] == 0
    (path,) = tmp_path.glob("reports/*rank3*")
    stale = json.loads(path.read_text())
    stale["runs"][0]["program"]["rank"] = 0
    path.write_text(json.dumps(stale))
    status, report = merge(*lenient, "--expect-reports=4")
    assert (status, "there is none from rank 3" in report) == (23, True)
    stale["runs"][0]["program"]["rank"] = None
    path.write_text(json.dumps(stale))
    status, report = merge(*lenient, "--expect-reports=5")
    assert (status, "Expected 5 reports (--expect-reports), and found 4" in report) == (23, True)


def test_copies_and_an_earlier_merge_count_once(merge, tmp_path):
    merge("reports", "--json-file=reports/merged.json")
    shutil.copytree(tmp_path / "reports", tmp_path / "reports/copy")
    assert "in use at exit: 2,000 bytes in 2 blocks" in merge("reports", *tmp_path.glob("reports/*rank1*"))[1]


def test_nothing_to_merge_fails_and_a_bad_file_is_named(merge, tmp_path):
    (tmp_path / "empty").mkdir()
    assert merge("empty")[0] == 23
    assert merge("absent") == (2, "leakcheck: absent: cannot be read: No such file or directory\n")
    (tmp_path / "reports/half.json").write_text('{"format": "leakcheck-report", "ver')
    status, message = merge("reports")
    assert status == 2
    assert message.startswith("leakcheck: reports/half.json: is not a leakcheck report")


def test_a_merge_that_lacks_reports_does_not_say_that_no_leak_is_possible(project):
    (project.path / "empty").mkdir()
    printed = project.leakcheck("--merge", "empty").stderr
    assert "There are no reports to merge" in printed
    assert "No leak of registered memory" not in printed


def test_a_merge_names_the_command_of_a_run_that_failed(project):
    project.leakcheck("--report-dir=reports", "sh", "-c", "exit 3", "x" * 1000)
    printed = project.leakcheck("-q", "--merge", "reports").stderr
    assert "exited with status 3, so its report may lack leaks: sh -c exit 3 xxx" in printed
    assert "x" * 200 not in printed


def test_pytests_own_frames_are_kept_in_json_and_shown_only_when_verbose(project):
    project.write("test_a.py", "import leakcheck\ndef test_a():\n    leakcheck.track(1, 1000, 'staging')\n")
    run = project.leakcheck("--report-dir=reports", sys.executable, "-m", "pytest")
    merged = project.leakcheck("--merge", "reports", "--annotate=github")
    for printed in (run.stderr, merged.stderr, merged.stdout):
        assert "test_a (test_a.py:3)" in printed
        assert "pytest_pyfunc_call" not in printed
    assert "pytest_pyfunc_call" in project.leakcheck("-v", "--merge", "reports").stderr


def test_under_one_command_a_launchers_ranks_are_named(project):
    project.write("rank.py", RANK)
    launcher = 'for rank in 0 2; do OMPI_COMM_WORLD_RANK=$rank "$0" rank.py & done; wait'
    result = project.leakcheck("sh", "-c", launcher, sys.executable)
    assert result.returncode == 23
    assert f"Seen in: rank 2 on {HOST}" in result.stderr
    assert "rank 0" not in result.stderr


def test_a_folder_that_cannot_be_listed_is_refused_rather_than_skipped(merge, monkeypatch):
    # Root may read any folder, but nobody can list one whose path is too long.
    with monkeypatch.context() as patch:
        for name in ["reports", *["d" * 250] * 20]:
            os.makedirs(name, exist_ok=True)
            patch.chdir(name) if name == "reports" else os.chdir(name)
    status, report = merge("reports")
    assert status == 2 and "cannot be read: File name too long" in report
