"""A heap over the caller's own memory. It grows only when it is given more.

Each piece of that memory is one chunk, which a registration with each of the heap's pools keeps pinned. `chunk_at`
passes these chunks by, because a piece may itself be a block of another heap. Nothing here keeps a registration or the
public Heap alive, so that the leak check can tell a heap that the program has lost from one that it still has.
"""

import contextlib
import ctypes
import errno
import weakref
from bisect import bisect_right, insort
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from btl._spi import Fences
from leakcheck._spi import Opaque, format_size
from mpool._base.alignment import PAGE, align_up
from mpool._base.errors import LimitError, MpoolError
from mpool._base.interrupts import RLock
from mpool._cache.cache import Cache
from mpool._cache.index import region_of
from mpool._freshness.buffers import Buffer, extent_kept_by
from mpool._heap.allocator import Allocator
from mpool._heap.arena import Arena
from mpool._heap.backing import Backing
from mpool._heap.chunk import Chunk
from mpool._heap.cooling import Cooling, fences_for
from mpool._heap.mapping import Memory
from mpool._native.handles import Frontend, Handle, Owner
from mpool._native.layout import EVERYTHING, HOST_LIMIT, INDEX_MASK, MIN_ALIGNMENT, Totals
from mpool._native.loader import native
from mpool._state.context import Context
from mpool._state.fork import PerProcess
from mpool._state.waits import poller

_LAST_WINDOW = EVERYTHING + 1 - HOST_LIMIT  # No cache gives it to any kind of memory.


class Terms(NamedTuple):
    """What holds for all the memory of one heap."""

    caches: tuple[Cache, ...]
    is_runtimes: bool  # It outlives its pools, and may have none.
    memory: str
    permanent: bool
    label: int
    align_offsets: bool


class _CallersMemory(Memory, Opaque):
    def __init__(self, start: int, kept: object) -> None:
        self.start, self._kept = start, kept


def _holds_of(registration: Handle) -> list[int]:
    cache: Cache = registration._parent
    holds = getattr(registration, "_parts", None)
    return list(holds or [cache.tables.records.record(registration._ticket & INDEX_MASK).link])


class BorrowedChunk(Chunk[Arena]):
    """The part of a piece from its first aligned byte on. Its holds are those of the piece's registrations."""

    def __init__(self, arena: Arena, piece: Buffer, owner: Owner, origin: int) -> None:
        """Alignment is counted from `origin`."""
        self.extent, self.owner = range(piece.address, piece.address + piece.nbytes), owner
        start = origin + align_up(piece.address - origin, MIN_ALIGNMENT)
        if start >= self.extent.stop:
            raise ValueError(
                f"a block starts at a multiple of {MIN_ALIGNMENT}, and these {piece.nbytes} bytes have none"
            )
        super().__init__(arena, arena.caches, self.extent.stop - start)
        self.place(_CallersMemory(start, piece.kept))
        self.is_reserved, self.table.origin = True, origin
        self._references: list[weakref.ref[Handle]] = []
        # A bare address may be anything, such as a device's window, so only an object's memory is painted.
        low, high = extent_kept_by(piece.kept) or (0, 0)
        if piece.memory == "host" and low <= self.start < self.end <= high:
            self.table.is_checked = arena.table.checking

    def lie_on(self, registrations: list[Handle]) -> None:
        cuts = set()
        for registration in registrations:
            cache, holds = registration._parent, _holds_of(registration)
            window = self.windows[cache] = registration._address - self.extent.start
            self.holds[cache] = holds
            self._references.append(weakref.ref(registration))
            cuts |= {cache.tables.region(region_of(hold)).end - window for hold in holds}
        inner = sorted(cut for cut in cuts if self.start < cut < self.end)
        table, self._cuts = self.table, (ctypes.c_int64 * len(inner))(*inner)
        table.cuts, table.cut_count = ctypes.addressof(self._cuts), len(inner)
        table.widest = max(high - low for low, high in pairwise([self.start, *inner, self.end]))
        if self.arena.table.on_device:
            # Each cache has device memory in a place of its own, and the kernels can look in only one.
            table.window = self.windows[registrations[0]._parent] if registrations else _LAST_WINDOW
            table.exposed = len(registrations) > 1

    @property
    def registrations(self) -> list[Handle]:
        """The ledger keeps them for as long as they are held."""
        return [registration for reference in self._references if (registration := reference())]

    def deregister(self) -> None:
        for registration in self.registrations:
            native.release(registration, 0)


