"""A heap over the caller's own memory. It never grows, and one registration keeps that memory pinned and in place.

Its chunks are the registration's segments. `chunk_at` passes them by, because the memory may itself
be a block of another heap. Nothing here keeps the registration or the public Heap alive, so that the leak check can
tell a heap that the program has lost from one that it still has.
"""

import contextlib
import errno
import weakref
from collections.abc import Callable, Iterator
from itertools import pairwise

from btl._spi import Descriptor
from leakcheck._spi import Opaque, format_size
from mpool._base.alignment import PAGE, align_down, align_up
from mpool._base.errors import LimitError, MpoolError
from mpool._cache.cache import Cache
from mpool._cache.index import region_of
from mpool._freshness.buffers import extent_kept_by, holds_objects
from mpool._heap.allocator import Allocator
from mpool._heap.arena import Arena
from mpool._heap.backing import Backing
from mpool._heap.chunk import Chunk
from mpool._native.handles import Frontend, Handle
from mpool._native.layout import EVERYTHING, INDEX_MASK, MIN_ALIGNMENT, Totals
from mpool._native.loader import native
from mpool._state.fork import PerProcess
from mpool._state.waits import poller


class _CallersMemory(Opaque):
    file: Descriptor | None = None

    def __init__(self, start: int, kept: object) -> None:
        self.start, self._kept = start, kept

    def close_descriptor(self) -> None:
        pass


class _BorrowedChunk(Chunk[Arena]):
    """Its holds are the registration's."""

    def deregister(self) -> None:
        pass


def _pieces(cache: Cache, registration: Handle) -> Iterator[tuple[int, int, int]]:
    """Each usable part of a registration that lies in one region: its hold, its place in the tree, and its size."""
    holds = getattr(registration, "_parts", None)
    holds = holds or [cache.tables.records.record(registration._ticket & INDEX_MASK).link]
    holds = sorted(holds, key=lambda hold: cache.tables.region(region_of(hold)).start)
    start, end = registration._address, registration._address + registration._nbytes
    ends = [min(max(cache.tables.region(region_of(hold)).end, start), end) for hold in holds]
    for hold, (low, high) in zip(holds, pairwise([start, *ends]), strict=True):
        # A tensor seldom starts on a page, and should lose none for that. But all chunks must start alike.
        first = align_up(low, MIN_ALIGNMENT if len(holds) == 1 else PAGE)
        if high - first >= PAGE:
            yield hold, first, align_down(high - first, PAGE)


