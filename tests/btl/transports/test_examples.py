import json
import os
import re
import sys

import pytest

from driven import LOOPBACK
from support import ROOT, need_program, run

pytestmark = pytest.mark.extended

RING = [sys.executable, ROOT / "examples/mpi_ring.py"]


@pytest.fixture
def mpirun(libfabric):
    if run([sys.executable, "-c", "import mpi4py"]).returncode:
        pytest.skip("mpi4py is not installed")
    return [need_program("mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", "4"]


def assert_all_received(job):
    pairs = re.findall(r"rank (\d) received 1048576 bytes from rank (\d)", job.stdout)
    assert sorted(pairs) == [("0", "3"), ("1", "0"), ("2", "1"), ("3", "2")], job.stdout + job.stderr


def assert_only_rank_2_is_blamed(result):
    report = result.stdout + result.stderr
    assert result.returncode == 23, report
    assert report.count("in loss record") == 1 and "1,048,576 bytes in 1 blocks" in report
    record = report[report.index("in loss record") : report.index("LEAK SUMMARY")]
    assert re.findall(r"rank (\d)", record) == ["2"] and os.uname().nodename in record, report
    assert "mpi_ring.py" in record


def test_four_ranks_report_apart_and_the_merge_names_the_one_that_leaks(mpirun, tmp_path):
    gate = ["leakcheck", "-q", "--error-exitcode=0", f"--report-dir={tmp_path}"]
    job = run([*mpirun, *gate, *RING, "--leak", "2"], env=LOOPBACK)
    assert_all_received(job)
    assert job.returncode == 0 and len([json.loads(path.read_text()) for path in tmp_path.iterdir()]) == 4
    assert_only_rank_2_is_blamed(run(["leakcheck", "--merge", "--expect-reports=4", tmp_path]))


@pytest.mark.slow
def test_one_leakcheck_around_mpirun_names_the_rank_that_leaks(mpirun):
    job = run(["leakcheck", *mpirun, *RING, "--leak", "2"], env=LOOPBACK)
    assert_all_received(job)
    assert_only_rank_2_is_blamed(job)


@pytest.mark.slow
def test_a_job_without_leaks_passes(mpirun):
    job = run(["leakcheck", "--require-activity=yes", *mpirun, *RING, "--provider", "shm"], env=LOOPBACK)
    assert_all_received(job)
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize("provider", ["tcp", pytest.param("shm", marks=pytest.mark.slow)])
def test_the_kv_pipeline_registers_each_layer_once_with_the_cache(libfabric, provider):
    example = [sys.executable, ROOT / "examples/kv_transfer.py", "--provider", provider, "--requests", "3"]
    result = run(["leakcheck", *example], env=LOOPBACK)
    assert result.returncode == 0, result.stderr
    figures = re.findall(
        r"cache=(\w+): 24 MiB arrived intact .* (\d+) registrations and (\d+) hits", result.stdout
    )
    assert figures == [("auto", "8", "16"), ("off", "24", "0")]


@pytest.mark.slow
def test_the_benchmark_runs(libfabric):
    result = run([sys.executable, ROOT / "benchmarks/fabric_transfers.py", "--rounds", "1"], env=LOOPBACK)
    assert result.returncode == 0 and len(re.findall(r"MiB.* ms.*x.*x", result.stdout)) == 4, result.stderr