class BorrowedArena(Arena):
    """It is not among its caches' `heaps`: there its registrations stand for it."""

    def __init__(
        self,
        context: Context,
        name: str,
        terms: Terms,
        family: list[Arena],
        requested: Totals,
        on_end: Callable[[], None],
    ) -> None:
        super().__init__(context, name, terms.caches, PAGE, family, requested)
        self.terms, self.memory, self._on_end = terms, terms.memory, on_end
        self.start = 0  # Of its first piece.
        self.nbytes = 0  # Of all that it was given.
        self._offsets: list[tuple[int, int]] = []  # Each piece's address and offset, by address.
        self._adding = RLock()
        self._fences: Fences | None = None  # Its own, which outlast any pool's.
        self._is_counted = False
        self.cap, self.unit = EVERYTHING, PAGE
        table = self.table
        table.is_borrowed, table.on_device = True, self.memory != "host"
        table.margin, table.largest, table.spare_limit = 0, EVERYTHING, EVERYTHING

    def pieces(self) -> list[BorrowedChunk]:
        return [chunk for chunk in self.chunks[:] if isinstance(chunk, BorrowedChunk)]

    def offset_of(self, address: int) -> int:
        start, offset = self._offsets[bisect_right(self._offsets, (address, EVERYTHING)) - 1]
        return offset + address - start

    def open(self) -> None:
        self.family.append(self)
        native.open_heap(self.address, self)
        _open_arenas().append(self)
        self._set_counted(True)

    def hands_out(self, new: BorrowedChunk) -> bool:
        """Whether it could give out bytes of a new chunk. It cannot if that lies within a block of another heap."""
        low, high = new.extent.start, new.extent.stop
        for chunk in self.pieces() if self.memory == new.arena.memory else ():
            if chunk is not new and chunk.extent.start < high and low < chunk.extent.stop:
                is_inside = self is not new.arena and chunk.start <= low < chunk.end
                block = self.tables.records.record(self.slot_at(chunk, low) if is_inside else 0)
                if not block.address <= low < high <= block.address + block.nbytes:
                    return True
        return False

    def add(self, piece: Buffer, owner: Owner, registrations: list[Handle]) -> None:
        """It adds nothing to a heap that is closed. The new chunk ends the registrations when it goes."""
        with self._adding:
            origin = piece.address - self.nbytes if self.terms.align_offsets else 0
            chunk = BorrowedChunk(self, piece, owner, origin)
            chunk.lie_on(registrations)
            if not self._fences and (fences := fences_for(chunk.start, chunk.end)):
                self._fences, self._cooling = fences, Cooling(self.table, self.address, fences)
            entry = piece.address, self.nbytes
            try:
                # This comes first, so that of two threads with the same bytes, one sees the other.
                self.chunks.append(chunk)
                if any(arena.hands_out(chunk) for arena in _open_arenas()[:]):
                    raise ValueError(
                        "this or another heap lies over some of this memory, and would hand out the same bytes"
                    )
                insort(self._offsets, entry)
                if not (self.is_retired or native.add_chunk(self.address, chunk.address)) and self.table.open:
                    raise LimitError("this process's heaps have as many chunks as they can")
            finally:
                if chunk.table.added:
                    self.start, self.nbytes = self.start or piece.address, self.nbytes + piece.nbytes
                else:
                    self._offsets = [each for each in self._offsets if each is not entry]
                    self._forget(chunk)
        if self.is_retired:  # Another thread has closed it meanwhile.
            self.retire()

    def _set_counted(self, is_counted: bool) -> None:
        if not self.tables.inherited:  # What follows has no call, so no other thread can come in between.
            self.tables.header.borrowed_heaps += is_counted - self._is_counted
            self._is_counted = is_counted

    def _leave_caches(self) -> None:
        with contextlib.suppress(ValueError):
            _open_arenas().remove(self)
        self._set_counted(False)
        if self._fences and not self.tables.inherited:
            self._fences.close()
        if not self.context.is_finalized:
            self._on_end()

    def chunk_at(self, address: int) -> Chunk[Arena] | None:
        return next(iter([chunk for chunk in self.chunks[:] if chunk.start <= address < chunk.end]), None)

    def _is_registered(self, start: int, nbytes: int) -> bool:
        """Registrations of a whole piece, such as the heap's own, are of no one block."""
        if not isinstance(chunk := self.chunk_at(start), BorrowedChunk):
            return False
        windows = chunk.windows if self.table.on_device else dict.fromkeys(self._all_caches[:], 0)
        return any(
            record.nbytes < len(chunk.extent)
            for cache, window in windows.items()
            for record in cache.holders(window + start, window + start + nbytes)
        )

    def retire(self) -> None:
        self.table.fast_path = self.table.quarantine_limit = 0
        try:
            self.trim(may_wait=True)
        finally:  # Ctrl-C may end the wait for the GPU. The heap then goes at a later call.
            super().retire()

    def close(self) -> None:
        """The caller may reuse the memory once this has returned, and no pool need have waited for the GPU."""
        if self.table.cooling_head:
            self.wait_for_gpu(self.context.settings.finalize_timeout, for_all=True)
        super().close()


