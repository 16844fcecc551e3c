"""Cooling: in memory that CUDA can reach by itself, a freed block is reused only after the GPU has passed a fence.

A free only puts its block at the end of a list. One fence is recorded for many blocks: when they add up to a few MiB,
or when the heap has no room. The heap grows rather than wait for a fence, until it meets a limit.
"""

from btl._spi import Fence, Fences, items_of
from mpool._freshness.buffer_ids import buffer_ids
from mpool._native.functions import HeapAddress
from mpool._native.layout import Heap
from mpool._native.loader import native

_BATCH_BYTES = 4 << 20
_BATCH_BYTES_IF_WAITING = 64 << 20  # For an old driver, whose fences can only be waited for.


def fences_for(start: int, end: int) -> Fences | None:
    """New ones if this is device memory, or anyone has pinned it for CUDA. It neither loads nor starts the driver."""
    driver = buffer_ids().driver()
    if driver and (driver.allocation_at(start) or driver.allocation_at(end - 1)):
        return Fences(driver)
    return None


class Cooling:
    def __init__(self, table: Heap, address: HeapAddress, fences: Fences) -> None:
        self._table, self._address, self._fences = table, address, fences
        self._batch_bytes = table.fence_at = _BATCH_BYTES if fences.can_be_polled else _BATCH_BYTES_IF_WAITING
        self._recorded: dict[int, Fence] = {}  # By what `cooling_in` was, the oldest first.

    def stop_batching(self) -> None:
        """For a heap that gets no new blocks, and is to go with its last one."""
        self._batch_bytes = self._table.fence_at = 1

    def _record(self) -> None:
        mark = self._table.cooling_in
        if mark > self._table.cooling_out and mark not in self._recorded and (fence := self._fences.record()):
            self._recorded[mark] = fence
        self._table.fence_at = mark + self._batch_bytes

    def _take_back_passed(self) -> None:
        for mark, fence in items_of(self._recorded):
            # One that a later fence has overtaken is asked too, since that gives its events back.
            if not fence.is_passed() and mark > self._table.cooling_out:
                break
            native.end_cooling(self._address, mark)
            self._recorded.pop(mark, None)

    def poll(self, *, fence_all: bool) -> bool:
        """Returns whether any block is still behind a fence, or wants one that a capture forbids."""
        table = self._table
        wants_fence = self._batch_bytes == 1 and table.cooling_head != 0
        is_batch_full = wants_fence or table.cooling_in >= table.fence_at
        if self._fences.can_be_polled and (fence_all or is_batch_full):
            self._record()
        elif is_batch_full:
            self.wait(None, for_all=True)
        self._take_back_passed()
        return bool(self._recorded) or (self._batch_bytes == 1 and table.cooling_head != 0)

    def wait(self, timeout: float | None, *, for_all: bool) -> bool:
        """Waits for the oldest fence, or for all the blocks. Returns whether any came back."""
        before = self._table.cooling_out
        self._record()
        if (fences := items_of(self._recorded)) and not self._fences.is_capturing():
            mark, fence = fences[-1 if for_all else 0]
            if fence.wait(timeout):
                native.end_cooling(self._address, mark)
        self._take_back_passed()
        return self._table.cooling_out > before
