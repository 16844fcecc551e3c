"""`track` and `untrack`, which let any allocator record what it pins. They write a table of their own."""

import operator

from leakcheck._api.process_ledger import Ledger, current
from leakcheck._ledger import layout
from leakcheck._support.cpython import frame_at_depth
from leakcheck._support.locks import RLock
from leakcheck._support.opaque import Opaque

_ADDRESS_SPACE = 1 << 63


class _Tracker(Opaque):
    def __init__(self, ledger: Ledger) -> None:
        self.slots: dict[int, int] = {}
        self._ledger = ledger
        self._table = ledger.open_table(is_small=True)
        self._vacant: list[int] = []
        # Guards the slots and the header's totals. Reentrant, since finalizers may call untrack.
        self._lock = RLock()

    def caller(self) -> int:
        return self._ledger.site(frame_at_depth(2), self._table.header.num_callers)

    def _take_slot(self) -> int:
        if self._vacant:
            return self._vacant.pop()
        header = self._table.header
        while header.used >= header.limit:
            if not self._table.grow():
                raise MemoryError(f"the leak ledger is full: {len(self.slots):,} ranges are tracked")
        slot = header.used
        header.used = slot + 1
        return slot

    def add(self, address: int, nbytes: int, label: str, site: int) -> None:
        owner = self._ledger.process_scope.owner(label)
        header = self._table.header
        with self._lock:
            if address in self.slots:
                raise ValueError(f"{address:#x} is already tracked. Untrack it first.")
            self.slots[address] = slot = self._take_slot()
            record = self._table.record(slot)
            record.address, record.nbytes, record.site = address, nbytes, site
            record.owner = owner
            self._table.set_epoch(slot)
            record.state = layout.TRACKED
            header.total_made += 1
            header.total_bytes += nbytes
            header.pinned_bytes += nbytes
            header.peak_pinned_bytes = max(header.peak_pinned_bytes, header.pinned_bytes)

    def remove(self, address: int) -> bool:
        with self._lock:
            slot = self.slots.pop(address, None)
            if slot is None:
                return False
            record = self._table.record(slot)
            record.state = layout.VACANT
            self._table.header.total_ended += 1
            self._table.header.pinned_bytes -= record.nbytes
            self._vacant.append(slot)
            return True


# One for this process, and in a forked child its ancestors' too.
_trackers: dict[Ledger, _Tracker] = {}


def _tracker() -> _Tracker:
    ledger = current()
    return _trackers.get(ledger) or _trackers.setdefault(ledger, _Tracker(ledger))


def track(address: int, nbytes: int, label: str) -> None:
    """Counts `nbytes` at `address` as pinned, and as a leak unless `untrack` follows. Reports call it `label`.

    The memory is never read. Raises `ValueError` if the address is tracked already, or the range is impossible.
    """
    address, nbytes = operator.index(address), operator.index(nbytes)
    if not isinstance(label, str):
        raise TypeError(f"label must be a str, not {type(label).__name__}")
    if address < 0 or nbytes < 0 or address + nbytes >= _ADDRESS_SPACE:
        raise ValueError(f"{nbytes:,} bytes at {address:#x} is not a range of memory")
    tracker = _tracker()
    tracker.add(address, nbytes, label, tracker.caller())


def untrack(address: int) -> None:
    """Ends what `track` began at `address`. Any other address counts as an invalid free, and raises `ValueError`."""
    address = operator.index(address)
    tracker = _tracker()
    if tracker.remove(address):
        return
    # A forked child may free its copy of what a parent tracked.
    if any(other.slots.pop(address, None) for other in list(_trackers.values())):
        return
    raise ValueError(
        current().process_scope.error(
            "invalid-free",
            "Invalid free() / delete / delete[] / realloc()",
            site=tracker.caller(),
            detail=f"Address {address:#x} is not tracked, or was untracked already",
        )
    )
