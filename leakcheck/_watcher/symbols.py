"""Turns offsets in libraries into functions, files and lines, with binutils' addr2line."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from leakcheck._ledger.stacks import Frame, Stack

_SECONDS = 60
_PLACE = re.compile(r"(.*):(\d+|\?)(?: \(discriminator \d+\))?")


class Library(NamedTuple):
    path: str
    modified: int


def _answers(path: str, offsets: list[int], program: str) -> Iterator[list[str]]:
    """Yields addr2line's lines for each offset: a function and a place for each inlined call, innermost first."""
    output = subprocess.run(
        [program, "--addresses", "--functions", "--inlines", "--demangle", f"--exe={path}"],
        input="".join(f"{offset:#x}\n" for offset in offsets).encode(),
        capture_output=True,
        timeout=_SECONDS,
        env={**os.environ, "DEBUGINFOD_URLS": ""},  # A report must not wait for the network.
    ).stdout
    for answer in re.split(r"^0x[0-9a-f]+\n", os.fsdecode(output), flags=re.M)[1:]:
        yield answer.split("\n")[:-1]


def _frames(lines: list[str], path: str, offset: int) -> Iterator[Frame]:
    for function, place in zip(lines[::2], lines[1::2], strict=False):
        match = _PLACE.fullmatch(place)
        file, line = (match[1], int(match[2])) if match and match[2] not in ("?", "0") else ("", 0)
        yield Frame("???" if function == "??" else function, file, line, path, offset)


class Symbols:
    """Names the native frames of all of a run's processes. A library is read when one of its frames is first wanted."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}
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
        program = shutil.which("addr2line")
        if not program:
            self.notes["Native frames have no names, because addr2line (from binutils) is not on PATH."] = (
                None
            )
        elif not self._is_unchanged(library):
            if os.path.isabs(path):
                self.notes[f"{path} was changed or removed during the run, so its frames have no names."] = (
                    None
                )
        else:
            with suppress(OSError, subprocess.TimeoutExpired):
                for offset, lines in zip(offsets, _answers(path, offsets, program), strict=False):
                    if frames := tuple(_frames(lines, path, offset)):
                        self._known[library, offset] = frames

    @staticmethod
    def _is_unchanged(library: Library) -> bool:
        try:
            return os.stat(library.path).st_mtime_ns == library.modified
        except OSError:
            return False
