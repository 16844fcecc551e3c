"""A recorded program's addresses, as places in a few large mappings that keep every distance and overlap."""

import ctypes
import functools
from collections.abc import Callable, Iterator

from mpool._base.alignment import PAGE, align_down, align_up
from mpool._base.libc import reserve_table
from mpool._native.layout import EVENT_LOG_SLOTS, Extent, ProcessTables
from mpool._native.loader import native

# A window reaches this far each way from the first range in it. It takes addresses, and no memory.
_REACH = 1 << 30


class _Window:
    def __init__(self, name: str, memory: str, start: int, end: int) -> None:
        self.name, self.memory, self.start, self.end = name, memory, start, end
        self.lowest, self.highest = end, start  # The bounds of what has been registered in it.


@functools.cache
def _event_log() -> int:
    return reserve_table(EVENT_LOG_SLOTS * ctypes.sizeof(Extent))


class AddressSpace:
    def __init__(self, tables: ProcessTables, write: Callable[[str], None]) -> None:
        self._tables, self._write = tables, write
        self._windows: list[_Window] = []
        self._events_read = tables.events_logged
        tables.event_log = _event_log()
        self._log = (Extent * EVENT_LOG_SLOTS).from_address(tables.event_log)

    def place(self, address: int, nbytes: int, memory: str) -> str:
        end = address + nbytes
        covering = (each for each in self._windows if each.start <= address and end <= each.end)
        window = next((each for each in covering if each.memory == memory), None)
        if window is None:
            start = max(align_down(address, _REACH) - _REACH, 0)
            window = _Window(f"m{len(self._windows)}", memory, start, align_up(end, _REACH) + _REACH)
            self._windows.append(window)
            self._write(
                f"map {window.name} {(window.end - start) >> 30}GiB"
                + f" memory={memory}" * (memory != "host")
            )
        # A region may be widened by up to twice its request.
        window.lowest = max(min(window.lowest, align_down(address - 2 * (nbytes + PAGE), PAGE)), window.start)
        window.highest = min(max(window.highest, align_up(end + 2 * (nbytes + PAGE), PAGE)), window.end)
        return f"{window.name}+{address - window.start:#x}"

    def memories(self) -> set[str]:
        return {window.memory for window in self._windows}

    def parts(self, start: int, end: int, memory: str) -> Iterator[str]:
        """A place and a size for each part of a range that a region may touch."""
        for window in self._windows:
            low, high = max(start, window.lowest), min(end, window.highest)
            if window.memory == memory and low < high:
                yield f"{window.name}+{low - window.start:#x} {high - low}"

    def catch_up(self) -> None:
        """Writes a `remap` for what the program has unmapped, moved or discarded since the last call."""
        native.sync_unmap_events()
        first, self._events_read = self._events_read, self._tables.events_logged
        events = [
            self._log[number % EVENT_LOG_SLOTS]
            for number in range(max(first, self._events_read - EVENT_LOG_SLOTS), self._events_read)
        ]
        ranges = dict.fromkeys((align_down(event.start, PAGE), event.end) for event in events)
        if self._tables.events_logged - first > EVENT_LOG_SLOTS:
            self._write(
                "# More was unmapped here than could be kept track of, so everything counts as unmapped."
            )
            ranges = {(0, 1 << 64): None}
        for start, end in ranges:
            for part in self.parts(start, end, "host"):
                self._write(f"remap {part}")
