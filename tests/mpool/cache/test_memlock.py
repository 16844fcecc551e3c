"""RLIMIT_MEMLOCK and mlockall, with Linux's own counts as the oracle."""

import os

import pytest

from mpool._base.settings import _LOCAL_SIZE_VARIABLES, local_ranks
from support import MiB


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for variable in _LOCAL_SIZE_VARIABLES:
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def case(program, uring, monitor):
    return lambda name, **env: program("memlock_as_counted", name, env=env).stdout.splitlines()


def test_ranks_share_the_limit(case):
    words = [line.split() for line in case("idle_ranks", LOCAL_WORLD_SIZE="6")]
    assert [each[0] for each in words] == ["ok"] * 6 and sum(int(each[1]) for each in words) <= 2 * MiB


def test_ranks_that_know_of_no_others_are_told_who_holds_the_limit(case):
    refused = [line for line in case("idle_ranks") if not line.startswith("ok")]
    assert refused and all("other processes hold it" in line and "Release" not in line for line in refused)


def test_idle_regions_and_spare_chunks_have_one_budget(case):
    case("one_budget")


def test_a_huge_page_is_charged_whole(case):
    (line,) = case("huge_pages")
    if line == "no huge page":
        pytest.skip("Linux gave no transparent huge page")
    assert "RLIMIT_MEMLOCK is 8 MiB, Linux charges this process 8 MiB (by the whole huge page)" in line


@pytest.mark.parametrize(
    ("variable", "value", "ranks"),
    [
        ("OMPI_COMM_WORLD_LOCAL_SIZE", " 4 ", 4),
        ("SLURM_STEP_TASKS_PER_NODE", "4(x12),7,2", 7),
        *(("LOCAL_WORLD_SIZE", value, 1) for value in ("", "0", "-2", "many", "9" * 5000)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_launchers_local_size(monkeypatch, variable, value, ranks):
    monkeypatch.setenv(variable, value)
    assert local_ranks() == ranks


@pytest.mark.skipif(os.geteuid() != 0, reason="locking a whole Python needs CAP_IPC_LOCK")
def test_the_tables_stay_small_under_mlockall(program):
    result = program("under_mlockall")
    assert int(result.stdout) < 32 * MiB
