"""The scenarios that ship, on the simulated transport and on real pins."""

import os
import shutil

import pytest

from mpool._tools.scenario.parse.language import FORMS, OPTIONS
from mpool._tools.scenario.parse.parser import parse
from mpool._tools.scenario.run.player import HANDLERS
from support import ROOT, TESTS, run

SCENARIOS = ROOT / "scenarios"
NAMES = sorted(str(path.relative_to(SCENARIOS).with_suffix("")) for path in SCENARIOS.rglob("*.scn"))
SAMPLE = TESTS / "mpool/tools/samples/every-step.scn"
DEMO = [SCENARIOS / "teardown/orphaned-pool.scn", SCENARIOS / "teardown/no-ports.scn"]


@pytest.fixture(scope="module", params=["none", "uring", pytest.param("mlock", marks=pytest.mark.slow)])
def replayed(request, shared_mpool):
    return request.param, shared_mpool.replay(SCENARIOS, f"--backend={request.param}")


@pytest.mark.parametrize("name", NAMES)
def test_scenario(replayed, name):
    backend, cases = replayed
    case = cases[str(SCENARIOS / name)]
    if case.verdict == "skipped" and backend != "mlock":
        pytest.skip(case.text)
    assert case.verdict == "passed" or "mlock keeps none" in case.text, case.text


def test_each_is_listed_with_what_it_is_about(mpool):
    rows = [line.split(None, 1) for line in mpool("replay", "--list").stdout.splitlines()]
    assert sorted(name.removesuffix(".scn") for name, _ in rows) == NAMES
    assert len(rows) >= 40
    assert all(len(about) > 20 for _, about in rows)


def test_they_are_replayed_by_name(mpool):
    assert mpool("replay", "--shipped", "teardown/no-ports", "overlap").stdout.endswith("\n4 passed\n")
    typo = mpool("replay", "--shipped", "teardown/no-port")
    assert (typo.returncode, "Did you mean 'teardown/no-ports'?" in typo.stderr) == (2, True)


def test_the_demo_prints_its_report_under_a_small_memlock_limit(mpool):
    limited = ["prlimit", "--memlock=8388608"] if shutil.which("prlimit") else []
    if os.geteuid() == 0 and shutil.which("setpriv"):
        limited += ["setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"]
    result = run([*limited, "mpool", "replay", "--backend", "auto", *DEMO])
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1,048,576 bytes in 1 blocks are definitely lost" in result.stdout
    assert "alloc (orphaned-pool.scn:7)" in result.stdout
    assert "2 passed, pinning through" in result.stdout


def test_over_io_uring_a_stale_key_really_sends_the_old_bytes(mpool):
    text = (SCENARIOS / "stale/manual-cache.scn").read_text().replace("expect error stale", "")
    case = mpool.replay(mpool.write("s.scn", text), "--backend=uring")["s"]
    assert "the device sent 0xaa where the memory of h holds 0xbb" in case.text


def test_an_idle_region_that_outlives_its_array_is_caught_on_a_device_that_goes_by_address(mpool):
    text = """
        transport cuda by-address=yes
        map m 64KiB
        object a m 8KiB
        register h a cache={}
        release h
        destroy a
        use m 4KiB
        register h m cache={}
        release h
        remap m
        use m 4KiB
    """
    files = [mpool.write(f"{mode}.scn", text.format(mode, mode)) for mode in ("owner", "manual")]
    cases = mpool.replay(*files)
    assert cases["owner"].verdict == "passed", cases["owner"].text
    assert "manual.scn:11" in cases["manual"].text and "is stale, since its memory" in cases["manual"].text


def test_the_sample_uses_the_whole_language():
    def walk(steps):
        for step in steps:
            yield step
            yield from walk(step.body)

    steps = list(walk(parse(SAMPLE.read_text().splitlines())))
    assert {step.name for step in steps} == FORMS.keys() - {"end"} == HANDLERS.keys()
    # A native library's options, and an error's status, are in scenarios of their own.
    assert OPTIONS.keys() - {option for step in steps for option in step.options} == {"options", "status"}
    for name, form in FORMS.items():
        used = {option for step in steps if step.name == name for option in step.options}
        assert form.own_options.keys() <= used


def test_the_sample_still_replays(mpool):
    (case,) = mpool.replay(SAMPLE).values()
    if case.verdict == "skipped":
        pytest.skip(case.text)
    assert case.verdict == "passed", case.text
