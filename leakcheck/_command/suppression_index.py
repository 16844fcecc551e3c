"""Finds the first suppression that matches a finding, without trying them all.

A frame can match a line only if it has each of the line's clues: its line number, and every four neighbouring
letters between its wildcards. Each entry is filed under the clue that the fewest entries share, and a finding is
tried only against the entries that are filed under clues of its own frames.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial

from leakcheck._analysis.findings import Error, Leak
from leakcheck._command.suppressions import Suppression
from leakcheck._ledger.stacks import Frame
from leakcheck._report.repository import Repository, is_installed
from leakcheck._watcher.libraries import keeps_its_own

_LETTERS = 4
_EDGE = "\n"  # Stands for the start and the end of a name.
_NO_CLUE = ""

_Clue = str | int


def _pieces(text: str) -> Iterator[str]:
    return (text[start : start + _LETTERS] for start in range(len(text) - _LETTERS + 1))


def _clues(line: str) -> list[_Clue]:
    prefix, _, pattern = (part.strip() for part in line.partition(":"))
    numbers = []
    if prefix == "src":
        pattern, _, number = (part.strip() for part in pattern.partition(":"))
        numbers = [int(number)] if number else []
    literals = re.split("[*?]", f"{_EDGE}{pattern}{_EDGE}")
    return [*numbers, *(piece for literal in literals for piece in _pieces(literal))]


class SuppressionIndex:
    def __init__(self, entries: Sequence[Suppression]) -> None:
        self.entries = entries
        self._repository = Repository()
        of_line = cache(_clues)
        clues = [{clue for line in entry.lines for clue in of_line(line)} for entry in entries]
        shared_by = Counter(clue for each in clues for clue in each)
        self._filed: dict[_Clue, list[int]] = {}
        for number, each in enumerate(clues):
            self._filed.setdefault(min(each, key=shared_by.__getitem__, default=_NO_CLUE), []).append(number)
        self._clues_in = cache(self._filed_clues_in)

    def _filed_clues_in(self, name: str) -> set[_Clue]:
        # A `src:` line may give a file's name without its folder.
        text = _EDGE.join(("", name, name.rpartition("/")[2], ""))
        return self._filed.keys() & _pieces(text)

    def _is_the_programs(self, frame: Frame, called: Frame) -> bool:
        if frame.library and (frame is called or keeps_its_own(frame.library)):
            return False
        return not is_installed(frame) or bool(self._repository.source(frame).path)

    def first_match(self, found: Leak | Error, *, is_strict: bool = True) -> Suppression | None:
        """Unless `is_strict`, an entry for Memcheck need not name a frame of the program's own."""
        if not self.entries:
            return None
        clues: set[_Clue] = {_NO_CLUE}
        for frame in found.stack:
            names = frame.function, frame.mangled, frame.file, frame.library
            clues.update([frame.line], *map(self._clues_in, names))
        numbers = sorted(number for clue in clues for number in self._filed.get(clue, ()))
        is_own = partial(self._is_the_programs, called=found.stack[0]) if is_strict and found.stack else None
        entries = (self.entries[number] for number in numbers)
        return next((entry for entry in entries if entry.matches(found, is_own)), None)
