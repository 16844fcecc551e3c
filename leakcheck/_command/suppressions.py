"""Valgrind's suppression files: reading them, matching Python and native frames, and writing new entries."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from leakcheck._analysis.findings import HANDLE_LEAK, LEAK_KINDS, Error, Leak
from leakcheck._command.options import parse_kinds
from leakcheck._ledger.stacks import Frame, Stack
from leakcheck._support.input import InputError, read_text

_MAX_BYTES = 16 << 20
_OUR_TOOLS = {"leakcheck", "memcheck"}
_KINDS = re.compile(
    "Leak|Free|User|Addr(1|2|4|8|16|32)|Value(0|1|2|4|8|16|32)|Cond|Jump|Param|Overlap|Mempool|CoreMem"
    "|FishyValue|ReallocZero|BadAlign|BadSize|SizeMismatch|AlignMismatch|UnsafeZeroSize"
)
_KINDS_WITH_A_DETAIL_LINE = ("Param", "FishyValue")
_KIND_OF_ERROR = {
    "invalid-free": "Free",
    "invalid-release": "Free",
    "mismatched-free": "Free",
    "invalid-write": "Addr1",
    HANDLE_LEAK: "Leak",
}
_SANITIZER_LINE = re.compile(r"(leak|race|deadlock|called_from_lib|interceptor_\w+) *:")
_NAMES_NOTHING = re.compile(r"\w+ *:[ *?/]*(\.so[.*]*)?")  # Such as "fun:*" and "obj:*.so*".

# None stands for "...": any number of frames.
_FrameTest = Callable[[Frame], object] | None


def _kind_of(found: Leak | Error) -> str:
    if isinstance(found, Leak):
        return "Leak"
    return _KIND_OF_ERROR.get(found.kind, "User")


def _leak_kinds_of(leak: Leak | Error) -> tuple[str, ...]:
    if isinstance(leak, Error):  # A handle.
        return ("definite",)
    return ("definite", "possible") if leak.kind == "definite" and leak.is_native else (leak.kind,)


class Suppression(NamedTuple):
    name: str
    location: str
    kind: str
    leak_kinds: frozenset[str]
    frames: tuple[_FrameTest, ...]
    lines: tuple[str, ...]  # Those that `frames` were made from.
    is_for_the_heap: bool  # Its only tool is Memcheck, so it was probably written to hide a library's malloc.

    def matches(self, found: Leak | Error, is_own: Callable[[Frame], bool] | None = None) -> bool:
        """With `is_own`, an entry for the heap must name a frame that passes that test."""
        if self.kind != _kind_of(found):
            return False
        if self.kind == "Leak" and self.leak_kinds.isdisjoint(_leak_kinds_of(found)):
            return False
        return self._matches_prefix(found.stack, is_own if self.is_for_the_heap else None)

    def _matches_prefix(self, stack: Stack, is_own: Callable[[Frame], bool] | None) -> bool:
        # Every position that the lines so far can end at, so that several "..." never backtrack. With each goes
        # whether those lines have named a frame that is the program's own, or need not.
        positions = {0: is_own is None}
        for test, line in zip(self.frames, self.lines, strict=True):
            if test is None:
                first_named = min((at for at, named in positions.items() if named), default=len(stack) + 1)
                positions = {at: at >= first_named for at in range(min(positions), len(stack) + 1)}
            else:
                positions = {
                    at + 1: named or bool(is_own and not _NAMES_NOTHING.fullmatch(line) and is_own(stack[at]))
                    for at, named in positions.items()
                    if at < len(stack) and test(stack[at])
                }
            if not positions:
                return False
        return any(positions.values())


def advice(entry: Suppression) -> str:
    return (
        f"{entry.location}: this entry for Memcheck names no frame of the program's own, so it hides nothing here."
        f" To suppress the finding on purpose, change its tool to Memcheck,Leakcheck."
    )


class _MalformedError(Exception):
    """A fault in a suppression file. Its arguments are the line number and the cause."""


def wildcard(pattern: str) -> Callable[[str], object]:
    """Returns a test for valgrind's patterns, in which only * and ? are special."""
    if "*" not in pattern and "?" not in pattern:
        return pattern.__eq__
    return lambda text: fnmatch.fnmatchcase(text, pattern.replace("[", "[[]"))


def _frame_test(number: int, line: str) -> _FrameTest:
    if line == "...":
        return None
    prefix, colon, pattern = (part.strip() for part in line.partition(":"))
    if prefix not in ("fun", "obj", "src") or not colon:
        raise _MalformedError(number, f'expected "fun:", "obj:", "src:", "..." or "}}", not {line!r:.60}')
    if not pattern:
        raise _MalformedError(number, f'"{prefix}:" needs a pattern after it')
    if prefix == "src":
        return _source_test(number, pattern)
    fits = wildcard(pattern)
    if prefix == "fun":
        return lambda frame: fits(frame.function) or (frame.mangled and fits(frame.mangled))
    return lambda frame: fits(frame.library or frame.file)


