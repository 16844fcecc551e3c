"""The command's options: one table, read from valgrind's stored options, pyproject.toml, LEAKCHECK_OPTS and the
command line, in that order.

This does not use argparse, because valgrind's rules differ: a value always follows `=`, the first other word starts the
program, and a later option overrides an earlier one, even of another name.
"""

import copy
import os
import re
import shlex
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from leakcheck._analysis.findings import LEAK_KINDS, Policy
from leakcheck._command import valgrind_options
from leakcheck._ledger.stacks import DEFAULT_CALLERS, MAX_CALLERS
from leakcheck._support.input import InputError, read_text
from leakcheck._support.sizes import parse_size

# The command puts its --handles here, for `pytest --leakcheck`.
HANDLES_VARIABLE = "LEAKCHECK_HANDLES"
_ALL_KINDS = frozenset(LEAK_KINDS)
_Value = TypeVar("_Value")
# Turns an option's text into the attribute's new value, given the old one.
_Parse = Callable[[str, Any], object]


def _one_of(choices: dict[str, Any]) -> _Parse:
    def parse(text: str, _: object) -> object:
        if text not in choices:
            raise ValueError(f"must be {' or '.join(choices)}")
        return choices[text]

    return parse


def _number(least: int, most: int) -> _Parse:
    def parse(text: str, _: object) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text) or not least <= int(text) <= most:
            raise ValueError(f"must be a whole number from {least} to {most}")
        return int(text)

    return parse


def parse_kinds(text: str, _: object = None) -> frozenset[str]:
    kinds = frozenset(kind.strip() for kind in text.split(","))
    if kinds in ({"all"}, {"none"}):
        return _ALL_KINDS if "all" in kinds else frozenset()
    if not kinds <= _ALL_KINDS:
        raise ValueError(f"must be all, none, or some of {','.join(LEAK_KINDS)}")
    return kinds


def _show_reachable(text: str, shown: frozenset[str]) -> frozenset[str]:
    return _ALL_KINDS if _yes_no(text, None) else shown - {"reachable"}


def _show_possibly_lost(text: str, shown: frozenset[str]) -> frozenset[str]:
    return shown | {"possible"} if _yes_no(text, None) else shown - {"possible"}


def _size(text: str, _: object) -> int:
    # Unlike other sizes, this takes a fraction with no unit, as a script's division may give, and drops it.
    whole_bytes = re.sub(r"^([0-9]+)\.[0-9]+ *[Bb]?$", r"\1", text)
    try:
        return parse_size(whole_bytes)
    except ValueError:
        raise ValueError("must be a size such as 4096, 64KiB, 8MiB or 1.5GiB") from None


def _path(text: str, _: object) -> str:
    if not text or "\0" in text:
        raise ValueError("must name a file")
    return text


def _patterns(text: str, _: object) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",")))


def _markers(text: str, _: object) -> tuple[str, str]:
    begin, _, end = text.partition(",")
    return begin, end


_yes_no = _one_of({"yes": True, "no": False})
_no_warn_fail = _one_of({"no": "no", "warn": "warn", "fail": "fail"})
_descriptor = _number(0, 1 << 20)


class _Option(Generic[_Value]):
    """An attribute of `Options`, and the option of that name. One that `sets` another attribute is only an option."""

    def __init__(self, default: _Value, value: str, parse: _Parse, help: str, sets: str = "") -> None:
        """`value` is as the help shows it, and is empty for an option that takes none."""
        self.default, self.value, self.parse, self.help, self.sets = default, value, parse, help, sets

    def __set_name__(self, owner: type, name: str) -> None:
        self.sets = self.sets or name
        _TABLE[name.replace("_", "-")] = self

    def __get__(self, options: object, owner: type) -> _Value:
        return self.default


_TABLE: dict[str, _Option[Any]] = {}
_Text, _Texts, _Number = _Option[str | None], _Option[tuple[str, ...]], _Option[int | None]
_Destination = _Option[str | int | None]