class _StandIn(Frontend):
    """What the kernels allocate through when Python calls them, in the Heap's place."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator


class BorrowedAllocator(Allocator):
    def __init__(self, context: Context, backing: Backing, terms: Terms, on_end: Callable[[], None]) -> None:
        """`on_end` is called once the heap is closed and its last block has gone."""
        name = f"a heap of {'the runtime' if terms.is_runtimes else terms.caches[0].name}"
        super().__init__(context, backing, name, self._check_usable)
        self.arena = BorrowedArena(context, name, terms, self.arenas, self.requested, on_end)
        self.terms, self.memory, self.is_runtimes = terms, terms.memory, terms.is_runtimes
        self._budget, self.frontend = 0, _StandIn(self)

    def open(self, heap: Frontend) -> None:
        arena = self._current = self.arena
        arena.open()
        for frontend in (heap, self.frontend):
            frontend._heap, frontend._heap_table = arena, arena.address

    def add(self, piece: Buffer, owner: Owner, registrations: list[Handle]) -> None:
        try:
            self.arena.add(piece, owner, registrations)
        finally:
            self._budget = self.peak_reserved = self.total_reserved = max(self._budget, self.reserved())
        self._check_usable()

    def retire(self) -> None:
        """Each call ends the arena if it can, since its last view may have gone since the one before."""
        self._current = None
        self.arena.retire()

    def stop_fast_path(self) -> None:
        self.arena.table.fast_path = 0

    def _check_usable(self) -> tuple[Cache, ...]:
        caches = tuple(cache for cache in self.terms.caches if cache.table.open)
        is_usable = caches or self.terms.is_runtimes
        if refusal := self.context.refusal(self.name) if is_usable else self.terms.caches[0].refusal():
            self.stop_fast_path()
            raise refusal
        if self.arena.is_retired or not self.arena.table.open:
            raise MpoolError(f"this {self.name.removeprefix('a ')} is closed")
        return caches

    def _arena(self) -> Arena:
        self._check_usable()
        return self.arena

    def _no_room(self, arena: Arena, nbytes: int) -> LimitError:
        remedy = "Give it more memory with extend"
        if (unfreed := arena.table.blocks) < arena.table.occupied:
            remedy += f". {arena.table.occupied - unfreed:,} of the blocks are freed, but wait for a view or a transfer"
        elif unfreed:
            remedy += ", or free some"
        return LimitError(
            f"{self.name} has no room for {format_size(nbytes)}: it lies over {format_size(self._budget)}"
            f"{arena.describe_blocks()}, and the largest that fits is "
            f"{format_size(native.largest_fit(arena.address))}. {remedy}.",
            status=errno.ENOSPC,
        )

    def _make_room(self, arena: Arena, nbytes: int, alignment: int, red_zone: int, is_oversize: bool) -> None:
        occupied = arena.table.occupied
        poller().poll()
        arena.trim(may_wait=False)
        if arena.table.occupied >= occupied:
            arena.note_room(0)
            raise self._no_room(arena, nbytes)


def lies_under_a_heap(owner: Owner, _: bool) -> bool:
    """A heap with no pool has no registration to keep a storage from moving."""
    return any(chunk.owner is owner for arena in _open_arenas()[:] for chunk in arena.pieces())


_open_arenas = PerProcess(list[BorrowedArena])
