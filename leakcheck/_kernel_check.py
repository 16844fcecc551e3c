"""Compares the books with the kernel's own count of pinned memory."""

import ctypes
import os
import time
from collections.abc import Sequence

from leakcheck import _procfs
from leakcheck._book import Book
from leakcheck._layout import VACANT

_UNPIN_SECONDS = 1.5


def _watcher_bytes() -> int:
    """What the native watcher accounts for, if it is in this process."""
    ask = getattr(ctypes.CDLL(None), "leakcheck_watcher_pinned_bytes", None)
    if ask is None:
        return 0
    ask.restype = ctypes.c_int64
    return int(ask())


def unexplained_bytes(books: Sequence[Book]) -> int:
    """What the kernel counts as pinned, beyond all that the books can account for."""
    explained = _watcher_bytes()
    for book in books:
        if book.header.pinned_bytes:
            # The kernel counts whole pages, so each record may have a part page at either end.
            kinds = book.table().kinds()
            records = len(kinds) - kinds.count(VACANT)
            explained += book.header.pinned_bytes + 2 * os.sysconf("SC_PAGE_SIZE") * records
    return max(_procfs.pinned_bytes() - explained, 0)


def unexplained_bytes_at_exit(books: Sequence[Book]) -> int:
    """Waits for VmPin to settle: on Linux 6.1, io_uring unpins about a second after it is told to."""
    deadline = time.monotonic() + _UNPIN_SECONDS
    while nbytes := unexplained_bytes(books):
        if not _procfs.status_bytes("VmPin") or time.monotonic() >= deadline:
            break
        time.sleep(0.02)
    return nbytes


def describe_unexplained(nbytes: int) -> str:
    return (
        f"The kernel counts {nbytes:,} bytes of pinned memory that the ledger does not know of:"
        " something pinned them directly."
    )
