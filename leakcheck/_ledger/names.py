"""The numbers that records use for call stacks, owners and labels.

A program that recurses, or that generates code, can meet millions of different stacks, so only the first ones are kept
for good. Later ones are passing: each is forgotten once nothing outstanding has it and it has not been asked for in a
while. Its number also holds the number of its innermost frame, which stays if it is among the first few thousand lines.
So a number that outlives its stack, as one in a freed handle can, usually still names the right line.

This is safe from signal handlers and finalizers. Two threads that meet a new lasting stack at once may both
number it; one number wins, and both stay valid.
"""

from collections.abc import Callable, Collection, Mapping
from itertools import count
from types import FrameType

from leakcheck._ledger.journal import Journal
from leakcheck._ledger.layout import PASSING_SITE, SITE_LINE_SHIFT
from leakcheck._ledger.stacks import Frame, Stack
from leakcheck._support.locks import RLock

# Record.owner holds a name's number in its low bits, and its scope's number above them.
NAME_BITS = 16
NAME_MASK = (1 << NAME_BITS) - 1

# Labels are names too, and are numbered above the owners. All that come after the first `_MOST_LABELS` share one.
_MOST_LABELS = 1 << 16
_LONGEST_LABEL = 80
_FURTHER_LABELS = "(further labels)"

_LASTING_STACKS = 1024
_LASTING_LINES = 8192
_RECENT_STACKS = 1024
_SERIALS = PASSING_SITE >> SITE_LINE_SHIFT

_Frames = tuple[tuple[str, str, int], ...]
_UNKNOWN: _Frames = (("???", "", 0),)


def stack_of(site: int, stacks: Mapping[int, Stack]) -> Stack:
    line, number = divmod(site, 1 << SITE_LINE_SHIFT)
    if site & PASSING_SITE:
        return stacks.get(site) or stacks[number]
    stack = stacks[number] if number else ()
    return (stack[0]._replace(line=line), *stack[1:]) if line and stack else stack


def frames_from(frame: FrameType | None, depth: int) -> _Frames:
    frames: list[tuple[str, str, int]] = []
    while frame is not None and len(frames) < depth:
        frames.append((frame.f_code.co_qualname, frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    return tuple(frames) or _UNKNOWN


def _site_entry(number: int, frames: _Frames) -> tuple[object, ...]:
    return "site", number, [(*frame, "", 0) for frame in frames]


class Names:
    def __init__(self, journal: Journal | None, sites_in_use: Callable[[], Collection[int]]) -> None:
        self.stacks: dict[int, Stack] = {}
        self.owners: dict[int, str] = {}
        self.label_numbers: dict[str, int] = {}
        self._journal = journal
        self._sites: dict[_Frames, int] = {}
        self._owner_numbers: dict[str, int] = {}
        self._next_site = count(1)
        self._next_owner = count(1)
        self._next_label = count(NAME_MASK + 1)
        self._next_serial = count()
        self._sites_in_use = sites_in_use
        # Called before stacks are forgotten, so that a memo of numbers asks again for those it still needs.
        self.memo_clearers: list[Callable[[], None]] = []
        self._passing: dict[_Frames, int] = {}
        self._passing_lines: dict[int, bytes] = {}
        self._recent: set[int] = set()
        self._most_recent = _RECENT_STACKS
        self._kept: set[int] = set()
        self._passing_lock = RLock()

    def site(self, frames: _Frames) -> int:
        if frames in self._sites or len(self._sites) < (_LASTING_STACKS if frames[1:] else _LASTING_LINES):
            return self.lasting_site(frames)
        with self._passing_lock:
            return self._passing_site(frames)

    def lasting_site(self, frames: _Frames) -> int:
        if number := self._sites.get(frames):
            return number
        number = next(self._next_site)
        self.stacks[number] = tuple(Frame(*frame) for frame in frames)
        if self._journal:
            self._journal.append(*_site_entry(number, frames))
        return self._sites.setdefault(frames, number)

    def _passing_site(self, frames: _Frames) -> int:
        if len(self._recent) >= self._most_recent:
            self._forget()
        if not (number := self._passing.get(frames)):
            serial = next(self._next_serial) % _SERIALS
            is_line_kept = frames[:1] in self._sites or len(self._sites) < _LASTING_LINES
            innermost = self.lasting_site(frames[:1] if is_line_kept else _UNKNOWN)
            number = PASSING_SITE | (serial << SITE_LINE_SHIFT) | innermost
            self.stacks[number] = tuple(Frame(*frame) for frame in frames)
            if self._journal:
                self._passing_lines[number] = line = self._journal.line(*_site_entry(number, frames))
                self._journal.append_passing(line)
            self._passing[frames] = number
        self._recent.add(number)
        return number

    def _forget(self) -> None:
        recent, self._recent = self._recent, set()
        for clear in self.memo_clearers:
            clear()
        in_use = self._sites_in_use()
        wanted = recent.union(in_use, self._kept)
        for frames in list(self._passing):  # Listing the items could start a collection that changes them.
            number = self._passing.get(frames, 0)
            if number not in wanted and number not in self._recent:
                self._passing.pop(frames, None)
                self._passing_lines.pop(number, None)
                self.stacks.pop(number, None)
        # This costs more as more is outstanding, so it is then done less often.
        self._most_recent = max(_RECENT_STACKS, len(self._passing) - len(recent), len(in_use) // 64)
        if self._journal:
            self._journal.replace_passing(list(self._passing_lines.values()))

    def keep(self, *sites: int) -> None:
        """Keeps these stacks for good, since a finding names them."""
        self._kept.update(site for site in sites if site & PASSING_SITE)

    def owner(self, name: str) -> int:
        """Returns the name's number. When the numbers run out, further names are left out of reports."""
        if number := self._owner_numbers.get(name):
            return number
        number = next(self._next_owner)
        return self._add_name(self._owner_numbers, name, number) if number <= NAME_MASK else 0

    def label(self, text: object) -> int:
        """Returns the value for `Record.label`, which is 0 for None. `owners` has the text of each number."""
        if text is None:
            return 0
        if not isinstance(text, str):
            raise TypeError(f"label must be a str, not {type(text).__name__}")
        if len(text) > _LONGEST_LABEL or not text.isprintable():
            raise ValueError(f"a label has up to {_LONGEST_LABEL} printable characters, not {text!r:.100}")
        text = str.__str__(text)
        if text not in self.label_numbers and len(self.label_numbers) >= _MOST_LABELS:
            text = _FURTHER_LABELS
        return self.label_numbers.get(text) or self._add_name(
            self.label_numbers, text, next(self._next_label)
        )

    def _add_name(self, numbers: dict[str, int], text: str, number: int) -> int:
        self.owners[number] = text
        if self._journal:
            self._journal.append("name", number, text)
        return numbers.setdefault(text, number)