# fmt: off
class Options:
    tool = _Option("memcheck", "memcheck", _one_of({"memcheck": "memcheck"}), "the only tool")
    leak_check = _Option("full", "no|summary|full",
        _one_of({"no": "no", "summary": "summary", "yes": "full", "full": "full"}),
        "only with full are leaks listed, and errors [full]")
    show_leak_kinds = _Option(_ALL_KINDS, "KINDS", parse_kinds,
        "kinds to list, besides those that fail the gate [all]")
    errors_for_leak_kinds = _Option(_ALL_KINDS, "KINDS", parse_kinds, "kinds that fail the gate [all]")
    fail_on_warnings = _Option(False, "yes|no", _yes_no, "fail on what is legal but doubtful, too [no]")
    handles = _Option("warn", "no|warn|fail", _no_warn_fail, "when an MPI handle is never freed [warn]")
    show_reachable = _Option(None, "yes|no", _show_reachable,
        "list all kinds, or not reachable", "show_leak_kinds")
    show_possibly_lost = _Option(None, "yes|no", _show_possibly_lost, "list possible leaks", "show_leak_kinds")
    num_callers = _Option(DEFAULT_CALLERS, "N", _number(1, MAX_CALLERS),
        f"frames in a stack [{DEFAULT_CALLERS}]")
    leak_resolution = _Number(None, "low|med|high", _one_of({"low": 2, "med": 4, "high": None}),
        "group leaks by 2, 4 or all frames [high]")
    error_exitcode = _Option(23, "N", _number(0, 255), "status when the gate fails; 0 turns that off [23]")
    suppressions = _Texts((), "FILE", lambda text, old: (*old, _path(text, None)), "may be repeated")
    gen_suppressions = _Option(False, "no|all", _one_of({"no": False, "yes": True, "all": True}),
        "print a suppression for each finding [no]")
    baseline = _Text(None, "FILE", lambda text, _: text and _path(text, None),
        "fail only on what is new or has grown since this baseline or JSON report")
    write_baseline = _Text(None, "FILE", _path, "write this run's findings as a baseline to commit")
    trace_children = _Option(True, "yes|no", _yes_no, "check the programs that PROGRAM starts [yes]")
    trace_children_skip = _Texts((), "PATTERNS", _patterns, "but not these programs, nor what they start")
    trace_children_skip_by_arg = _Texts((), "PATTERNS", _patterns, "nor those with such an argument")
    native = _Option(True, "yes|no", _yes_no,
        "watch calls to MPI, CUDA, HIP, NCCL, verbs, libfabric, UCX, mlock and io_uring [yes]")
    require_activity = _Option(False, "yes|no", _yes_no, "fail if nothing was tracked [no]")
    max_pinned_bytes = _Number(None, "SIZE", _size, "fail if a process ever has more than this pinned")
    kernel_check = _Option("warn", "no|warn|fail", _no_warn_fail,
        "when the kernel counts pinned memory at exit that the ledger does not [warn]")
    log_file = _Destination(None, "FILE", _path, "write the text report here, not to standard error")
    log_fd = _Option(None, "N", _descriptor, "or to this descriptor", "log_file")
    xml = _Option[bool | None](None, "yes|no", _yes_no, "write valgrind's XML; needs --xml-file")
    xml_file = _Destination(None, "FILE", _path, "where the XML goes")
    xml_fd = _Option(None, "N", _descriptor, "or to this descriptor", "xml_file")
    json_file = _Text(None, "FILE", _path, "write a JSON report")
    junit_file = _Text(None, "FILE", _path, "write a JUnit report")
    html_file = _Text(None, "FILE", _path, "write one self-contained page")
    sarif_file = _Text(None, "FILE", _path, "write SARIF 2.1.0, as GitHub's code scanning reads")
    gitlab_file = _Text(None, "FILE", _path, "write GitLab's Code Quality report")
    annotate = _Text(None, "no|github", _one_of({"no": None, "github": "github"}),
        "print GitHub Actions' annotations on standard output [no]")
    report_dir = _Text(None, "DIR", _path, "write a uniquely named JSON report here, for --merge")
    fullpath_after = _Texts((), "TEXT", lambda text, old: (*old, text),
        "show source paths from after TEXT, or whole if it is empty")
    show_error_list = _Option("no", "no|yes|all", _one_of({"no": "no", "yes": "yes", "all": "all"}),
        "list used and unused suppressions, and with all the suppressed errors; also -s [no]")
    error_markers = _Option(("", ""), "BEGIN,END", _markers, "lines to print before and after each finding")
    command_line_only = _Option(False, "yes|no", _yes_no, "read neither VALGRIND_OPTS nor .valgrindrc [no]")
    quiet = _Option(None, "", lambda _, old: old - 1, "print only findings and notices; also -q", "verbosity")
    verbose = _Option(None, "", lambda _, old: old + 1,
        "add totals for each process, and -s; also -v", "verbosity")
    merge = _Option(False, "", lambda *_: True, "join JSON reports, or folders of them, and gate on the result")
    expect_reports = _Number(None, "N", _number(1, 1 << 24),
        "with --merge: fail if a report or a rank is missing")
    snapshot = _Number(None, "PID", _number(1, 1 << 22),
        "report what a program running under leakcheck holds now")
    help = _Option(False, "", lambda *_: True, "show this text; also -h")
    version = _Option(False, "", lambda *_: True, "show the version")

    verbosity = 1
    given: tuple[str, ...] = ()  # The options as typed, from all sources.
    notes: tuple[str, ...] = ()  # About stored options of valgrind's that were passed over.
    ignored: tuple[str, ...] = ()
    operands: tuple[str, ...] = ()  # The program and its arguments, or the reports to merge.

    @property
    def writes_xml(self) -> bool:
        return self.xml is not False and self.xml_file is not None

    @property
    def counts_at_exit(self) -> bool:
        """Whether to stop processes as they exit. That takes ptrace, so it is done only when a check is asked for."""
        is_asked_for = any(word.startswith("--kernel-check=") for word in self.given)
        return (is_asked_for and self.kernel_check != "no") or self.max_pinned_bytes is not None

    @property
    def policy(self) -> Policy:
        leak_check = "full" if self.writes_xml else self.leak_check  # As in valgrind.
        return Policy(
            leak_check, self.show_leak_kinds, self.errors_for_leak_kinds, self.fail_on_warnings, self.handles
        )
