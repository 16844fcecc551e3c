"""The smallest possible writer of a book: handles and records with no memory behind them."""

import sys

from leakcheck import _layout, _ledger
from leakcheck._opaque import Opaque


class Handle:
    __slots__ = ("holds", "slot")


class Writer(Opaque):
    def __init__(self, ledger=None, name="pool"):
        self.ledger = ledger or _ledger.current()
        self.book = self.ledger.open_book()
        self.scope = self.ledger.open_scope()
        self.owner = self.scope.owner(name)

    def make(self, nbytes, holds=None, *, state=_layout.BLOCK, site=None):
        header = self.book.header
        if header.used == header.limit:
            assert self.book.grow()
        handle = Handle()
        handle.holds, handle.slot = holds, header.used
        header.used += 1
        self.book.handles[handle.slot] = handle
        record = self.book.record(handle.slot)
        record.nbytes, record.owner, record.epoch = nbytes, self.owner, header.epoch
        record.site = site or self.ledger.site(sys._getframe(1), header.num_callers)
        record.state = state
        header.total_made += 1
        header.total_bytes += nbytes
        return handle

    def read_address(self, handle):
        self.book.record(handle.slot).state |= _layout.ADDRESS_READ

    def free(self, handle):
        self.book.record(handle.slot).state = _layout.VACANT
        self.book.handles[handle.slot] = None
        self.book.header.total_ended += 1

    def finalize(self):
        self.scope.judge()
        return self.scope.close()


def summary(report):
    return sorted((leak.kind, leak.nbytes, leak.blocks) for leak in report.leaks)
