"""One writer's records, in address space that is reserved once, so that they never move.

This calls libc's mmap, because Python's cannot map at a chosen address, keeps a descriptor, and unmaps at shutdown.
"""

import ctypes
import mmap
import os
import resource

from leakcheck._ledger import layout
from leakcheck._ledger.columns import Columns, newest_epochs, slots_of
from leakcheck._ledger.journal import Journal
from leakcheck._ledger.layout import MAX_RECORDS, RECORD_BYTES, RECORDS_OFFSET, Record, RecordTableHeader
from leakcheck._support.libc import MAP_FAILED, libc
from leakcheck._support.locks import RLock
from leakcheck._support.opaque import Opaque

_FIRST_BYTES = 1 << 16  # A multiple of every page size.
_LARGEST_STEP = 1 << 23
_PROT_NONE = 0
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS


def _checked(result: int) -> int:
    if result == MAP_FAILED:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot map the leak ledger: {os.strerror(number)}")
    return result


def _reserve() -> tuple[int, int]:
    nbytes = RECORDS_OFFSET + MAX_RECORDS * RECORD_BYTES + _FIRST_BYTES
    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    if allowed != resource.RLIM_INFINITY:
        nbytes = min(nbytes, allowed // 16)  # The rest is the program's.
    while True:
        nbytes = max(nbytes - nbytes % _FIRST_BYTES, _FIRST_BYTES)
        address = libc.mmap(None, nbytes, _PROT_NONE, _ANONYMOUS, -1, 0)
        if address != MAP_FAILED or nbytes == _FIRST_BYTES:
            return _checked(address), nbytes
        nbytes //= 4


class RecordTable(Opaque):
    def __init__(self, journal: Journal | None, *, is_small: bool = False) -> None:
        self.address, self._reserved = _reserve()
        self.capacity = self._reserved // RECORD_BYTES  # `header.limit` never grows past this.
        self.header = RecordTableHeader.from_address(self.address)
        self._newest = newest_epochs(self.address)
        self.handles: list[object] = []
        self._journal = journal
        self._path = journal.new_table_path() if journal else None
        self._backed = 0
        # It is reentrant, since a signal handler or a finalizer may allocate while we grow.
        self._growing = RLock()
        # A run keeps every process's tables until it ends, and may have thousands of processes.
        self._extend(2 * mmap.PAGESIZE if is_small else _FIRST_BYTES)
        self.header.version = layout.VERSION
        self.header.pid = os.getpid()
        self.header.used = 1
        self.header.magic = layout.MAGIC
        if journal and self._path:
            journal.append("book", os.path.basename(self._path))

    def record(self, index: int) -> Record:
        return Record.from_address(self.address + RECORDS_OFFSET + index * RECORD_BYTES)

    def columns(self) -> Columns:
        return Columns(self.address, min(self.header.used, self.header.limit))

    def set_epoch(self, index: int) -> None:
        """Gives a new record the present epoch. A writer in Python calls this before it stores the state."""
        self.record(index).epoch = self._newest[index // layout.RUN_SLOTS % layout.GROUPS] = self.header.epoch

    def slots_made(self, since: int, owner: int) -> list[int]:
        """Returns the slots that were given to this owner in that epoch or later. Some may be vacant again."""
        columns = self.columns()
        runs = [run for run in columns.touched_since(since) if max(columns.column("epoch", [run])) >= since]
        runs = columns.where(runs, "epoch", since.__le__)
        return list(slots_of(columns.where(runs, "owner", owner.__eq__)))

    def grow(self) -> bool:
        """Raise `header.limit`, or return False at capacity."""
        with self._growing:
            size = min(self._backed + min(self._backed, _LARGEST_STEP), self._reserved)
            try:
                if size > self._backed:
                    self._extend(size)
                    return True
            except OSError:
                pass
            self.header.full = 1
            return False

    def _extend(self, size: int) -> None:
        start = self._backed
        if not self._map_file(start, size):
            _checked(libc.mprotect(self.address + start, size - start, _READ_WRITE))
            if self._journal:
                self.header.full = 1
        limit = min((size - RECORDS_OFFSET) // RECORD_BYTES, MAX_RECORDS)
        self.handles.extend([None] * (limit - len(self.handles)))
        self.header.limit = max(self.header.limit, limit)
        self._backed = max(self._backed, size)

    def _map_file(self, start: int, size: int) -> bool:
        if not (self._journal and self._path):
            return False
        try:
            # It is opened each time, because a descriptor that we kept could be closed and reused by the program.
            file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                # The space is allocated now, because a store to a hole on a full disk is a SIGBUS.
                os.posix_fallocate(file, start, size - start)
                flags = mmap.MAP_SHARED | _MAP_FIXED
                _checked(libc.mmap(self.address + start, size - start, _READ_WRITE, flags, file, start))
            finally:
                os.close(file)
        except OSError as error:
            self._path = None
            self._journal.report_failure(error)
            return False
        return True

    def disown(self) -> None:
        """Gives a forked child a private copy in place of the parent's file."""
        self._growing = RLock()
        if self._journal:
            self._journal = self._path = None
            written = min(RECORDS_OFFSET + self.header.used * RECORD_BYTES, self._backed)
            contents = ctypes.string_at(self.address, written)
            _checked(libc.mmap(self.address, self._backed, _READ_WRITE, _ANONYMOUS | _MAP_FIXED, -1, 0))
            ctypes.memmove(self.address, contents, written)
            # The parent may have grown the table since the fork.
            self.header.limit = min((self._backed - RECORDS_OFFSET) // RECORD_BYTES, MAX_RECORDS)
