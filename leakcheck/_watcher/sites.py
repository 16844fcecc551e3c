"""The call sites in a watcher's journal, and the stacks that reports show for them."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile, islice
from typing import Any, NamedTuple

from leakcheck._ledger.stacks import Frame, Stack
from leakcheck._watcher import libraries
from leakcheck._watcher.protocol import HOOKED_DELETE, HOOKED_FREE
from leakcheck._watcher.symbols import Library, Symbols

_HOOKED_CALLS = {HOOKED_DELETE: "operator delete", HOOKED_FREE: "free"}
_IN_AN_ALLOCATOR = re.compile(r"__([almt]san|sanitizer)|_+interceptor_|operator delete|free$|tc_|tcmalloc::")


class Site(NamedTuple):
    function: str
    native: list[tuple[Library, int]]  # The called function's own frame, and then its callers'.
    python: Stack
    is_hooked: bool  # An allocator's hook saw the call, so the first callers are the allocator's own.
    is_a_librarys_own: bool
    may_last: bool  # What it makes is no leak if it is never released.
    has_own_handles: bool  # The MPI handles that it makes and frees are a library's own.


def _site(function: str, native: list[list[Any]], python: list[list[Any]]) -> Site:
    if not native:
        raise ValueError("a call site has no frames")
    places = [
        (Library(path and os.path.normpath(path), modified), offset) for path, modified, offset in native
    ]
    # A profiling layer, or a binding, reaches the same function under its other name.
    name = _HOOKED_CALLS.get(function) or re.sub("^PMPI", "MPI", function)
    callers = [library.path for library, _ in places[1:]]
    is_own = libraries.is_a_librarys_own(callers)
    stack = tuple(Frame(*frame) for frame in python)
    may_last = is_own or libraries.is_a_pool_for_secrets(callers)
    has_own_handles = is_own or libraries.keeps_its_own_handles(callers)
    return Site(name, places, stack, function in _HOOKED_CALLS, is_own, may_last, has_own_handles)


class Sites:
    """One process's sites, by number. Most belong to no finding, so each is decoded when it is first wanted."""

    def __init__(self, entries: Iterable[list[Any]], depth: int, symbols: Symbols) -> None:
        self._entries = {number: fields for number, *fields in entries}
        self._decoded: dict[int, Site] = {}
        self._depth = max(depth, 1)
        self._symbols = symbols

    def __getitem__(self, number: int) -> Site:
        if number not in self._decoded:
            self._decoded[number] = _site(*self._entries[number])
        return self._decoded[number]

    def expect(self, numbers: Iterable[int]) -> None:
        """Names the sites whose stacks will be asked for."""
        self._symbols.expect(place for number in numbers if number for place in self[number].native[1:])

    def _callers(self, site: Site) -> Iterator[Frame]:
        for library, offset in site.native[1:]:
            if not (site.python and libraries.is_foreign_call_glue(library.path)):
                frames = self._symbols.frames(library, offset)
                yield from frames
                if frames[-1].function == "main":
                    return

    def stack(self, number: int) -> Stack:
        if not number:
            return ()
        site = self[number]
        library, offset = site.native[0]
        callers = self._callers(site)
        if site.is_hooked:
            is_shared = ".so" in os.path.basename(library.path)
            callers = dropwhile(
                lambda frame: (
                    frame.library == library.path and (is_shared or _IN_AN_ALLOCATOR.match(frame.function))
                ),
                callers,
            )
        # However deep an extension's own calls go, the Python line keeps a place.
        callers = islice(callers, max(self._depth - 1 - bool(site.python), 0))
        return (Frame(site.function, "", 0, library.path, offset), *callers, *site.python)[: self._depth]
