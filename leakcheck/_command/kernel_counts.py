"""The kernel's count of each process's pinned memory, read from outside, so that it covers what no hook sees.

The kernel's count and the ledger cannot be read at one instant, and the program does not change both at one instant.
So a sample of a correct program can show memory that the ledger lacks: a call has pinned it and is yet to be
recorded, or it was released between the two reads. Two things keep such a sample out of the report. The tables'
headers are read on both sides of the kernel's count, which bounds the records that can have been alive. And the last
sample is judged only after the run, when the ledger has every call that was in progress.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from leakcheck._analysis.findings import Error, Findings, Usage
from leakcheck._analysis.kernel_check import PART_PAGES, UNPIN_SECONDS, describe_unexplained
from leakcheck._ledger.layout import RecordTableHeader
from leakcheck._support import procfs


@dataclass
class KernelCount:
    """What the kernel said of one process."""

    peak: int = 0
    peak_less_rounding: int = 0  # The same, without the part pages of the records that were alive.
    unexplained: int = 0  # At the last look.
    made_bytes: int = 0  # All that the ledger had ever recorded, just before that look.
    is_final: bool = False  # Whether that look was at its exit.

    def _is_within(self, ledgers_peak: int) -> bool:
        return bool(ledgers_peak) and self.peak_less_rounding <= ledgers_peak + PART_PAGES

    def peak_beside(self, ledgers_peak: int) -> int:
        """Returns the process's peak. A budget that is met to the byte must not fail on the kernel's rounding."""
        return ledgers_peak if self._is_within(ledgers_peak) else max(self.peak, ledgers_peak)

    def without_races(self, ledger: Usage) -> "KernelCount":
        """Returns the count with nothing unexplained, if the finished ledger can account for the last sample."""
        # Calls that overlap on several threads may never be in the ledger together, so its peak is not enough.
        made_since = ledger.made_bytes - self.made_bytes
        was_recorded_later = made_since > 0 and self.unexplained <= made_since + PART_PAGES
        may_have_raced = was_recorded_later or self._is_within(ledger.peak_pinned_bytes)
        return replace(self, unexplained=0) if may_have_raced and not self.is_final else self


class KernelCounts:
    def __init__(self) -> None:
        self.counts: dict[int, KernelCount] = {}
        self._ring_makers: dict[int, int] = {}
        self._with_rings: set[int] = set()

    def pinned_bytes(self, pid: int) -> int | None:
        """Returns the kernel's count, or None if the process has no memory of its own."""
        if procfs.has_its_parents_memory(pid):
            return None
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

    def update(
        self, pid: int, pinned: int, before: Sequence[RecordTableHeader], after: Sequence[RecordTableHeader]
    ) -> KernelCount:
        """Takes in the kernel's count, with the process's headers as they were before and after it was read."""
        count = self.counts.setdefault(pid, KernelCount())
        records = sum(header.total_made for header in after) - sum(header.total_ended for header in before)
        part_pages = PART_PAGES * max(records, 0)
        explained = max(sum(max(header.pinned_bytes, 0) for header in side) for side in (before, after))
        count.peak = max(count.peak, pinned)
        count.peak_less_rounding = max(count.peak_less_rounding, pinned - part_pages)
        count.made_bytes = sum(header.total_bytes for header in before)
        count.unexplained = pinned - explained if pinned > explained + part_pages else 0
        return count

    def finish(self, pid: int, headers: Sequence[RecordTableHeader]) -> None:
        """Takes the last count of a process that is held at its exit."""
        deadline = time.monotonic() + UNPIN_SECONDS
        while (pinned := self.pinned_bytes(pid)) is not None:
            if not pinned and pid not in self.counts:
                return
            count = self.update(pid, pinned, headers, headers)
            count.is_final = True
            if not count.unexplained or not procfs.status_bytes("VmPin", pid) or time.monotonic() > deadline:
                return
            time.sleep(0.02)


def with_unexplained(part: Findings, count: KernelCount, kernel_check: str) -> Findings:
    """Adds what the kernel check has to say to one process's findings. Only a count at exit can be an error."""
    if not count.unexplained or kernel_check == "no":
        return part
    message = describe_unexplained(count.unexplained)
    if not count.is_final:
        message += " That is from its last sample, so it may have released them before it ended."
    is_warning = not (count.is_final and kernel_check == "fail")
    error = Error("unexplained-pinning", message, processes=(part.program,), is_warning=is_warning)
    return part._replace(errors=(*part.errors, error))
