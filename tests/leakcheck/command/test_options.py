"""Options from the command line, the environment and pyproject.toml."""

import re

import pytest

from leakcheck._command import options
from leakcheck._command.main import main
from support import ROOT


@pytest.fixture
def load(project, monkeypatch):
    monkeypatch.delenv("LEAKCHECK_OPTS", raising=False)
    monkeypatch.chdir(project.path)
    return lambda *arguments: options.load(arguments, project.path / "sub")


def test_the_defaults_are_a_gates(load):
    loaded = load("program")
    assert (loaded.leak_check, loaded.error_exitcode, loaded.trace_children) == ("full", 23, True)
    assert len(loaded.show_leak_kinds) == len(loaded.errors_for_leak_kinds) == 4


def test_options_end_at_the_program(load):
    assert load("-q", "program", "-v", "--nonsense").operands == ("program", "-v", "--nonsense")
    assert load("--", "-odd").operands == ("-odd",)
    assert load("--merge", "a", "--expect-reports=2", "b").operands == ("a", "b")


def test_each_source_overrides_the_one_before(load, project, monkeypatch):
    project.write(
        "pyproject.toml",
        """
        [tool.leakcheck]
        error-exitcode = 1
        num_callers = 2
        max-pinned-bytes = "1.5 MiB"
        require-activity = true
        quiet = true
        errors-for-leak-kinds = ["definite", "indirect"]
        suppressions = ["ci/a.supp"]
        """,
    )
    monkeypatch.setenv("LEAKCHECK_OPTS", "--error-exitcode=3 --num-callers=4 '--suppressions=b c.supp'")
    loaded = load("--error-exitcode=5", "program")
    assert (loaded.error_exitcode, loaded.num_callers, loaded.max_pinned_bytes) == (5, 4, 3 << 19)
    assert (loaded.require_activity, loaded.verbosity) == (True, 0)
    assert loaded.errors_for_leak_kinds == {"definite", "indirect"}
    assert loaded.suppressions == (str(project.path / "ci/a.supp"), "b c.supp")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--leak-chek=full true", "Did you mean --leak-check?"),
        ("--tool=helgrind true", "must be memcheck"),
        ("--num-callers=0 true", "from 1 to 500"),
        ("--num-callers 8 true", "needs a value"),
        ("--error-exitcode=256 true", "from 0 to 255"),
        ("--show-leak-kinds=lost true", "some of definite,indirect"),
        ("--max-pinned-bytes=lots true", "such as 4096, 64KiB"),
        ("--xml=yes true", "needs --xml-file"),
        ("--log-file=%q{NOT_SET_ANYWHERE} true", "NOT_SET_ANYWHERE is not set"),
        ("--log-file=a%z true", "expected %p"),
        ("--log-file=. true", "it is a folder"),
        ("--json-file=/dev/null/a true", "/dev/null is not a folder"),
        ("--log-fd=999 true", "descriptor 999"),
        ("--suppressions=absent.supp true", "absent.supp: cannot be read"),
        ("--snapshot=1 true", "takes neither"),
        ("--snapshot=4194304", "neither a leakcheck"),
        ("--merge", "needs reports"),
        ("--expect-reports=2 true", "goes with --merge"),
        ("-q", "no program"),
    ],
)
def test_a_bad_option_is_named_with_status_2(load, capsys, arguments, message):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.leakcheck\n", "not valid TOML"),
        ("[tool]\nleakcheck = 3\n", "must be a table"),
        ("[tool.leakcheck]\nnum-callers = 'many'\n", "[tool.leakcheck]: --num-callers=many: must be"),
        ("[tool.leakcheck]\nmerge = true\n", "belongs on the command line"),
    ],
)
def test_a_bad_project_file_is_named(load, project, capsys, text, message):
    path = project.write("pyproject.toml", text)
    assert main(["true"]) == 2
    printed = capsys.readouterr().err
    assert str(path) in printed
    assert message in printed


def test_no_option_runs_into_its_help(load, capsys):
    assert main(["--help"]) == 0
    rows = re.findall(r"^  --.*", capsys.readouterr().out, re.M)
    assert rows and [row for row in rows if not re.fullmatch(r"  \S+|.{35} \S.*", row)] == []


def test_the_manual_lists_every_option_that_help_does(load, capsys):
    assert main(["--help"]) == 0
    in_help = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.M))
    assert len(in_help) > 30
    assert in_help <= set(re.findall(r"--[a-z-]+", (ROOT / "docs/reference/commands.md").read_text()))


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("4096.75", 4096),
        ("1.5 B", 1),
        ("4Ki", 4096),
        ("0.1GiB", 107374182),
        ("0x1000", 4096),
        ("4_096 bytes", 4096),
    ],
)
def test_sizes(tmp_path, text, nbytes):
    assert options.load([f"--max-pinned-bytes={text}"], tmp_path).max_pinned_bytes == nbytes


def test_valgrinds_older_switch_for_possible_leaks(load):
    assert "possible" not in load("--show-possibly-lost=no", "program").show_leak_kinds
    shown = load("--show-leak-kinds=definite", "--show-possibly-lost=yes", "program").show_leak_kinds
    assert shown == {"definite", "possible"}
