"""RLIMIT_MEMLOCK as Linux counts it for io_uring: across all of a user's processes, and by the whole huge page."""

import contextlib
import time

from leakcheck._spi import status_bytes
from mpool._base.alignment import PAGE

HUGE_PAGE = PAGE * (PAGE // 8)  # What one page of page table entries maps.
_MEMORY_SECONDS = 1.0  # Linux may gather small pages into a huge one at any time.


def charged_bytes() -> int | None:
    """What Linux has charged this process for its pins, if that can be read."""
    with contextlib.suppress(OSError):
        return status_bytes("VmPin")
    return None


class HugePageMeter:
    """Finds what a region is charged beyond its size. Asking Linux costs more than a miss, so it is not asked again
    about a stretch of memory that has just proved to have small pages."""

    def __init__(self) -> None:
        self._small: set[int] = set()
        self._forget_at = 0.0

    @staticmethod
    def _partly_covered(start: int, nbytes: int) -> set[int]:
        return {edge // HUGE_PAGE for edge in (start, start + nbytes) if edge % HUGE_PAGE}

    def before(self, start: int, nbytes: int) -> int | None:
        """Call it before registering. Returns None if there is nothing to measure."""
        if (now := time.monotonic()) > self._forget_at:
            self._small, self._forget_at = set(), now + _MEMORY_SECONDS
        return None if self._partly_covered(start, nbytes) <= self._small else charged_bytes()

    def surcharge(self, start: int, nbytes: int, before: int) -> int:
        extra = (charged_bytes() or 0) - before - nbytes
        if extra == 0:
            self._small |= self._partly_covered(start, nbytes)
        return min(max(extra, 0), 2 * HUGE_PAGE)  # Another thread's pins may have got into the difference.
