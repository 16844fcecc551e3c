"""Suppression files: valgrind's format, on Python frames."""

import codecs
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import program

from leakcheck._analysis.findings import Error, Leak
from leakcheck._command import suppressions
from leakcheck._ledger.stacks import Frame
from leakcheck._support.input import InputError
from support import RELEASED, ROOT, need_program

SAMPLE = RELEASED / "suppressions.supp"
STACK = (
    Frame("Model.load_weights", "/src/model.py", 12),
    Frame("setup.<locals>.<listcomp>", "/src/pkg/setup[1].py", 7),
    Frame("<module>", "/src/train.py", 40),
)


def entry(*lines, kind="Leakcheck:Leak"):
    return "\n".join(["{", "name", kind, *lines, "}", ""])


def silenced_by(entries, found):
    return [each.name for each in entries if each.matches(found)]


def sample_verdicts(path):
    entries = suppressions.load((str(path),))
    findings = [
        Leak("reachable", 1, 1, STACK),
        Leak("definite", 1, 1, STACK),
        Leak("definite", 1, 1, (*STACK, Frame("f", "/lib/site-packages/vendor/x.py", 1))),
        Error("invalid-release", "", (Frame("f", "/src/test_a.py", 1),)),
        Error("invalid-write", "", (Frame("f", "/src/test_a.py", 1),)),
    ]
    return [silenced_by(entries, found) for found in findings]


SAMPLE_VERDICTS = [
    ["weights last as long as the process"],
    [],
    ["a vendored library"],
    ["freed twice on purpose"],
    [],
]
RESAVED = {
    "as stored": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "stray spaces": lambda text: text.replace("\n", " \t\n\n \xa0").replace(":", " : ").encode(),
    "no last newline": lambda text: text.strip().encode(),
    "Latin-1 comment": lambda text: b"# caf\xe9\n" + text.encode(),
}


@pytest.mark.parametrize("form", RESAVED)
def test_the_stored_sample_means_the_same_however_it_is_saved(tmp_path, form):
    (tmp_path / "a.supp").write_bytes(RESAVED[form](SAMPLE.read_text()))
    assert sample_verdicts(tmp_path / "a.supp") == SAMPLE_VERDICTS


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["fun:Model.load_weights"], True),
        (["fun:load_weights"], False),
        (["fun:<module>"], False),
        (["...", "fun:<module>"], True),
        (["fun:*", "...", "...", "fun:setup.*", "..."], True),
        (["fun:*"] * 4, False),
        (["fun:Model.load_weight?"], True),
        (["fun:[M]odel.load_weights"], False),
        (["src:model.py:12", "src:setup[1].py"], True),
        (["src:model.py:13"], False),
        (["src:/src/*.py:12"], True),
        (["obj:/src/model.py"], True),
        (["obj:model.py"], False),
        (["match-leak-kinds: possible", "fun:*"], False),
        (["match-leak-kinds: all", "fun:*"], True),
    ],
)
def test_matching(lines, expected):
    assert (
        bool(silenced_by(suppressions.parse(entry(*lines), "f"), Leak("definite", 1, 1, STACK))) == expected
    )