# fmt: on


_SHORT = {"-q": "--quiet", "-v": "--verbose", "-s": "--show-error-list=yes", "-h": "--help"}
_SHORT |= dict.fromkeys(("--help-debug", "--help-dyn-options"), "--help")
_COMMAND_LINE_ONLY = ("merge", "snapshot", "help", "version")
_REPEATABLE = ("suppressions", "fullpath-after")
# Stored for valgrind, these would let a gate pass whatever leaks, on one machine and unnoticed.
_TURNS_THE_GATE_OFF: dict[str, tuple[object, ...]] = {
    "error_exitcode": (0,),
    "leak_check": ("no", "summary"),
    "errors_for_leak_kinds": (frozenset(),),
    "trace_children": (False,),
    "native": (False,),
}


def usage() -> str:
    lines = [
        "usage: leakcheck [options] PROGRAM [ARGS...]",
        "       leakcheck [options] --merge FILE_OR_DIR...",
        "       leakcheck [options] --snapshot=PID",
        "",
        "Runs PROGRAM, and fails if it or its children leak registered memory.",
        "It does not check malloc, so run it beside valgrind or a sanitizer.",
        "",
    ]
    for name, row in _TABLE.items():
        spelling = f"--{name}={row.value}".rstrip("=")
        if len(spelling) >= 34:  # It would run into its help.
            lines.append(f"  {spelling}")
            spelling = ""
        lines.append(
            textwrap.fill(row.help, 100, initial_indent=f"  {spelling:34}", subsequent_indent=" " * 36)
        )
    lines += [
        "",
        f"KINDS is all, none, or some of {','.join(LEAK_KINDS)}.",
        "In the name of an output FILE, %p is the process id and %q{VAR} is an environment variable.",
        "Options also come from [tool.leakcheck] in pyproject.toml, and from LEAKCHECK_OPTS.",
        "Beneath those, ~/.valgrindrc, VALGRIND_OPTS and ./.valgrindrc are read.",
    ]
    return "\n".join(lines)


