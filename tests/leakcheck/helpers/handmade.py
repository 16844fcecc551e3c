"""The smallest possible writer of a table: handles and records with no memory behind them."""

import sys

from leakcheck._api import process_ledger
from leakcheck._ledger import layout
from leakcheck._support.opaque import Opaque


class Handle:
    __slots__ = ("holds", "slot")


class Writer(Opaque):
    def __init__(self, ledger=None, name="pool"):
        self.ledger = ledger or process_ledger.current()
        self.table = self.ledger.open_table()
        self.scope = self.ledger.open_scope()
        self.owner = self.scope.owner(name)

    def make(self, nbytes, holds=None, *, state=layout.BLOCK, site=None):
        header = self.table.header
        if header.used == header.limit:
            assert self.table.grow()
        handle = Handle()
        handle.holds, handle.slot = holds, header.used
        header.used += 1
        self.table.handles[handle.slot] = handle
        record = self.table.record(handle.slot)
        record.nbytes, record.owner = nbytes, self.owner
        self.table.set_epoch(handle.slot)
        record.site = site or self.ledger.site(sys._getframe(1), header.num_callers)
        record.state = state
        header.total_made += 1
        header.total_bytes += nbytes
        return handle

    def read_address(self, handle):
        self.table.record(handle.slot).state |= layout.ADDRESS_READ

    def free(self, handle):
        self.table.record(handle.slot).state = layout.VACANT
        self.table.handles[handle.slot] = None
        self.table.header.total_ended += 1

    def finalize(self):
        self.scope.judge()
        return self.scope.close()


def summary(report):
    return sorted((leak.kind, leak.nbytes, leak.blocks) for leak in report.leaks)