def _source_test(number: int, pattern: str) -> _FrameTest:
    file, colon, line = (part.strip() for part in pattern.partition(":"))
    if colon and not re.fullmatch("[0-9]{1,10}", line):
        raise _MalformedError(number, f'expected a line number after "src:{file:.60}:", not {line!r:.60}')
    fits = wildcard(file)
    shorten: Callable[[str], str] = str if "/" in file else os.path.basename
    return lambda frame: (not colon or frame.line == int(line)) and fits(shorten(frame.file))


def _entries(text: str) -> Iterator[tuple[int, list[tuple[int, str]]]]:
    """Yields the line of each entry's closing brace, and the numbered lines between its braces."""
    body: list[tuple[int, str]] = []
    opened = 0
    for number, line in enumerate(text.split("\n"), 1):
        line = line.replace("\ufeff", "").strip()  # Joining files with cat leaves marks in the middle.
        if not line or line.startswith("#"):
            continue
        if not opened and line == "{":
            opened, body = number, []
        elif not opened and _SANITIZER_LINE.match(line):
            remedy = "--gen-suppressions=all prints entries to use"
            raise _MalformedError(number, f"this is LeakSanitizer's format, not valgrind's. {remedy}")
        elif not opened:
            raise _MalformedError(number, f'expected "{{" on a line of its own, not {line!r:.60}')
        elif line == "{":
            raise _MalformedError(number, f'the entry that starts on line {opened} has no "}}"')
        elif line == "}":
            opened = 0
            yield number, body
        else:
            body.append((number, line))
    if opened:
        raise _MalformedError(opened, 'the file ends before this entry\'s "}"')


def _suppression(path: str, closed: int, body: list[tuple[int, str]]) -> Suppression | None:
    if len(body) < 2:
        raise _MalformedError(closed, 'an entry needs a name, a line such as "Leakcheck:Leak", and frames')
    (first, name), (number, line), *rest = body
    tools, colon, kind = (part.strip() for part in line.partition(":"))
    if not colon or tools in ("fun", "obj", "src", "match-leak-kinds"):
        raise _MalformedError(
            number, f'expected a line such as "Leakcheck:Leak" after the name, not {line!r:.60}'
        )
    ours = _OUR_TOOLS.intersection(tool.strip().lower() for tool in tools.split(","))
    if not ours:
        return None
    if not _KINDS.fullmatch(kind):
        raise _MalformedError(number, f"unknown kind {kind!r:.60}. Ours are Leak, Free, Addr1 and User")

    leak_kinds = frozenset(LEAK_KINDS)
    if kind in _KINDS_WITH_A_DETAIL_LINE:
        rest = rest[1:]
    elif kind == "Leak" and rest and rest[0][1].startswith("match-leak-kinds"):
        number, line = rest.pop(0)
        try:
            leak_kinds = parse_kinds(line.partition(":")[2])
        except ValueError as error:
            raise _MalformedError(number, f"match-leak-kinds {error}") from None
    frames = tuple(_frame_test(*line) for line in rest)
    if not any(frames):
        raise _MalformedError(closed, 'an entry needs at least one frame that is not "..."')
    # The ledger does not know how wide a stray write was, so any width matches.
    kind = "Addr1" if kind.startswith("Addr") else kind
    lines = tuple(line for _, line in rest)
    return Suppression(name, f"{path}:{first}", kind, leak_kinds, frames, lines, ours == {"memcheck"})


def parse(text: str, path: str) -> list[Suppression]:
    """Returns the entries for our tool names. Those for other tools are skipped."""
    try:
        return [entry for lines in _entries(text) if (entry := _suppression(path, *lines))]
    except _MalformedError as error:
        number, cause = error.args
        raise InputError(f"{path}:{number}: {cause}") from None


def load(paths: tuple[str, ...]) -> list[Suppression]:
    files = dict.fromkeys(paths)
    return [entry for path in files for entry in parse(read_text(path, max_bytes=_MAX_BYTES), path)]


def _literal(text: str, special: str = "*") -> str:
    """Writes `text` as a pattern. The format has no escapes, so a character that it cannot hold becomes `?`."""
    pattern = "".join(char if char.isprintable() and char not in special else "?" for char in text)
    pattern = pattern.replace("##[", "##?")  # The report would spell that out.
    return re.sub("^ | $|^$", lambda match: "?" if match[0] else "*", pattern)


def _frame_line(frame: Frame) -> str:
    # By line, not by function: fun:<module> would also silence every later leak in every script.
    if frame.file:
        return f"src:{_literal(os.path.basename(frame.file), '*:')}:{frame.line}"
    if frame.library and frame.function == "???":
        return f"obj:{_literal(frame.library)}"
    return f"fun:{_literal(frame.mangled or frame.function)}"


def generate(found: Leak | Error, leak_resolution: int | None) -> list[str]:
    """Returns the lines of an entry that silences this finding. One with no stack cannot be silenced."""
    if not found.stack:
        return []
    body = ["<insert_a_suppression_name_here>", f"Leakcheck:{_kind_of(found)}"]
    stack = found.stack
    if isinstance(found, Leak):
        body.append(f"match-leak-kinds: {found.kind}")
        stack = stack[:leak_resolution]  # The record stands for every stack that starts so.
    return ["{", *(f"   {line}" for line in (*body, *map(_frame_line, stack))), "}"]
