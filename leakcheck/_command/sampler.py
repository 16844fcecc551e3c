"""Watches a run from outside: each process's pinned bytes over time, by its tables' headers and by the kernel."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

from leakcheck._command.exit_stops import ExitStops
from leakcheck._command.kernel_counts import KernelCounts
from leakcheck._command.options import Options
from leakcheck._command.process_tree import ProcessTree
from leakcheck._ledger.journal import RUN_VARIABLE
from leakcheck._ledger.layout import MAGIC, RecordTableHeader
from leakcheck._support import procfs
from leakcheck._support.grouping import grouped
from leakcheck._watcher.preload import gains_privilege

_MAX_POINTS = 1000
_LEAST_PAUSE = 0.005
# A sample costs more in a larger run. Pausing for this many times its cost keeps a step to 5% of a core.
_PAUSE_PER_COST = 20

Series = list[tuple[float, int]]


class _Paced:
    """A step that is left out while it is too soon after its last run."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step
        self._due = 0.0

    def __call__(self) -> None:
        if time.monotonic() >= self._due:
            before = time.process_time()
            self._step()
            self._due = time.monotonic() + max((time.process_time() - before) * _PAUSE_PER_COST, _LEAST_PAUSE)


class Sampler:
    def __init__(self, folder: str, options: Options) -> None:
        self.series: dict[int, Series] = {}
        self.tree = ProcessTree(options)
        self.kernel = KernelCounts()
        self._folder = folder
        self._options = options
        self._stops = ExitStops(self._at_exit)
        self._started = time.monotonic()
        # Finding processes is the cheaper step, and is done more often, so that a rank that soon crashes is met.
        self._discover = _Paced(self.tree.discover)
        self._sample_now = _Paced(lambda: self._sample(time.monotonic() - self._started))
        self._peaks: dict[str, int] = {}
        self._finished: set[str] = set()

    def start(self, pid: int, program: str) -> None:
        """Is told of the child that is about to run the program."""
        self._started = time.monotonic()
        self.tree.start(pid)
        if self._options.counts_at_exit and not gains_privilege(program):
            self._stops.follow(pid)

    def poll(self, child: int = 0) -> int | None:
        """Takes a sample if one is due. Returns the status of our own `child`, if that has ended."""
        status = self._stops.serve(child)
        if status is None:
            self._discover()
            self._sample_now()
        return status

    def finish(self, seconds: float) -> None:
        self.tree.discover()
        self._sample(max([seconds, *(series[-1][0] for series in self.series.values() if series)]))
        self.tree.close()

    def _is_ours(self, pid: int) -> bool:
        """A leakcheck inside this run answers for its own processes."""
        return procfs.variable(pid, RUN_VARIABLE) in ("", self._folder) and self.tree.is_checked(pid)

    def _at_exit(self, pid: int) -> None:
        self.tree.describe(pid)
        if self._is_ours(pid):
            self.kernel.finish(pid, _by_pid(self._headers())[pid])

    def _by_the_kernel(self, pids: Iterable[int]) -> dict[int, int]:
        """Returns the count of each process that has pinned memory, or once had."""
        if self._options.kernel_check == "no" and self._options.max_pinned_bytes is None:
            return {}
        counts = {}
        for pid in pids:
            known, pinned = self.kernel.counts.get(pid), self.kernel.pinned_bytes(pid)
            if pinned is not None and (not known.is_final if known else pinned and self._is_ours(pid)):
                counts[pid] = pinned
        return counts

    def _sample(self, seconds: float) -> None:
        pids = self.tree.describe_all()
        before = _by_pid(self._headers())
        by_the_kernel = self._by_the_kernel(pids)
        headers = self._headers()
        after = _by_pid(headers)
        now, highest = Counter[int](), Counter[int]()
        for name, header in headers.items():
            # A peak between two samples still shows, since the writer keeps it.
            new_peak = header.peak_pinned_bytes > self._peaks.get(name, 0)
            self._peaks[name] = header.peak_pinned_bytes
            pinned = max(header.pinned_bytes, 0)
            highest[header.pid] += header.peak_pinned_bytes if new_peak else pinned
            if not os.path.exists(f"/proc/{header.pid}"):
                self._finished.add(name)
                pinned = 0
            now[header.pid] += pinned
        for pid, pinned in by_the_kernel.items():
            unexplained = self.kernel.update(pid, pinned, before[pid], after[pid]).unexplained
            now[pid] += unexplained
            if unexplained and self._options.counts_at_exit:
                self._stops.follow(pid)
        for pid, pinned in now.items():
            self._add(pid, seconds, max(highest[pid], pinned))
            self._add(pid, seconds, pinned)

    def _headers(self) -> dict[str, RecordTableHeader]:
        headers = {}
        with suppress(OSError):  # Damage is found when the run is read.
            for name in os.listdir(self._folder):
                if name.endswith(".book") and name not in self._finished:
                    with open(os.path.join(self._folder, name), "rb", buffering=0) as file:
                        file.readinto(header := RecordTableHeader())
                    if header.magic == MAGIC:
                        headers[name] = header
        return headers

    def _add(self, pid: int, seconds: float, pinned: int) -> None:
        series = self.series.setdefault(pid, [])
        if pinned != (series[-1][1] if series else 0):
            series.append((round(seconds, 4), pinned))
        if len(series) > _MAX_POINTS:
            series[:] = _thinned(series)


def _by_pid(headers: dict[str, RecordTableHeader]) -> defaultdict[int, list[RecordTableHeader]]:
    return grouped(headers.values(), lambda header: header.pid)


def _thinned(series: Series) -> Series:
    """Keep the lowest, the highest and the last point of each of a few equal stretches of time."""
    stretch = (series[-1][0] or 1) / (_MAX_POINTS // 6)
    kept = set()
    for indexes in grouped(range(len(series)), lambda index: int(series[index][0] / stretch)).values():
        by_size = sorted(indexes, key=lambda index: series[index][1])
        kept |= {by_size[0], by_size[-1], indexes[-1]}
    return [series[index] for index in sorted(kept)]
