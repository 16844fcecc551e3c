"""Which slots of a ring's buffer table are in use, kept in words that compiled code can share."""

import errno
import itertools
from array import array
from collections.abc import Callable

from btl._core.native_calls import RING_SLOTS
from btl._transports.uring.ring import Ring

_DESCRIPTOR, _LAST_HANDLE, _FIRST_TO_TRY, _FIRST_SLOT = range(4)
_HANDLES_PER_RING = 1 << 40
_rings = itertools.count()


class SlotTable:
    """A slot in use has a handle that no other registration of the process has had. An empty one has 0.

    `fill` and `empty` return 0 or an errno, and the caller holds the device's lock. A C thread cannot take that lock.
    So mpool replaces both with compiled functions, which any thread may call at any time.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self.words = array("q", [0]) * (_FIRST_SLOT + RING_SLOTS)
        self.words[_DESCRIPTOR] = ring.descriptor.word.buffer_info()[0]
        self.words[_LAST_HANDLE] = next(_rings) % (1 << 22) * _HANDLES_PER_RING
        self.fill: Callable[[int, int, list[int]], int] = self._fill
        self.empty: Callable[[int, int], int] = self._empty

    def use(self, fill: Callable[[int, int, list[int]], int], empty: Callable[[int, int], int]) -> None:
        self.fill, self.empty = fill, empty

    def holds(self, slot: object, handle: object) -> bool:
        return (
            isinstance(slot, int) and 0 <= slot < RING_SLOTS and 0 < self.words[_FIRST_SLOT + slot] == handle
        )

    def forget(self, slot: int) -> None:
        self.words[_FIRST_SLOT + slot], self.words[_FIRST_TO_TRY] = 0, slot

    def _fill(self, address: int, nbytes: int, made: list[int]) -> int:
        """Adds a slot and its handle to the list, which the caller must empty again after any failure."""
        words, first = self.words, self.words[_FIRST_TO_TRY]
        for slot in itertools.chain(range(first, RING_SLOTS), range(first)):
            if not words[_FIRST_SLOT + slot]:
                # No other code can run between these lines, as they make no call.
                words[_FIRST_TO_TRY] = slot
                words[_FIRST_SLOT + slot] = words[_LAST_HANDLE] = words[_LAST_HANDLE] + 1
                made += [slot, words[_LAST_HANDLE]]
                return self._ring.set_slot(slot, address, nbytes)
        return errno.ENOSPC

    def _empty(self, slot: int, handle: int) -> int:
        if not (failure := self._ring.set_slot(slot, 0, 0)):
            self.forget(slot)
        return failure
