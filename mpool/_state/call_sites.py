"""Call sites: where in the program a block or a registration was made, as a number that the ledger can name."""

import ctypes
import os
from types import CodeType, FrameType

from leakcheck._spi import Frame, Opaque, counted, format_size, printable
from mpool._native.layout import SITE_MEMO_SLOTS, SiteMemo, Tally
from mpool._native.loader import native
from mpool._state.fork import PerProcess
from mpool._state.tables import process_tables

_MOST_CODE_OBJECTS = 50_000


class CallSites(Opaque):
    def __init__(self) -> None:
        self._tables = process_tables()
        self._code_objects: dict[int, CodeType] = {}
        self._tables.ledger.names.memo_clearers.append(self._clear_memo)

    def _clear_memo(self) -> None:
        ctypes.memset(self._tables.header.site_memo, 0, ctypes.sizeof(SiteMemo) * SITE_MEMO_SLOTS)
        self._code_objects = {}

    def of(self, frame: FrameType | None, depth: int) -> int:
        """The site of the stack that starts at `frame`. A forked child records nothing for its parent."""
        return 0 if self._tables.inherited else native.site_of(frame, depth)

    def intern(self, frame: FrameType | None, depth: int) -> int:
        """The kernels call this for a stack that their memo has not seen.

        The memo knows a code object by its address, so each is kept alive for as long as the memo remembers it.
        """
        if len(self._code_objects) > _MOST_CODE_OBJECTS:
            self._clear_memo()
        site, caller = self._tables.ledger.site(frame, depth), frame  # This may clear the memo too.
        for _ in range(depth):
            if caller is None:
                break
            self._code_objects[id(caller.f_code)] = caller.f_code
            caller = caller.f_back
        return site

    def describe_largest(self, tallies: "ctypes.Array[Tally]", is_partial: bool, noun: str) -> str:
        """Words for an error, in brackets after a space, or none if the tallies are empty."""
        tally = Tally.from_buffer_copy(tallies[native.largest_tally(ctypes.addressof(tallies))])
        if not tally.blocks:
            return ""
        return (
            f" (the call site with the most: {counted(tally.blocks, noun)}, in total "
            f"{'at least ' * is_partial}{format_size(tally.nbytes)} at {self.describe(tally.site)})"
        )

    def describe(self, site: int) -> str:
        return describe_frame(self._tables.ledger.stack(site)[0])


def describe_frame(frame: Frame) -> str:
    return printable(f"{os.path.basename(frame.file)}:{frame.line}" if frame.file else frame.function)


call_sites = PerProcess(CallSites)
