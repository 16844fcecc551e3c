"""The kernel's count of each process's pinned memory, read from outside, so that it covers what no hook sees."""

import mmap
import time
from collections.abc import Sequence
from dataclasses import dataclass

from leakcheck._analysis.findings import Error, Findings
from leakcheck._analysis.kernel_check import UNPIN_SECONDS, describe_unexplained
from leakcheck._ledger.layout import RecordTableHeader
from leakcheck._support import procfs

# The kernel counts whole pages, so each record may have a part page at either end.
_PART_PAGES = 2 * mmap.PAGESIZE


@dataclass
class KernelCount:
    """What the kernel said of one process."""

    peak: int = 0
    part_pages: int = 0  # The most by which rounding can have put it above the ledger's count.
    unexplained: int = 0  # At the last look.
    is_final: bool = False  # Whether that look was at its exit.

    def peak_beside(self, ledgers_peak: int) -> int:
        """Returns the process's peak. A budget that is met to the byte must not fail on the kernel's rounding."""
        rounding = self.part_pages + _PART_PAGES if ledgers_peak else 0
        return self.peak if self.peak > ledgers_peak + rounding else ledgers_peak


class KernelCounts:
    def __init__(self) -> None:
        self.counts: dict[int, KernelCount] = {}
        self._ring_makers: dict[int, int] = {}
        self._with_rings: set[int] = set()

    def pinned_bytes(self, pid: int) -> int | None:
        """Returns the kernel's count, or None if the process's memory has gone."""
        rings = procfs.ring_buffers(pid)
        status = procfs.read(f"{pid}/status")
        if b"\nVmLck:" not in status:
            return None
        # A forked child inherits its parent's rings, and rings can share buffers. Each buffer counts once.
        buffers = {
            buffer
            for ring, listed in rings.items()
            if self._ring_makers.setdefault(ring, pid) == pid
            for buffer in listed
        }
        if rings:
            self._with_rings.add(pid)
        # For io_uring VmPin is no guide: it is 0 for root, has whole huge pages, and on Linux 6.1 falls late.
        pinned = 0 if pid in self._with_rings else procfs.number_in(status, "VmPin") << 10
        return (procfs.number_in(status, "VmLck") << 10) + pinned + sum(nbytes for _, nbytes in buffers)

    def update(self, pid: int, pinned: int, headers: Sequence[RecordTableHeader]) -> KernelCount:
        count = self.counts.setdefault(pid, KernelCount())
        part_pages = _PART_PAGES * sum(max(header.total_made - header.total_ended, 0) for header in headers)
        explained = sum(max(header.pinned_bytes, 0) for header in headers)
        count.peak = max(count.peak, pinned)
        count.part_pages = max(count.part_pages, part_pages)
        count.unexplained = pinned - explained if pinned > explained + part_pages else 0
        return count

    def finish(self, pid: int, headers: Sequence[RecordTableHeader]) -> None:
        """Takes the last count of a process that is held at its exit."""
        deadline = time.monotonic() + UNPIN_SECONDS
        while (pinned := self.pinned_bytes(pid)) is not None:
            if not pinned and pid not in self.counts:
                return
            count = self.update(pid, pinned, headers)
            count.is_final = True
            if not count.unexplained or not procfs.status_bytes("VmPin", pid) or time.monotonic() > deadline:
                return
            time.sleep(0.02)


def with_unexplained(part: Findings, count: KernelCount, kernel_check: str) -> Findings:
    """Adds what the kernel check has to say to one process's findings. Only a count at exit can fail the gate."""
    if not count.unexplained or kernel_check == "no":
        return part
    if not count.is_final and count.peak != part.usage[part.program].peak_pinned_bytes:
        return part  # The ledger's peak covers it, so the sample fell between a call and its record.
    if count.is_final and kernel_check == "fail":
        error = Error(
            "unexplained-pinning", describe_unexplained(count.unexplained), processes=(part.program,)
        )
        return part._replace(errors=(*part.errors, error))
    text = f"{part.program}: {describe_unexplained(count.unexplained)}"
    if not count.is_final:
        text += " That is from its last sample, so it may have released them before it ended."
    part = part._replace(blind_spots=(*part.blind_spots, text))
    if count.is_final or kernel_check == "fail":
        return part._replace(notices=(*part.notices, text))
    return part._replace(notes=(*part.notes, text))
