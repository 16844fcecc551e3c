"""The numbers that records use for call stacks and owners.

Nothing here takes a lock, so it is safe from signal handlers and finalizers. Two threads that meet a new
stack at once may both number it; one number wins, and both stay valid.
"""

from collections.abc import Mapping
from itertools import count
from types import FrameType

from leakcheck._ledger.journal import Journal
from leakcheck._ledger.layout import SITE_LINE_SHIFT
from leakcheck._ledger.stacks import Frame, Stack

# Record.owner holds a name's number in its low bits, and its scope's number above them.
NAME_BITS = 16
NAME_MASK = (1 << NAME_BITS) - 1

_Frames = tuple[tuple[str, str, int], ...]


def stack_of(site: int, stacks: Mapping[int, Stack]) -> Stack:
    line, number = divmod(site, 1 << SITE_LINE_SHIFT)
    stack = stacks[number] if number else ()
    return (stack[0]._replace(line=line), *stack[1:]) if line and stack else stack


def frames_from(frame: FrameType | None, depth: int) -> _Frames:
    frames: list[tuple[str, str, int]] = []
    while frame is not None and len(frames) < depth:
        frames.append((frame.f_code.co_qualname, frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    return tuple(frames) or (("???", "", 0),)


class Names:
    def __init__(self, journal: Journal | None) -> None:
        self.stacks: dict[int, Stack] = {}
        self.owners: dict[int, str] = {}
        self._journal = journal
        self._sites: dict[_Frames, int] = {}
        self._owner_numbers: dict[str, int] = {}
        self._next_site = count(1)
        self._next_owner = count(1)

    def site(self, frames: _Frames) -> int:
        if number := self._sites.get(frames):
            return number
        number = next(self._next_site)
        self.stacks[number] = tuple(Frame(*frame) for frame in frames)
        if self._journal:
            self._journal.append("site", number, [(*frame, "", 0) for frame in frames])
        return self._sites.setdefault(frames, number)

    def owner(self, name: str) -> int:
        """Returns the name's number. When the numbers run out, further names are left out of reports."""
        if number := self._owner_numbers.get(name):
            return number
        number = next(self._next_owner)
        if number > NAME_MASK:
            return 0
        self.owners[number] = name
        if self._journal:
            self._journal.append("name", number, name)
        return self._owner_numbers.setdefault(name, number)