def test_many_wildcards_do_not_backtrack():
    entries = suppressions.parse(entry(*["...", f"fun:{'*a' * 30}"] * 30, "fun:never"), "f")
    assert not silenced_by(entries, Leak("definite", 1, 1, (Frame("a" * 100),) * 100))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name\n", 'f:1: expected "{"'),
        ("\n{\nname\nLeakcheck:Leak\nfun:f\n", "f:2: the file ends before"),
        ("{\nname\nHelgrind:Race\n{\n", "f:4: the entry that starts on line 1"),
        ("{\n}\n", "f:2: an entry needs a name"),
        ("{\nLeakcheck:Leak\nfun:f\n}\n", "f:3: expected a line such as"),
        (entry("fun:f", kind="Memcheck:Lake"), "f:3: unknown kind 'Lake'"),
        (entry("func:f"), 'f:4: expected "fun:"'),
        (entry("fun:"), 'f:4: "fun:" needs a pattern'),
        (entry("src:a.py:x"), "f:4: expected a line number"),
        (entry("match-leak-kinds: lost", "fun:f"), "f:4: match-leak-kinds must be"),
        (entry("..."), "f:5: an entry needs at least one frame"),
    ],
)
def test_a_malformed_file_gives_its_name_line_and_cause(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        suppressions.parse(text, "f")


def test_an_endless_file_is_refused():
    with pytest.raises(InputError, match="larger than the limit"):
        suppressions.load(("/dev/zero",))


def test_a_malformed_file_stops_the_command_before_the_program_runs(project):
    project.write("bad.supp", entry("func:f"))
    result = project.leakcheck("--suppressions=bad.supp", "echo", "ran")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("leakcheck: bad.supp:4: ")


_LINES = SAMPLE.read_text().splitlines()
_SCRAPS = st.sampled_from(
    ["{", "}", "...", "fun:", "src:", ":", "[", "*", "9" * 5000, "Memcheck:Param", *_LINES]
)
_LINE = st.lists(_SCRAPS | st.text(max_size=5), max_size=3).map("".join)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, len(_LINES)), st.integers(0, 1), _LINE), min_size=1, max_size=3))
def test_any_edit_of_a_file_gives_entries_or_a_clear_error(edits):
    lines = list(_LINES)
    for position, replaced, line in edits:
        lines[position : position + replaced] = [line]
    try:
        entries = suppressions.parse("\n".join(lines), "f")
    except InputError as error:
        assert re.fullmatch(r"f:[1-9]\d*: .{10,250}", str(error), re.S)
    else:
        assert len(silenced_by(entries, Leak("definite", 1, 1, STACK))) <= len(entries) <= 4


@given(st.lists(st.builds(Frame, st.text(), st.text(), st.integers(0, 1 << 31)), min_size=1, max_size=3))
def test_a_generated_entry_matches_whatever_the_names_are(frames):
    leak = Leak("possible", 1, 1, tuple(frames))
    assert silenced_by(suppressions.parse("\n".join(suppressions.generate(leak, None)), "f"), leak)


def shared(name):
    path = ROOT.parent / "shared/suppressions" / name
    return str(path) if path.exists() else pytest.skip(f"{path} is absent")


@pytest.mark.parametrize("name", ["openmpi-valgrind.supp", "ucx-valgrind.supp", "default.supp"])
def test_real_files_load_whole_and_hide_none_of_ours(name):
    if name == "default.supp":
        path = str(next(Path(need_program("valgrind")).parent.parent.glob("lib*/**/valgrind/default.supp")))
    else:
        path = shared(name)
    entries = suppressions.load((path,))
    assert len(entries) == len(re.findall(r"^\s*Memcheck:", Path(path).read_text(), re.M)) > 0
    assert not silenced_by(entries, Leak("definite", 1, 1, STACK))


def test_leaksanitizers_format_is_refused_by_name():
    with pytest.raises(InputError, match=r"ucx-lsan\.supp:1: this is LeakSanitizer's format"):
        suppressions.load((shared("ucx-lsan.supp"),))


def test_generated_entries_silence_exactly_their_findings(project):
    source = program("four_findings.py")
    generated = re.findall(
        r"^\{\n.*?^\}\n", project.gate(source, "--gen-suppressions=all").stderr, re.M | re.S
    )
    assert len(generated) == 4
    project.write("all.supp", "".join(generated) + entry("fun:long_gone"))
    result = project.gate(source, "-s", "--suppressions=all.supp")
    assert result.returncode == 0
    assert "suppressed: 321 bytes in 3 blocks" in result.stderr
    assert "0 errors from 0 contexts (suppressed: 4 from 4)" in result.stderr
    assert len(re.findall(r"-- used_suppression: +1 ", result.stderr)) == 4
    assert re.search(r"-- unused_suppression: name all.supp:\d+$", result.stderr, re.M)

    project.write("most.supp", "".join(generated[:1] + generated[2:]))
    result = project.gate(source + "make(4000)", "--suppressions=most.supp")
    assert result.returncode == 23
    assert "definitely lost: 4,001 bytes in 2 blocks" in result.stderr
