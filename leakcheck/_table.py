"""Reads a book's records a column at a time, which keeps a million of them at C speed."""

import ctypes
from collections.abc import Iterable
from itertools import compress

from leakcheck import _layout
from leakcheck._layout import RECORD_BYTES, RECORDS_OFFSET, Record

_CAN_LEAK = bytes(kind in (_layout.BLOCK, _layout.REGISTRATION, _layout.TRACKED) for kind in range(256))
_COUNTS = bytes(not (flags << 8) & (_layout.PERMANENT | _layout.JUDGED) for flags in range(256))
_JUDGED = bytes(bool((flags << 8) & _layout.JUDGED) for flags in range(256))


class Table:
    """The first `used` slots of the book at `address`."""

    def __init__(self, address: int, used: int) -> None:
        self._used = used
        self._array = (ctypes.c_char * (1 << 40)).from_address(address + RECORDS_OFFSET)
        self._bytes = memoryview(self._array).cast("B")[: used * RECORD_BYTES]

    def _state_bytes(self, offset: int) -> bytes:
        return self._array[offset : self._used * RECORD_BYTES : RECORD_BYTES]  # type: ignore[return-value]

    def kinds(self) -> bytes:
        return self._state_bytes(0)

    def _live_with(self, flags: bytes) -> int:
        """A byte for each slot: 1 where the record could leak and the table `flags` accepts its flags."""
        can_leak = int.from_bytes(self.kinds().translate(_CAN_LEAK))
        return can_leak and can_leak & int.from_bytes(self._state_bytes(1).translate(flags))

    def count_judged(self) -> int:
        return self._live_with(_JUDGED).bit_count()

    def outstanding(self) -> list[int]:
        """The slots that would be leaks if the program ended now."""
        chosen = self._live_with(_COUNTS)
        return list(compress(range(self._used), chosen.to_bytes(self._used))) if chosen else []

    def column(self, name: str, slots: Iterable[int]) -> list[int]:
        field = getattr(Record, name)
        words = self._bytes.cast("q") if field.size == 8 else self._bytes.cast("i")
        return list(map(words[field.offset // field.size :: RECORD_BYTES // field.size].__getitem__, slots))

    def meanings(self, slots: Iterable[int]) -> list[int]:
        """The low half-word of each state: its kind and the flags that every reader understands."""
        return list(map(self._bytes.cast("H")[:: RECORD_BYTES // 2].__getitem__, slots))

    def mark_judged(self, slots: Iterable[int]) -> None:
        kinds, flags = self._bytes[::RECORD_BYTES], self._bytes[1::RECORD_BYTES]
        for slot in slots:
            if kinds[slot]:
                flags[slot] |= _layout.JUDGED >> 8
