"""Compares the tables with the kernel's own count of pinned memory."""

import ctypes
import mmap
import time
from collections.abc import Sequence

from leakcheck._ledger.layout import VACANT
from leakcheck._ledger.record_table import RecordTable
from leakcheck._support import procfs
from leakcheck._support.libc import libc

UNPIN_SECONDS = 1.5
# The kernel counts whole pages, so each record may have a part page at either end.
PART_PAGES = 2 * mmap.PAGESIZE


def _watcher_bytes() -> int:
    """Returns what the native watcher accounts for, if it is in this process."""
    ask = getattr(libc, "leakcheck_watcher_pinned_bytes", None)
    if ask is None:
        return 0
    ask.restype = ctypes.c_int64
    return int(ask())


def unexplained_bytes(tables: Sequence[RecordTable]) -> int:
    """Returns what the kernel counts as pinned, beyond all that the tables can account for."""
    explained = _watcher_bytes()
    for table in tables:
        if table.header.pinned_bytes:
            kinds = table.columns().kinds()
            records = len(kinds) - kinds.count(VACANT)
            explained += table.header.pinned_bytes + PART_PAGES * records
    return max(procfs.pinned_bytes() - explained, 0)


def unexplained_bytes_at_exit(tables: Sequence[RecordTable]) -> int:
    """Waits for VmPin to settle: on Linux 6.1, io_uring unpins about a second after it is told to."""
    deadline = time.monotonic() + UNPIN_SECONDS
    while nbytes := unexplained_bytes(tables):
        if not procfs.status_bytes("VmPin") or time.monotonic() >= deadline:
            break
        time.sleep(0.02)
    return nbytes


def describe_unexplained(nbytes: int) -> str:
    return (
        f"The kernel counts {nbytes:,} bytes of pinned memory that the ledger does not know of:"
        " something pinned them directly."
    )