class BorrowedArena(Arena):
    """It is not among its cache's `heaps`: there its registration stands for it."""

    def __init__(
        self,
        name: str,
        registration: Handle,
        family: list[Arena],
        requested: Totals,
        on_end: Callable[[], None],
    ) -> None:
        cache: Cache = registration._parent
        super().__init__(cache.context, name, (cache,), PAGE, family, requested)
        self._registration, self._on_end = weakref.ref(registration), on_end
        self.start, self.memory = cache.from_index(registration._address)
        self.end = self.start + registration._nbytes
        self._is_counted = False
        self._window = registration._address - self.start
        self.cap, self.unit = EVERYTHING, PAGE
        table = self.table
        table.on_device = self.memory != "host"
        # A bare address may be anything, such as a device's window, so only an object's memory is painted.
        low, high = extent_kept_by(registration._kept) or (0, 0)
        if table.on_device or not low <= self.start < self.end <= high:
            table.checking = table.red_zone = 0
        table.margin, table.frugal, table.largest, table.spare_limit = 0, 1, EVERYTHING, EVERYTHING

    @property
    def registration(self) -> Handle:
        """The ledger keeps it for as long as the arena is open."""
        return self._registration() or Handle()

    def _shares_bytes_with(self, other: "BorrowedArena") -> bool:
        if other.memory != self.memory or other.end <= self.start or self.end <= other.start:
            return False
        chunk = other.chunk_at(self.start)
        block = self.tables.records.record(other.slot_at(chunk, self.start) if chunk else 0)
        return not block.address <= self.start < self.end <= block.address + block.nbytes

    def open(self) -> None:
        (cache,) = self.caches
        if holds_objects(self.registration._kept):
            raise ValueError("this memory holds references to Python objects, so a heap cannot lie over it")
        self.family.append(self)
        native.open_heap(self.address, self)
        _open_arenas().append(self)
        self._set_counted(True)
        if any(other is not self and self._shares_bytes_with(other) for other in _open_arenas()[:]):
            raise ValueError(
                "another heap lies over some of this memory, and both would hand out the same bytes"
            )
        for hold, place, nbytes in _pieces(cache, self.registration):
            chunk = _BorrowedChunk(self, self.caches, nbytes)
            chunk.place(_CallersMemory(place - self._window, self.registration._kept))
            chunk.holds[cache].append(hold)
            chunk.is_reserved, chunk.table.window, self.table.skew = True, self._window, chunk.start % PAGE
            self.chunks.append(chunk)
            if not native.add_chunk(self.address, chunk.address):
                self.chunks.remove(chunk)
                if not self.table.open:
                    raise cache.refusal()
                raise LimitError("this process's heaps have as many chunks as they can")
        if not cache.table.open:  # Its regions are gone, so they gave no pieces.
            raise cache.refusal()
        if not self.chunks:
            raise ValueError(
                f"a heap needs {format_size(PAGE)} in one region, from an address that is a multiple of "
                f"{MIN_ALIGNMENT}, and these {self.end - self.start} bytes have less"
            )

    def _set_counted(self, is_counted: bool) -> None:
        if not self.tables.inherited:  # What follows has no call, so no other thread can come in between.
            self.tables.header.borrowed_heaps += is_counted - self._is_counted
            self._is_counted = is_counted

    def _leave_caches(self) -> None:
        with contextlib.suppress(ValueError):
            _open_arenas().remove(self)
        self._set_counted(False)
        if not self.context.is_finalized:
            self._on_end()

    def chunk_at(self, address: int) -> Chunk[Arena] | None:
        return next((chunk for chunk in self.chunks[:] if chunk.start <= address < chunk.end), None)

    def _is_registered(self, start: int, nbytes: int) -> bool:
        """Registrations of the whole memory, such as the heap's own, are of no one block."""
        start += self._window
        return any(
            record.nbytes < self.end - self.start
            for cache in (self.caches if self.table.on_device else self._all_caches[:])
            for record in cache.holders(start, start + nbytes)
        )

    def retire(self) -> None:
        self.table.fast_path = self.table.quarantine_limit = 0
        try:
            self.trim(may_wait=True)
        finally:  # Ctrl-C may end the wait for the GPU. The heap then goes at a later call.
            super().retire()


class _StandIn(Frontend):
    """What the kernels allocate through when Python calls them, in the Heap's place."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator


class BorrowedAllocator(Allocator):
    def __init__(self, registration: Handle, backing: Backing, on_end: Callable[[], None]) -> None:
        """`on_end` is called once the heap is closed and its last block has gone."""
        self._cache: Cache = registration._parent
        super().__init__(self._cache.context, backing, f"a heap of {self._cache.name}", self._usable_cache)
        self.arena = BorrowedArena(self.name, registration, self.arenas, self.requested, on_end)
        self.memory = self.arena.memory
        self._budget, self.frontend = registration._nbytes, _StandIn(self)

    def open(self, heap: Frontend) -> None:
        arena = self._current = self.arena
        arena.open()
        self._budget = self.peak_reserved = self.total_reserved = self.reserved()
        for frontend in (heap, self.frontend):
            frontend._heap, frontend._heap_table = arena, arena.address
        self.check_usable()

    def retire(self) -> None:
        """Each call ends the arena if it can, since its last view may have gone since the one before."""
        self._current = None
        self.arena.retire()

    def stop_fast_path(self) -> None:
        self.arena.table.fast_path = 0

    def _usable_cache(self) -> tuple[Cache]:
        if not self._cache.table.open:
            self.stop_fast_path()
            raise self._cache.refusal()
        if self.arena.is_retired or not self.arena.table.open:
            raise MpoolError(f"this heap of {self._cache.name} is closed")
        return (self._cache,)

    def _arena(self) -> Arena:
        self.check_usable()
        return self.arena

    def _no_room(self, arena: Arena, nbytes: int) -> LimitError:
        return LimitError(
            f"{self.name} has no room for {format_size(nbytes)}: it lies over {format_size(self._budget)}"
            f"{arena.describe_blocks()}. Free some, or make a heap over more memory.",
            status=errno.ENOSPC,
        )

    def _make_room(self, arena: Arena, nbytes: int, alignment: int, red_zone: int, is_oversize: bool) -> None:
        occupied = arena.table.occupied
        poller().poll()
        arena.trim(may_wait=False)
        if arena.table.occupied >= occupied:
            arena.note_room(0)
            raise self._no_room(arena, nbytes)


_open_arenas = PerProcess(list[BorrowedArena])
