"""`mpool explore`: what it covers, and that it finds and shrinks faults that are put into teardown."""

import math
import random
import re
import shutil
import sys

import pytest

from mpool._tools.scenario.parse.lint import Outline
from mpool._tools.scenario.parse.parser import parse
from mpool._tools.scenario.run.cases import Cases
from support import ROOT, TESTS, compile_c, run

pytestmark = pytest.mark.extended

BUSY = ROOT / "scenarios/teardown/every-order.scn"
BROKEN = [sys.executable, TESTS / "mpool/tools/helpers/broken_teardown.py"]


def cases_of(text):
    lines = text.split("; ")
    return Cases(list(parse(lines)), Outline(parse(lines)))


def test_the_teardown_is_the_run_of_steps_that_ends_the_file():
    cases = cases_of("alloc a 1k; free a; alloc b 1k; unload sim; expect clean; alloc late 1k; free b")
    assert cases.setup == ["tolerate", "transport sim devices=0:1", "alloc a 1k", "free a", "alloc b 1k"]
    assert cases.teardown == ("unload sim", "alloc late 1k", "free b", "finalize")


def test_each_order_comes_once_whether_listed_or_sampled():
    cases = cases_of("alloc a 1k; free a; trim; finalize; finalize")
    listed, sampled = list(cases.every_order()), list(cases.sampled_orders(random.Random(1)))
    assert len(set(listed)) == len(listed) == cases.count_orders() == math.factorial(4) // 2
    assert sorted(sampled) == sorted(listed)


def test_every_order_gets_a_fault_at_each_call(mpool):
    result = mpool("explore", "--shipped", "teardown/orphaned-pool")
    assert result.returncode == 0, result.stdout
    assert "every order: 2 orders of 2 teardown steps" in result.stdout
    # In both orders: no fault, two deregisters and three closes. In one, since they leave nothing to drop:
    # open, and two registers with two errors each.
    assert f"{2 * (1 + 2 + 3) + 1 + 4} runs (17 distinct)" in result.stdout


@pytest.mark.slow
def test_past_the_stated_size_it_samples_and_says_so(mpool):
    result = mpool("explore", BUSY, "--max-runs=100", "--seed=7", "--backend=auto")
    assert result.returncode == 0, result.stdout
    assert "a sample (seed 7): 4 of the 720 orders" in result.stdout


@pytest.mark.slow
def test_the_founding_layout_has_no_violation_in_ten_thousand_distinct_runs(mpool):
    result = mpool("explore", BUSY, timeout=600)
    assert result.returncode == 0, result.stdout
    assert "every order: 720 orders" in result.stdout
    assert int(re.search(r"\(([\d,]+) distinct", result.stdout)[1].replace(",", "")) >= 10_000


@pytest.mark.parametrize(
    ("fault", "says", "needs"),
    [
        ("skips_orphaned_pools", "close of hca1 with 1 live regions", "hca1:0"),
        ("unloads_before_closing", "unload before close", "transport"),
        ("unloads_after_a_failed_deregister", "was unloaded, though a region", "deregister EIO"),
        pytest.param("hides_failures", "no report says so", "EIO", marks=pytest.mark.slow),
        pytest.param(
            "crashes_on_a_pool_that_lost_its_module", "SIGSEGV", "close-module", marks=pytest.mark.slow
        ),
    ],
)
def test_a_broken_teardown_is_found_and_shrunk(mpool, fault, says, needs):
    # In this order the crash does not show, so the explorer has to find another.
    text = BUSY.read_text().replace(
        "close-module openib:hca0:1\nunload openib", "unload openib\nclose-module openib:hca0:1"
    )
    start = text.index("free a") if "crashes" in fault else 0
    mpool.write(
        "busy.scn", text.replace("free a\nrelease h\n", "").replace("unload tcp\n", "") if start else text
    )
    result = run([*BROKEN, fault, "explore", "busy.scn"], cwd=mpool.folder)
    assert (result.returncode, says in result.stdout) == (1, True), result.stdout + result.stderr
    smallest = (mpool.folder / "busy.failing.scn").read_text()
    assert len(list(parse(smallest.splitlines()))) <= 6
    assert needs in smallest
    again = run([*BROKEN, fault, "replay", "busy.failing.scn"], cwd=mpool.folder)
    assert (again.returncode, says in again.stdout) == (1, True)
    assert mpool("replay", "busy.failing.scn").returncode == 0


def test_the_failing_case_finds_its_library_from_another_folder(mpool, faulty_library):
    (mpool.folder / "my cases").mkdir()
    shutil.copy(faulty_library, mpool.folder / "my cases")
    mpool.write(
        "my cases/s.scn", "transport nic Backend=./faulty.so options=crashes-in-deregister\nalloc a 4k"
    )
    for options, written in ((), "s.failing.scn"), (("--output=out/small.scn",), "out/small.scn"):
        assert mpool("explore", "my cases/s.scn", *options).returncode == 1
        again = mpool("replay", written)
        assert (again.returncode, "SIGSEGV" in again.stdout) == (1, True), again.stderr


TWO_REGIONS = "set cache held\nmap a 4k\nmap b 4k\nregister x a\nregister y b\nrelease y\nrelease x"
# Its table is global, and it refuses to close with a region left, as a protection domain does.
TABLE = (TESTS / "mpool/programs/table_transports.py").read_text()


@pytest.mark.parametrize(
    ("transport", "says"),
    [("shifts_keys", "pop index out of range"), ("never_closes", "a close of sim failed")],
)
def test_a_call_that_fails_by_itself_is_a_violation_and_its_file_names_the_backend(mpool, transport, says):
    mpool.write("table.py", TABLE)
    result = mpool("explore", mpool.write("s.scn", TWO_REGIONS), f"--backend=table:{transport}")
    assert (result.returncode, says in result.stdout) == (1, True), result.stdout + result.stderr
    again = mpool("replay", "s.failing.scn")
    assert (again.returncode, says in again.stdout) == (1, True), again.stdout + again.stderr


def test_what_a_fault_leaves_in_a_transport_does_not_reach_the_next_run(mpool):
    mpool.write("table.py", TABLE)
    result = mpool("explore", mpool.write("s.scn", f"transport t backend=table:sound\n{TWO_REGIONS}"))
    assert (result.returncode, "simulated" in result.stdout) == (0, False), result.stdout + result.stderr


def test_a_pass_says_when_no_real_transport_took_part(mpool):
    assert "Every transport was simulated" in mpool("explore", mpool.write("s.scn", "init")).stdout


def test_a_library_from_the_command_line_is_written_into_the_failing_case(mpool):
    compile_c(ROOT / "examples/buggy_transport.c", mpool.folder / "nic.so", "-shared", "-fPIC")
    options = "--backend=./nic.so", "--output=out/small.scn"
    assert mpool("explore", mpool.write("s.scn", TWO_REGIONS), *options).returncode == 1
    again = mpool("replay", "out/small.scn")
    assert (again.returncode, "SIGSEGV" in again.stdout) == (1, True), again.stderr


def test_what_cannot_be_explored_is_refused_with_its_line(mpool):
    result = mpool("explore", mpool.write("s.scn", "init\nthread\ntrim\nend"))
    assert (result.returncode, "s.scn:2: `thread` cannot be explored" in result.stderr) == (2, True)
