"""Which findings a baseline takes for the same, on plain records."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leakcheck._analysis.findings import FAILED_CHECKS, Error, Findings, Leak, Policy, Run
from leakcheck._command import baseline
from leakcheck._ledger.stacks import Frame
from leakcheck._report import json_report, text
from leakcheck._support.procfs import Process

MLOCK = Frame("mlock", library="/lib/libc.so.6")


def python(*functions, file="/old/a.py"):
    return tuple(Frame(function, file, 1) for function in functions)


def native(*functions):
    return (MLOCK, *(Frame(function, "/old/a.c", 1, "/old/a") for function in functions))


def leak(stack, blocks=1, kind="possible", size=100):
    return Leak(kind, size * blocks, blocks, stack)


def findings(records, **policy):
    leaks = tuple(found for found in records if isinstance(found, Leak))
    errors = tuple(found for found in records if isinstance(found, Error))
    return Findings(Process(1), leaks, errors, runs=(Run("id", Process(1), 0, 1),), policy=Policy(**policy))


@pytest.fixture
def compare(project, monkeypatch):
    monkeypatch.chdir(project.path)

    def compare(earlier, present, edit=lambda: None, depth=None, **policy):
        project.write("base.json", json_report.render(findings(earlier)))
        edit()
        return baseline.Baseline("base.json", depth).compare(findings(present, **policy))

    return compare


def states(result):
    return [found.baseline and found.baseline.state for found in result.records]


DEEP = [f"f{number}" for number in range(13)]
THREAD = python("Thread.run", file="/usr/lib/python3.11/threading.py")
SAME = {
    "a clone": (native("pin", "main"), native("pin.constprop.0.isra.0", "main")),
    "inlined C++": (
        native("void io::Pool<int>::pin<char>(unsigned long) const [clone .cold]"),
        native("pin<char>"),
    ),
    "a Rust hash": (native("io::pin::h0123456789abcdef"), native("io::pin::hfedcba9876543210")),
    "a tail call": (native("pin", "step", "main"), native("pin", "main")),
    "a tail call in a cut stack": (native(*DEEP[:11]), native(*DEEP[:3], *DEEP[4:12])),
    "a new caller between": (python("pin", "<module>"), python("pin", "main", "<module>")),
    "recursion": (python("walk", "walk", "<module>"), python("walk", "<module>")),
    "a comprehension": (python("f.<locals>.<listcomp>", "f"), python("f")),
    "another Python": (
        python("f") + THREAD,
        python("f") + python("go", file="/opt/lib/python3.14/threading.py"),
    ),
    "another library": tuple(
        python(name, file="/env/site-packages/lib/a.py") + python("f") for name in ("old_name", "new_name")
    ),
    "a stripped library's version": tuple(
        (MLOCK, *[Frame("???", library=f"/opt/libx.so.{number}", address=number)] * number)
        for number in (1, 2)
    ),
}
DIFFERENT = {
    "another function": (python("pin", "<module>"), python("map", "<module>")),
    "another caller of one helper": (python("pin", "a", "<module>"), python("pin", "b", "<module>")),
    "another script": (python("<module>"), python("<module>", file="/old/b.py")),
    "a caller of a Python function": (python("pin", "<module>"), python("<module>")),
    "another watched call": (native("main"), (MLOCK._replace(function="ibv_reg_mr"), *native("main")[1:])),
    "another far caller": (python(*DEEP[:8], "test_a"), python(*DEEP[:8], "test_b")),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", [*SAME, *DIFFERENT])
def test_identity(compare, name, order):
    earlier, present = (SAME | DIFFERENT)[name][::order]
    result = compare([leak(earlier)], [leak(present)])
    assert (states(result), len(result.comparison.improvements)) == (
        (["known"], 0) if name in SAME else (["new"], 1)
    )
    assert not compare([leak(earlier)], [leak(present, 2)]).ok


def test_files_of_one_name_differ_and_a_function_may_move_to_another_file(project, compare):
    a, b = (python("pin", file=str(project.write(f"{name}/util.py", f"pin_{name}()"))) for name in "ab")
    assert states(compare([leak(a)], [leak(b)])) == ["new"]
    assert states(compare([leak(a)], [leak(b)], lambda: project.write("b/util.py", "pin_a()"))) == ["known"]


def test_a_fix_on_one_line_does_not_hide_growth_on_another_but_a_line_may_be_edited(project, compare):
    file = str(project.write("a.py", "first()\nsecond()"))
    first, second = ((Frame("f", file, line),) for line in (1, 2))
    result = compare([leak(first), leak(second, 5)], [leak(first, 3)])
    assert (states(result), [each.earlier.blocks for each in result.comparison.improvements]) == (
        ["grown"],
        [5],
    )
    both = [leak(first), leak(second)]
    assert states(compare(both, both, lambda: project.write("a.py", "first()\nrenamed()"))) == [
        "known",
        "known",
    ]


def test_without_the_sources_the_blame_goes_by_the_figures(compare):
    at = [(Frame("f", "/old/a.py", line),) for line in range(9)]
    assert states(compare([leak(at[1])], [leak(at[4], size=7), leak(at[5])])) == ["new", "known"]
    assert states(compare([leak(at[1])], [leak(at[4]), leak(at[5])])) == ["grown", "grown"]


def test_more_bytes_or_more_blocks_is_growth(compare):
    old = leak(python("f"), 2)
    changed = old._replace(nbytes=201), old._replace(blocks=3), old._replace(blocks=1)
    assert [states(compare([old], [new])) for new in changed] == [["grown"], ["grown"], ["known"]]


def test_a_leaks_kind_matters_only_if_it_decides_the_gate(compare):
    earlier, present = ([leak(python("f"), kind=kind)] for kind in ("reachable", "definite"))
    assert compare(earlier, present).ok
    assert not compare(earlier, present, error_kinds=frozenset({"definite"})).ok


def test_only_the_frames_of_the_leak_resolution_count(compare):
    earlier, present = ([leak(python("pin", "step", caller))] for caller in "ab")
    assert (compare(earlier, present, depth=2).ok, compare(earlier, present).ok) == (True, False)


def test_what_was_suppressed_is_no_allowance(compare):
    old = leak(python("f"), 9)
    assert states(compare([old._replace(suppressed_by="x")], [old])) == ["new"]


def test_errors_count_by_times_whatever_their_addresses(compare):
    misuse = Error("invalid-free", "Invalid free of 0x10", python("f"), 2)
    failure = Error("teardown-failure", "uring:0 could not deregister 4 KiB at 0x7f00 in /old/libx.so")
    later = (
        misuse._replace(message="Invalid free of 0x20"),
        failure._replace(message=failure.message.replace("7f", "6e").replace("old", "new")),
    )
    assert compare([misuse, failure], later).ok
    worse = misuse._replace(count=3), failure._replace(message="Closing uring:0 failed")
    assert states(compare([misuse, failure], worse)) == ["grown", "new"]


@pytest.mark.parametrize("kind", FAILED_CHECKS)
def test_a_failed_check_is_never_excused(compare, kind):
    assert not compare([Error(kind, "x")], [Error(kind, "x")]).ok


def test_warnings_are_compared_too(compare):
    warning = Error("doubt", "Doubtful", python("f"), is_warning=True, nbytes=10, blocks=1)
    grown = warning._replace(nbytes=30)
    assert compare([warning], [warning._replace(count=3)], fail_on_warnings=True).ok
    assert compare([warning], [warning]).warnings == []
    assert not compare([warning], [grown], fail_on_warnings=True).ok
    result = compare([warning], [grown])
    assert (result.ok, "Baseline: grown: was 10 bytes" in text.render(result)) == (True, True)
    assert not compare([warning], [warning._replace(is_warning=False)]).ok


def test_one_tests_findings_are_compared_with_little_of_a_large_baseline(compare, monkeypatch):
    compare([leak(python("pin", f"test_{number}")) for number in range(2000)], [])
    sizes = []
    tally = baseline._Tally
    monkeypatch.setattr(baseline, "_Tally", lambda *sides: sizes.append(len(sides[0])) or tally(*sides))
    one = findings([leak(python("pin", "helper", "test_1999")), leak(python("pin", "test_new"))])
    assert states(baseline.Baseline("base.json").compare(one, is_whole=False)) == ["known", "new"]
    assert sizes[0] < 100


def test_a_long_list_of_what_went_is_cut_unless_verbose(compare):
    result = compare([leak(python(f"f{number}")) for number in range(60)], [])
    assert [text.render(result, text.Layout(level)).count("Gone: ") for level in (0, 2)] == [50, 60]


RECORDS = st.lists(
    st.builds(
        leak,
        st.lists(st.sampled_from("abcd"), max_size=4).map(lambda names: native(*names)),
        st.integers(1, 3),
    ),
    max_size=6,
)


@settings(max_examples=150)
@given(RECORDS, RECORDS)
def test_a_report_passes_against_itself_and_a_larger_total_never_does(compare, earlier, present):
    same = compare(earlier, earlier)
    assert (same.ok, same.comparison.improvements) == (True, ())
    result = compare(earlier, present)
    if result.ok:
        went = sum(each.earlier.blocks - each.present.blocks for each in result.comparison.improvements)
        assert went == sum(each.blocks for each in earlier) - sum(each.blocks for each in present) >= 0


@pytest.mark.parametrize("shape", ["{0} helper", "helper {0}", "helper main"])
def test_the_work_is_linear_even_if_nothing_matches_exactly(compare, monkeypatch, shape):
    tried = []
    is_part_of = baseline._is_part_of
    monkeypatch.setattr(baseline, "_is_part_of", lambda *keys: tried.append(1) or is_part_of(*keys))

    def leaks(name):
        return [leak(python(*shape.format(f"{name}{n}").split(), file=f"/{name}{n}.py")) for n in range(400)]

    assert states(compare(leaks("old"), leaks("new"))) == ["new"] * 400
    assert len(tried) <= 2 * 400 * baseline._MAX_CANDIDATES
