"""Turns offsets in libraries into functions, files and lines, with binutils' addr2line, nm and c++filt."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from leakcheck._ledger.stacks import Frame, Stack

_SECONDS = 60
_BELOW_MAIN = ("__libc_start_call_main", "__libc_start_main")
_PLACE = re.compile(r"(.*):(\d+|\?)(?: \(discriminator \d+\))?")


class Library(NamedTuple):
    path: str
    modified: int


def _output(*command: str, lines: Iterable[str] = ()) -> str:
    """Returns what one of binutils' programs prints, or nothing if it cannot be run."""
    try:
        result = subprocess.run(
            command,
            input=os.fsencode("".join(f"{line}\n" for line in lines)),
            capture_output=True,
            timeout=_SECONDS,
            env={**os.environ, "DEBUGINFOD_URLS": ""},  # A report must not wait for the network.
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(result.stdout)


def _frames(answer: str, path: str, offset: int) -> Iterator[Frame]:
    """Reads a function and a place for each inlined call, innermost first."""
    lines = answer.split("\n")
    for function, place in zip(lines[::2], lines[1::2], strict=False):
        match = _PLACE.fullmatch(place)
        file, line = (match[1], int(match[2])) if match and match[2] not in ("?", "0") else ("", 0)
        yield Frame("???" if function == "??" else function, file, line, path, offset)


def _located(path: str, offsets: list[int]) -> Iterator[Stack]:
    """Yields the frames at each offset, with their names still mangled.

    When first asked about a C++ function with no linkage name, addr2line gives the name of the symbol around it.
    That is the better name for a static function, but wrong for one that was inlined. So each is asked twice.
    """
    questions = (f"{offset:#x}" for offset in offsets for _ in range(2))
    output = _output("addr2line", "--addresses", "--functions", "--inlines", f"--exe={path}", lines=questions)
    answers = re.split(r"^0x[0-9a-f]+\n", output, flags=re.M)[1:]
    for offset, first, second in zip(offsets, answers[::2], answers[1::2], strict=False):
        is_inlined = first.count("\n") > 2
        if frames := tuple(_frames(second if is_inlined else first, path, offset)):
            yield frames


def _is_guess(frame: Frame) -> bool:
    """With no debugging information, addr2line names the nearest symbol, even one that ends before the offset."""
    return not frame.file and frame.function != "???"


def _extents(path: str, names: set[str]) -> dict[str, list[range]]:
    """Returns where each of these functions lies, if the symbol table says."""
    command = "nm", "--defined-only", "--no-sort", "--format=posix"
    extents: dict[str, list[range]] = {}
    for line in (_output(*command, "--", path) or _output(*command, "--dynamic", "--", path)).split("\n"):
        name, _, rest = line.partition(" ")
        name = name.partition("@")[0]
        if name in names and (match := re.fullmatch(r"\S ([0-9a-f]+) ([0-9a-f]+)", rest)):
            start = int(match[1], 16)
            extents.setdefault(name, []).append(range(start, start + int(match[2], 16)))
    return extents


def _named(path: str, offsets: list[int]) -> Iterator[Stack]:
    stacks = list(_located(path, offsets))
    guesses = {frame.function.partition("@")[0] for stack in stacks for frame in stack if _is_guess(frame)}
    extents = _extents(path, guesses) if guesses else {}
    mangled = sorted(
        {frame.function for stack in stacks for frame in stack if frame.function[:2] in ("_Z", "_R")}
    )
    plain = dict(
        zip(mangled, _output("c++filt", lines=mangled).splitlines() if mangled else (), strict=False)
    )

    def named(frame: Frame) -> Frame:
        known = extents.get(frame.function.partition("@")[0]) if _is_guess(frame) else None
        if known and not any(frame.address in extent for extent in known):
            return frame._replace(function="???")
        if frame.function in _BELOW_MAIN:
            return frame._replace(function="(below main)", mangled=frame.function)
        if plain.get(frame.function, frame.function) != frame.function:
            return frame._replace(function=plain[frame.function], mangled=frame.function)
        return frame

    return (tuple(map(named, stack)) for stack in stacks)


class Symbols:
    """Names the native frames of all of a run's processes. A library is read when one of its frames is first wanted."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}
        self.failure = ""
        self._expected: dict[Library, set[int]] = {}
        self._known: dict[tuple[Library, int], Stack] = {}

    def expect(self, places: Iterable[tuple[Library, int]]) -> None:
        """Name what may be asked for, so that one run of addr2line serves each library."""
        for library, offset in places:
            if (library, offset) not in self._known:
                self._expected.setdefault(library, set()).add(offset)

    def frames(self, library: Library, offset: int) -> Stack:
        if (library, offset) not in self._known:
            self._read(library, sorted({offset, *self._expected.pop(library, ())}))
        return self._known[library, offset]

    def _read(self, library: Library, offsets: list[int]) -> None:
        path = library.path
        self._known.update({(library, offset): (Frame("???", "", 0, path, offset),) for offset in offsets})
        if not shutil.which("addr2line"):
            self.failure = "Native frames have no names, because addr2line (from binutils) is not on PATH."
        elif not self._is_unchanged(library):
            if os.path.isabs(path):
                note = f"{path} was changed or removed during the run, so its frames have no names."
                self.notes[note] = None
        elif named := {(library, stack[0].address): stack for stack in _named(path, offsets)}:
            self._known.update(named)
        else:
            self.failure = f"Native frames have no names, because addr2line gave no answer for {path}."

    @staticmethod
    def _is_unchanged(library: Library) -> bool:
        try:
            return os.stat(library.path).st_mtime_ns == library.modified
        except OSError:
            return False
