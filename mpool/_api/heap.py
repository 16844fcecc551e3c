"""A heap over the caller's own memory."""

import contextlib
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Self

from leakcheck._spi import PERMANENT, format_size
from mpool._api.allocating import Allocating
from mpool._api.asked import Keywords, ask_for_object, ask_for_range, exporter_of
from mpool._api.pins import Pin
from mpool._api.pool_state import PoolState
from mpool._api.registration import Registration, complete, duplicate
from mpool._api.stats import Stats
from mpool._cache.cache import Cache
from mpool._freshness import buffers, owners
from mpool._freshness.buffers import Buffer
from mpool._heap.allocator import Allocator
from mpool._heap.backing import Backing
from mpool._heap.borrowed import BorrowedAllocator, Terms
from mpool._native.handles import Handle, Owner
from mpool._native.layout import INDEX_MASK
from mpool._native.loader import native
from mpool._state.context import Context


class Heap(Allocating):
    """An allocator of blocks in the caller's own memory, from `Pool.heap` or `Runtime.heap`.

    A `with` closes it at its end. Dropping it without `close` is a leak.
    """

    _allocator: BorrowedAllocator
    # Its registrations. They are held here, so that they are lost exactly when the heap is.
    _state: list[Handle]

    def __init__(self) -> None:
        raise TypeError("a Heap comes from Pool.heap or Runtime.heap")

    def extend(self, obj: object) -> None:
        """Gives it more memory of the same kind. Offsets go on from the end of what it has. No block lies in two."""
        native.count_call()
        _add(self, obj, *_piece_of(obj), sys._getframe(1))

    def stats(self) -> Stats:
        """Returns the figures of its blocks. `reserved_bytes` is how much of the memory it can use."""
        return Stats(self._allocator.figures())

    def close(self) -> None:
        """Refuses new blocks. The memory is released when the last block and view have gone, which may be now."""
        context, arena = self._allocator.context, self._allocator.arena
        for registration in () if context.tables.inherited else self._state[:]:
            native.add_record_flags(registration._ticket, PERMANENT)  # From now on only its blocks can leak.
        if context.observer:
            context.observer.ended(arena)
        self._allocator.retire()
        for registration in () if arena.table.open else self._state[:]:
            native.release(registration, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        arena = self._allocator.arena
        state = ", closed" if arena.is_retired or not arena.table.open else ""
        pools = ", ".join(cache.name for cache in arena.caches) or "no pool"
        where = f"{format_size(arena.nbytes)} of {arena.memory} memory at {arena.start:#x}"
        return f"<mpool.Heap over {where} on {pools}{state}>"


def _piece_of(obj: object) -> tuple[Buffer, Owner]:
    if isinstance(obj, Pin):
        raise TypeError(
            "a pin does not keep its memory, so a heap cannot lie over it. Give the object itself."
        )
    if isinstance(obj, Registration):
        address, memory = obj._parent.from_index(obj._address)
        piece, owner = Buffer(address, obj.nbytes, False, memory, getattr(obj, "_kept", None)), obj._owner
    else:
        piece = buffers.describe(exporter := exporter_of(obj))
        if piece.readonly or not piece.nbytes:
            fault = "read-only" if piece.nbytes else "empty"
            raise ValueError(f"this {type(obj).__name__} is {fault}, so a heap cannot lie over it")
        owner = owners.owner_of(exporter, piece.address, piece.nbytes, piece.memory)
    if buffers.holds_objects(piece.kept):
        raise ValueError("this memory holds references to Python objects, so a heap cannot lie over it")
    return piece, owner


def _register(cache: Cache, obj: object, piece: Buffer, terms: Terms, site: int, made: list[Handle]) -> None:
    """The new registration is in the list before it holds anything, so that a failure cannot lose it."""
    keywords = Keywords(None, None, terms.permanent, None, None)
    if isinstance(obj, Registration) and obj._parent is cache:
        made.append(duplicate(obj, site, PERMANENT * terms.permanent))
    else:
        if isinstance(obj, Registration):
            asked = ask_for_range(cache, piece.address, piece.nbytes, piece.memory, piece.kept, keywords)
        else:
            asked = ask_for_object(cache, obj, False, keywords)
        new = Registration.__new__(Registration)
        new._flags = bool(made)  # A recording has only the first, from which its replay makes the others.
        made.append(new)
        complete(new, cache, asked, site, is_raw=False)
    cache.tables.records.record(made[-1]._ticket & INDEX_MASK).label = terms.label


def _add(heap: Heap, obj: object, piece: Buffer, owner: Owner, frame: FrameType) -> None:
    """All or nothing."""
    allocator = heap._allocator
    terms, site, made = allocator.terms, allocator.context.site_of(frame), list[Handle]()
    given = obj._parent if isinstance(obj, Registration) else None
    caches = sorted(allocator.usable_caches(), key=lambda cache: cache is not given)
    if piece.memory != terms.memory:
        raise ValueError(
            f"this heap lies over {terms.memory} memory, so it cannot take {piece.memory} memory"
        )
    if given and given not in caches:
        pools = ", ".join(cache.name for cache in caches) or "none"
        raise ValueError(
            f"this registration is with {given.name}, which is not among the heap's pools ({pools})"
        )
    try:
        for cache in caches:
            _register(cache, obj, piece, terms, site, made)
        heap._state += made
        allocator.add(piece, owner, made)
    except BaseException:
        if not any(chunk.registrations[:1] == made[:1] for chunk in allocator.arena.pieces()):
            for registration in made:
                native.release(registration, 0)
        raise
    if observer := allocator.context.observer:
        original = obj if isinstance(obj, Registration) else next(iter(made), None)
        observer.lent(allocator.arena, piece.address, piece.nbytes, original, made, site)


def open_heap(
    context: Context,
    backing: Backing,
    pools: Sequence[PoolState],
    runtimes_heaps: list[Allocator] | None,
    obj: object,
    options: tuple[bool, str | None, bool],
) -> Heap:
    """For a pool's heap, `runtimes_heaps` is None. `options` are `permanent`, `label` and `align_offsets`."""
    native.count_call()
    (piece, owner), (permanent, label, align_offsets) = _piece_of(obj), options
    if runtimes_heaps is not None:
        kind = piece.memory.partition(":")[0]
        pools = [pool for pool in pools if pool.cache.table.open and kind in pool.cache.gate.device.memory]
    lists = [pool.heaps for pool in pools] + ([] if runtimes_heaps is None else [runtimes_heaps])

    def on_end() -> None:
        for heaps in lists:
            with contextlib.suppress(ValueError):
                heaps.remove(allocator)

    caches, number = tuple(pool.cache for pool in pools), context.tables.ledger.names.label(label)
    terms = Terms(
        caches, runtimes_heaps is not None, piece.memory, bool(permanent), number, bool(align_offsets)
    )
    heap, allocator = Heap.__new__(Heap), BorrowedAllocator(context, backing, terms, on_end)
    heap._allocator, heap._state = allocator, []
    try:
        for heaps in lists:
            heaps.append(allocator)
        allocator.open(heap)
        _add(heap, obj, piece, owner, sys._getframe(2))
    except BaseException:
        heap.close()
        raise
    return heap
