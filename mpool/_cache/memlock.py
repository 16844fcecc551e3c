"""RLIMIT_MEMLOCK as Linux counts it for io_uring: across all of a user's processes, and by the whole huge page."""

import contextlib
import ctypes
import time

from leakcheck._spi import status_bytes
from mpool._native.layout import HUGE_PAGE, SECOND_BITS, SMALL_STRETCH_SLOTS


def charged_bytes() -> int | None:
    """What Linux has charged this process for its pins, if that can be read."""
    with contextlib.suppress(OSError):
        return status_bytes("VmPin")
    return None


def locked_and_pinned_bytes() -> int | None:
    with contextlib.suppress(OSError):
        return status_bytes("VmLck") + status_bytes("VmPin")
    return None


class HugePageMeter:
    """Finds what a region is charged beyond its size. Asking Linux costs more than a miss, so it is not asked again
    about a stretch of memory that has proved to have small pages within the present second. Linux may gather small
    pages into a huge one at any time. The kernels read this memo too."""

    def __init__(self) -> None:
        self._small = (ctypes.c_int64 * SMALL_STRETCH_SLOTS)()
        self.address = ctypes.addressof(self._small)

    @staticmethod
    def _memos(start: int, nbytes: int) -> dict[int, int]:
        """For each stretch that the range covers in part, its slot and what that holds if its pages are small."""
        second = int(time.time()) % (1 << SECOND_BITS)
        stretches = (edge // HUGE_PAGE for edge in (start, start + nbytes) if edge % HUGE_PAGE)
        return {stretch % SMALL_STRETCH_SLOTS: (stretch << SECOND_BITS) | second for stretch in stretches}

    def is_known(self, start: int, nbytes: int) -> bool:
        """Whether there is nothing to measure."""
        return all(self._small[slot] == memo for slot, memo in self._memos(start, nbytes).items())

    def surcharge(self, start: int, nbytes: int, before: int) -> int:
        extra = (charged_bytes() or 0) - before - nbytes
        if extra == 0:
            for slot, memo in self._memos(start, nbytes).items():
                self._small[slot] = memo
        return min(max(extra, 0), 2 * HUGE_PAGE)  # Another thread's pins may have got into the difference.
