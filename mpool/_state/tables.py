"""The process's tables of regions, spans and records, as Python sees them."""

import ctypes
import errno
import resource
from itertools import count

from leakcheck._spi import Opaque, current_ledger
from mpool._base.errors import LimitError, MpoolError
from mpool._base.libc import libc, reserve_table
from mpool._native import layout
from mpool._native.cpython import immortal
from mpool._native.layout import Node, ProcessTables, Region, RegionNote, SiteMemo, Span
from mpool._native.loader import load_kernels, native, symbol_address
from mpool._state.fork import PerProcess

_MOST_REGIONS = 1 << layout.INDEX_BITS
_MOST_SPANS = 2 << layout.INDEX_BITS  # Each large block takes one, and may leave a free one beside it.


def _add_fork_handler() -> None:
    """A native handler sees every fork, C's too, and runs before any of Python's."""
    libc.pthread_key_create(ctypes.byref(key := ctypes.c_uint()), None)
    native.bindings.thread_key = key.value
    # glibc has pthread_atfork only as a static wrapper of this.
    register = getattr(libc, "__register_atfork", None) or libc.pthread_atfork
    register(None, None, ctypes.c_void_p(symbol_address("after_fork_in_child")), None)


def _reserve_tables(header: ProcessTables, most_records: int) -> None:
    """Reserves address space for every table. Under `ulimit -v` they are smaller."""
    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    share = 1 if allowed == resource.RLIM_INFINITY else max((32 << 30) // max(allowed, 1), 1)
    sizes = [ctypes.sizeof(each) for each in (Region, Node, ctypes.c_int64, RegionNote, Span)]
    while True:
        regions = _MOST_REGIONS // share
        nodes = regions + most_records  # The index of holders lies past the regions.
        spans = _MOST_SPANS if share == 1 and allowed == resource.RLIM_INFINITY else regions // 4
        counts = [nodes, nodes, regions, regions, spans]
        tables = []
        try:
            for size, number in zip(sizes, counts, strict=True):
                tables.append(reserve_table(size * number))
            break
        except OSError:
            for table, size, number in zip(tables, sizes, counts, strict=False):
                libc.munmap(table, size * number)
            share *= 4
            if share > 1024:
                raise
    header.regions, header.nodes, header.region_owners, header.region_notes, header.spans = tables
    header.region_limit, header.span_limit = counts[-2:]
    header.regions_used = header.spans_used = 1
    header.page_hints = reserve_table(layout.HINT_BYTES)
    header.flagged_runs = reserve_table(4 * (most_records // layout.HOLDER_RUN + 1))
    header.discards = reserve_table(ctypes.sizeof(layout.Discard) * layout.DISCARD_SLOTS)
    header.site_memo = reserve_table(ctypes.sizeof(SiteMemo) * layout.SITE_MEMO_SLOTS)


class Tables(Opaque):
    """`header` is the struct that the kernels reach as `tables()`, and `records` is our part of the ledger."""

    def __init__(self) -> None:
        if load_kernels():
            _add_fork_handler()
        self.ledger = current_ledger()
        self.records = self.ledger.open_table()
        self.header = ProcessTables.from_address(symbol_address("tables"))
        last_serial = self.header.last_serial  # Owners remember serials, and they outlive a fork.
        ctypes.memset(ctypes.addressof(self.header), 0, ctypes.sizeof(ProcessTables))
        self.header.last_serial = last_serial
        try:
            _reserve_tables(self.header, self.records.capacity)
        except OSError as error:
            raise MpoolError(f"cannot map mpool's tables: {error.strerror}. Raise `ulimit -v`.") from error
        self.header.records = self.records.address
        self.header.handles = immortal(self.records.handles)
        self.header.labels = immortal(self.ledger.names.label_numbers)
        libc.sem_init(self.header.reaper_semaphore, 0, 0)
        self.cache_numbers = count(1)
        self._trees = [layout.Cache(number=next(self.cache_numbers)) for _ in range(2)]
        self.header.chunks, self.header.watches = map(ctypes.addressof, self._trees)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy of its parent's tables. It is so from the fork itself."""
        return self.header.records != self.records.address

    def region(self, index: int) -> Region:
        return Region.from_address(self.header.regions + index * ctypes.sizeof(Region))

    def serial(self, index: int) -> int:
        """Regions are numbered as they are registered, so this tells one from a later user of its slot."""
        return Node.from_address(self.header.nodes + index * ctypes.sizeof(Node)).serial

    def note(self, index: int) -> RegionNote:
        return RegionNote.from_address(self.header.region_notes + index * ctypes.sizeof(RegionNote))

    def owner_number(self, index: int) -> int:
        return ctypes.c_int64.from_address(
            self.header.region_owners + index * ctypes.sizeof(ctypes.c_int64)
        ).value

    def grow_records(self) -> None:
        if not self.records.grow():
            limit = f"{self.records.header.limit:,}"
            raise LimitError(
                f"{limit} blocks and registrations are outstanding, which is the limit", status=errno.ENOSPC
            )


process_tables = PerProcess(Tables)
