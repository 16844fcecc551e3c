"""Large runs. These count work and bytes; benchmarks/leak_report.py has the times."""

import json
import os
import resource
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leakcheck._analysis.findings import Leak
from leakcheck._command import run_folder, suppressions
from leakcheck._command.suppression_index import SuppressionIndex
from leakcheck._ledger.stacks import Frame
from support import RELEASED, run_python

pytestmark = pytest.mark.extended

VARIED = Path(__file__).parents[1] / "programs" / "varied_stacks.py"


def entries(*frame_lines):
    return suppressions.parse("".join(f"{{\nx\nLeakcheck:Leak\n{lines}\n}}\n" for lines in frame_lines), "s")


@pytest.mark.parametrize("line", ["fun:load_{}", "fun:*_{}", "src:a.py:{}"])
def test_a_leak_is_tried_against_few_of_many_suppressions(monkeypatch, line):
    index = SuppressionIndex(entries(*(f"fun:mlock\n...\n{line.format(number)}" for number in range(2000))))
    tried = []
    matches = suppressions.Suppression.matches
    monkeypatch.setattr(suppressions.Suppression, "matches", lambda *both: tried.append(1) or matches(*both))
    leak = Leak("possible", 1, 1, (Frame("mlock"), Frame("load_1999", "/b/a.py", 1999)))
    assert index.first_match(leak) is index.entries[1999]
    assert len(tried) < 30


NAMES = st.text("ab/", min_size=1, max_size=7)
LINES = st.builds(
    str.format,
    st.sampled_from(["fun:{}", "obj:{}", "src:{}", "src:{}:1"]),
    st.text("aab/*?", min_size=1, max_size=7),
)


@settings(max_examples=200)
@given(
    st.data(), st.lists(LINES, max_size=6), st.builds(Frame, NAMES, NAMES, st.just(1), NAMES, mangled=NAMES)
)
def test_the_index_finds_what_trying_each_entry_finds(data, lines, frame):
    fitting = [f"fun:{frame.mangled}", f"obj:{frame.library}", f"src:*{frame.file[1:]}:1", "src:ab"]
    fitting.append(f"src:{os.path.basename(frame.file) or '*'}")
    parsed = entries(*lines, data.draw(st.sampled_from(fitting)))
    leak = Leak("possible", 1, 1, (frame,))
    assert SuppressionIndex(parsed).first_match(leak) is next((e for e in parsed if e.matches(leak)), None)


def test_many_processes_take_little_disk_and_few_listings(tmp_path, monkeypatch):
    (tmp_path / "intact").touch()
    source = """
        import os, leakcheck
        for _ in range(50):
            if not os.fork():
                leakcheck.track(1, 1, "x"); leakcheck.untrack(1); os._exit(0)
            os.wait()
    """
    run_python(source, env={"LEAKCHECK_RUN": str(tmp_path)})
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 50 * 3 * resource.getpagesize()
    listings = []
    for real in (os.listdir, os.scandir):
        monkeypatch.setattr(os, real.__name__, lambda path, real=real: listings.append(path) or real(path))
    parts, errors = run_folder.read(tmp_path, "warn", {})
    assert (len(parts), errors, len(listings) < 5) == (50, [], True)


@pytest.mark.parametrize("ending", ["exits", "killed"])
def test_stacks_are_forgotten_but_for_those_still_needed(project, ending):
    result = project.leakcheck("--num-callers=16", "--json-file=a.json", VARIED, ending)
    assert int(result.stdout) < 4000, result.stderr  # Of more than 24,000.
    report = json.loads(project.read("a.json"))
    (leak,), (error,) = report["leaks"], report["errors"]
    assert [frame["function"] for frame in leak["stack"]] == ["leak", *["descend"] * 4, "main", "<module>"]
    # The block was freed long ago, so only the innermost frames of its stacks are left.
    assert [[frame["function"] for frame in each["stack"]] for each in error["related"]] == [["balanced"]] * 2


def test_a_report_too_large_for_memory_gives_status_2(project):
    report = json.loads((RELEASED / "report-v1.json").read_text())
    project.write("a.json", json.dumps(report | {"padding": [[]] * 4_000_000}))
    limit = partial(resource.setrlimit, resource.RLIMIT_AS, (150 << 20, 150 << 20))
    result = project.leakcheck("--merge", "a.json", preexec_fn=limit)
    assert (result.returncode, result.stderr.count("\n"), "out of memory" in result.stderr) == (2, 1, True)