def _apply(options: Options, word: str, source: str = "") -> None:
    name, equals, text = _SHORT.get(word, word).removeprefix("--").partition("=")
    name = name.removeprefix("memcheck:")
    options.given += (word,)
    row = _TABLE.get(name) if word.startswith("-") else None
    try:
        if row is None and valgrind_options.WITHOUT_EFFECT.fullmatch(name):
            options.ignored += (word.partition("=")[0],)
        elif row is None:
            raise ValueError(_unknown(name))
        elif source and name in _COMMAND_LINE_ONLY:
            raise ValueError("belongs on the command line")
        elif bool(equals) != bool(row.value):
            raise ValueError(f"needs a value: --{name}={row.value}" if row.value else "takes no value")
        else:
            setattr(options, row.sets, row.parse(text, getattr(options, row.sets)))
    except ValueError as error:
        raise InputError(f"{source}{word}: {error}") from None


def _unknown(name: str) -> str:
    import difflib

    close = difflib.get_close_matches(name, _TABLE, n=1)
    return f"unknown option. Did you mean --{close[0]}?" if close else "unknown option. See leakcheck --help."


def _project_table(folder: Path) -> tuple[Path, dict[str, object]]:
    """Returns the nearest pyproject.toml and its [tool.leakcheck]."""
    for path in (parent / "pyproject.toml" for parent in (folder, *folder.parents)):
        if os.path.isfile(path):
            text = read_text(str(path), max_bytes=16 << 20)
            if "leakcheck" not in text:
                break
            import tomllib

            try:
                tools = tomllib.loads(text).get("tool", {})
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}: is not valid TOML: {error}") from None
            table = tools.get("leakcheck", {}) if isinstance(tools, dict) else {}
            if not isinstance(table, dict):
                raise InputError(f"{path}: tool.leakcheck must be a table")
            return path, table
    return folder, {}


def _project_words(table: dict[str, object], folder: Path) -> Iterator[str]:
    for key, value in table.items():
        name = key.replace("_", "-")
        if isinstance(value, bool) and name in _TABLE and not _TABLE[name].value:
            yield from [f"--{name}"] * value
            continue
        items = value if isinstance(value, list) else [value]
        texts = [("yes" if item else "no") if isinstance(item, bool) else str(item) for item in items]
        if name in ("suppressions", "baseline", "write-baseline"):
            texts = [text and str(folder / text) for text in texts]
        for text in texts if name in _REPEATABLE else [",".join(texts) if texts else "none"]:
            yield f"--{name}={text}"


def _valgrinds(folder: Path) -> Options:
    """Returns the options that are stored for valgrind. They were not written for us, so none is an error."""
    options = Options()
    notes: list[str] = []
    for source, word in valgrind_options.stored(folder, notes):
        tried = copy.copy(options)
        tried.given = tried.ignored = ()
        try:
            _apply(tried, word, source)
        except InputError:
            continue
        if any(getattr(tried, name) in values for name, values in _TURNS_THE_GATE_OFF.items()):
            notes.append(f"Ignoring {word} from {source}, since it would turn the gate off.")
        elif tried.suppressions != options.suppressions and not os.path.isfile(tried.suppressions[-1]):
            notes.append(f"Ignoring {word} from {source}, since there is no such file.")
        else:
            options = tried
    if options.xml_file is None:
        options.xml = None
    options.notes, options.given, options.ignored = tuple(notes), (), ()
    return options


def load(arguments: Sequence[str], folder: Path) -> Options:
    options = _load_over(Options(), arguments, folder)
    return options if options.command_line_only else _load_over(_valgrinds(folder), arguments, folder)


def _load_over(options: Options, arguments: Sequence[str], folder: Path) -> Options:
    path, table = _project_table(folder)
    for word in _project_words(table, path.parent):
        _apply(options, word, f"{path}: [tool.leakcheck]: ")
    try:
        words = shlex.split(os.environ.get("LEAKCHECK_OPTS", ""))
    except ValueError as error:
        raise InputError(f"LEAKCHECK_OPTS: {error}") from None
    for word in words:
        _apply(options, word, "LEAKCHECK_OPTS: ")

    # A project may set it for its merges. Typed for one run, it would seem to gate something and not do so.
    expected_by_project = options.expect_reports
    rest = iter(arguments)
    for word in rest:
        if word == "--":
            options.operands += tuple(rest)
        elif word.startswith("-"):
            _apply(options, word)
        else:
            options.operands += (word,) if options.merge else (word, *rest)
    if options.expect_reports != expected_by_project and not options.merge:
        raise InputError("--expect-reports goes with --merge. Give each run --report-dir, and merge that")
    return options
