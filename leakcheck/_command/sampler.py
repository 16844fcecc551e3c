"""Pinned bytes over time, read from the tables' headers while the program runs."""

import ctypes
import os
from collections import Counter
from contextlib import suppress

from leakcheck._ledger.layout import MAGIC, RecordTableHeader

_MAX_POINTS = 1000

Series = list[tuple[float, int]]


class Sampler:
    def __init__(self, folder: str) -> None:
        self.series: dict[int, Series] = {}
        self._folder = folder
        self._peaks: dict[str, int] = {}
        self._finished: set[str] = set()

    def sample(self, seconds: float) -> None:
        now, highest = Counter[int](), Counter[int]()
        for name, header in self._headers().items():
            # A peak between two samples still shows, since the writer keeps it.
            new_peak = header.peak_pinned_bytes > self._peaks.get(name, 0)
            self._peaks[name] = header.peak_pinned_bytes
            pinned = max(header.pinned_bytes, 0)
            highest[header.pid] += header.peak_pinned_bytes if new_peak else pinned
            if not os.path.exists(f"/proc/{header.pid}"):
                self._finished.add(name)
                pinned = 0
            now[header.pid] += pinned
        for pid, pinned in now.items():
            self._add(pid, seconds, highest[pid])
            self._add(pid, seconds, pinned)

    def _headers(self) -> dict[str, RecordTableHeader]:
        headers = {}
        with suppress(OSError):  # Damage is found when the run is read.
            for name in os.listdir(self._folder):
                if name.endswith(".book") and name not in self._finished:
                    with open(os.path.join(self._folder, name), "rb", buffering=0) as file:
                        data = file.read(ctypes.sizeof(RecordTableHeader))
                    header = RecordTableHeader.from_buffer_copy(
                        data.ljust(ctypes.sizeof(RecordTableHeader), b"\0")
                    )
                    if header.magic == MAGIC:
                        headers[name] = header
        return headers

    def _add(self, pid: int, seconds: float, pinned: int) -> None:
        series = self.series.setdefault(pid, [])
        if pinned != (series[-1][1] if series else 0):
            series.append((round(seconds, 4), pinned))
        if len(series) > _MAX_POINTS:
            series[:] = _thinned(series)


def _thinned(series: Series) -> Series:
    """Keep the lowest, the highest and the last point of each of a few equal stretches of time."""
    stretch = (series[-1][0] or 1) / (_MAX_POINTS // 6)
    stretches: dict[int, list[int]] = {}
    for index, (seconds, _) in enumerate(series):
        stretches.setdefault(int(seconds / stretch), []).append(index)
    kept = set()
    for indexes in stretches.values():
        by_size = sorted(indexes, key=lambda index: series[index][1])
        kept |= {by_size[0], by_size[-1], indexes[-1]}
    return [series[index] for index in sorted(kept)]
