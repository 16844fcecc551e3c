"""Telling our locks from the program's own, since Linux keeps one flag for both.

A page is ours to unlock only if it was unlocked when we came to it, and the program has not called `mlockall` since.
"""

import ctypes
import errno
import mmap
from bisect import bisect_left, bisect_right
from itertools import pairwise

from btl._core.bits import PAGE
from btl._core.libc import libc
from btl._transports.mlock.page_counts import Pages

_MS_INVALIDATE = 2
_PAGES_WORTH_A_LISTING = 256  # Asking about this many pages costs about as much as reading /proc/self/maps.

libc.msync.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
libc.munlock.argtypes = [ctypes.c_size_t, ctypes.c_size_t]

# Nobody else knows of this page, so only `mlockall` locks it.
_witness = mmap.mmap(-1, PAGE, flags=mmap.MAP_PRIVATE)
_WITNESS_PAGE = ctypes.addressof(ctypes.c_char.from_buffer(_witness)) // PAGE


def has_locked_pages(first: int, end: int) -> bool:
    # MS_INVALIDATE changes nothing on Linux. It looks past holes, and gives EBUSY at a locked mapping.
    failed = libc.msync(first * PAGE, (end - first) * PAGE, _MS_INVALIDATE)
    return bool(failed) and ctypes.get_errno() == errno.EBUSY


def _mapping_edges(first: int, end: int) -> list[int]:
    """Return the pages inside a range at which a mapping may start or end. A mapping is locked as a whole."""
    if end - first > _PAGES_WORTH_A_LISTING:
        try:
            with open("/proc/self/maps", "rb") as listing:
                extents = [line.partition(b" ")[0].split(b"-") for line in listing]
        except OSError:
            pass  # There is no descriptor to spare, or no /proc.
        else:
            edges = {int(address, 16) // PAGE for extent in extents for address in extent}
            return sorted(edge for edge in edges if first < edge < end)
    return list(range(first + 1, end))


class OwnLocks:
    """The pages that we locked. Each change is one step, so an exception or a nested call finds them in order."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # In order, the first page and the end of each run of such pages.

    def claim_unlocked(self, first: int, end: int) -> None:
        """Make ours the pages of a range that nobody has locked. The caller is about to lock them."""
        for start, stop in self.others(first, end):
            if not has_locked_pages(start, stop):
                self.mark(start, stop, is_ours=True)
                continue
            for piece in pairwise([start, *_mapping_edges(start, stop), stop]):
                if not has_locked_pages(*piece):
                    self.mark(*piece, is_ours=True)

    def yield_to_mlockall(self) -> None:
        """If the program has called `mlockall` since the last look, all that is locked now is its own."""
        if has_locked_pages(_WITNESS_PAGE, _WITNESS_PAGE + 1):
            self._edges.clear()
            libc.munlock(_WITNESS_PAGE * PAGE, PAGE)

    def mark(self, first: int, end: int, *, is_ours: bool) -> None:
        low, high = bisect_left(self._edges, first), bisect_right(self._edges, end)
        # A position is odd inside a run. An edge is needed wherever the neighbour is of the other kind.
        self._edges[low:high] = [first] * (low % 2 != is_ours) + [end] * (high % 2 != is_ours)

    def ours(self, first: int, end: int) -> list[Pages]:
        return self._parts(first, end, True)

    def others(self, first: int, end: int) -> list[Pages]:
        return self._parts(first, end, False)

    def _parts(self, first: int, end: int, is_ours: bool) -> list[Pages]:
        low, high = bisect_right(self._edges, first), bisect_left(self._edges, end)
        return [*pairwise([first, *self._edges[low:high], end])][low % 2 != is_ours :: 2]
