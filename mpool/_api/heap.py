"""A heap over the caller's own memory."""

import contextlib
import weakref
from typing import Self

from leakcheck._spi import PERMANENT, format_size
from mpool._api.allocating import Allocating
from mpool._api.pool_state import PoolState
from mpool._api.registration import Registration
from mpool._api.stats import Stats
from mpool._heap.borrowed import BorrowedAllocator
from mpool._native.loader import native


class Heap(Allocating):
    """Blocks in memory that the caller has. Dropping it without `close` is a leak. A context manager."""

    _allocator: BorrowedAllocator
    _state: Registration  # Held here, so that it is lost exactly when the heap is.

    def __init__(self) -> None:
        raise TypeError("a Heap comes from Pool.heap")

    def stats(self) -> Stats:
        """The figures of its blocks. `reserved_bytes` is how much of the memory it can use."""
        return Stats(self._allocator.figures())

    def close(self) -> None:
        """Refuses new blocks. The memory is released when the last block and view have gone, which may be now."""
        registration, tables = self._state, self._allocator.context.tables
        if not tables.inherited:
            native.add_record_flags(registration._ticket, PERMANENT)  # From now on only its blocks can leak.
        if observer := self._allocator.context.observer:
            observer.released(registration)
        self._allocator.retire()
        if not self._allocator.arena.table.open:
            registration._release(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        arena = self._allocator.arena
        state = ", closed" if arena.is_retired or not arena.table.open else ""
        where = f"{format_size(arena.end - arena.start)} of {arena.memory} memory at {arena.start:#x}"
        return f"<mpool.Heap over {where} on {arena.caches[0].name}{state}>"


def open_heap(pool: PoolState, registration: Registration) -> Heap:
    """The heap takes the registration over, also if this fails."""

    def on_end() -> None:
        with contextlib.suppress(ValueError):
            pool.heaps.remove(allocator)
        if held := reference():
            held._release(0)

    heap, reference = Heap.__new__(Heap), weakref.ref(registration)
    try:
        allocator = BorrowedAllocator(registration, pool.backing, on_end)
        heap._allocator, heap._state = allocator, registration
        pool.heaps.insert(0, allocator)
        allocator.open(heap)
    except BaseException:
        if hasattr(heap, "_allocator"):
            heap._allocator.retire()
        registration._release(0)
        raise
    return heap
