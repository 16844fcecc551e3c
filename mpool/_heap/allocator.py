"""A heap's policy: when to grow, by how much, within which budget. Each pool has one, and so has the runtime."""

import errno
import time
from _thread import get_ident
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from leakcheck._spi import PERMANENT, Opaque, format_size
from mpool._base.alignment import PAGE, align_down, align_up, is_power_of_two
from mpool._base.errors import LimitError, MpoolError, TransportGoneError
from mpool._base.request import integer
from mpool._cache.cache import Cache
from mpool._heap.arena import Arena, growing
from mpool._heap.backing import Backing
from mpool._heap.chunk import Chunk
from mpool._native import layout
from mpool._native.handles import Frontend, Handle
from mpool._native.layout import EVERYTHING, LARGEST_BLOCK, MIN_ALIGNMENT, Totals
from mpool._native.loader import native
from mpool._state.context import Context
from mpool._state.waits import poller

# A new chunk is this fraction of the heap, which bounds both the unused tail and the number of chunks.
_GROWTH = 32
_LARGEST_STEP = 256 << 20
_SMALL_STEP = 64 << 10  # Near the end of the budget, so that small blocks do not get a chunk each.
# Where the device refuses a whole step, a chunk is for a few such blocks, and leaves room for the cache.
_FEW_BLOCKS, _FEW_BYTES = 64, 32 << 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.005
_MOST_WAITS_FOR_GPU = 16  # Other threads may take what each wait brings back.

RUNTIME_NAME = "the runtime"
_Block = TypeVar("_Block", bound=Handle)


class Wanted(NamedTuple):
    """The options of an allocation, once they have been checked."""

    alignment: int
    flags: int  # For its record.
    label: int
    timeout: float | None


def checked_size(nbytes: Any) -> int:
    size = integer(nbytes, "nbytes")
    if not 0 < size <= LARGEST_BLOCK:
        raise ValueError(f"a block has from 1 byte to {format_size(LARGEST_BLOCK)}, not {size}")
    return size


class Allocator(Opaque):
    """It has no lock: each native step is atomic, and threads that grow at once add a chunk each."""

    memory = "host"
    is_runtimes = False  # Whether it is behind a `Runtime.heap`.

    def __init__(
        self, context: Context, backing: Backing, name: str, caches: Callable[[], tuple[Cache, ...]]
    ) -> None:
        """`caches` gives those that new chunks are registered with, or raises if there can be no new blocks."""
        self.context = context
        self.name = name
        self.arenas: list[Arena] = []
        self.requested = Totals()
        self.peak_reserved = self.total_reserved = 0
        self.frontend = Frontend()  # The Pool, Runtime or Heap whose compiled `alloc` uses the current arena.
        self._backing = backing
        self.usable_caches = caches
        self._current: Arena | None = None
        self._growing: dict[Chunk[Arena], int] = {}
        budget = context.settings.pool_max_bytes
        self._budget: int = EVERYTHING if budget is None else budget

    def reserved(self) -> int:
        return sum(chunk.nbytes for arena in self.arenas[:] for chunk in arena.chunks[:])

    def _new_arena(self, caches: tuple[Cache, ...]) -> Arena:
        return Arena(self.context, self.name, caches, self._backing.unit, self.arenas, self.requested)

    def _arena(self) -> Arena:
        caches = self.usable_caches()
        while (arena := self._current) is None or arena.caches != caches or not arena.table.open:
            self.retire()
            arena = self._new_arena(caches)
            try:
                arena.open()  # Before another thread can find it, and retire it.
                if self._current is None:
                    self._current, self.frontend._heap, self.frontend._heap_table = (
                        arena,
                        arena,
                        arena.address,
                    )
                caches = self.usable_caches()
            except BaseException:
                self.retire()
                raise
            finally:
                if self._current is not arena:
                    arena.retire()
        return arena

    def stop_fast_path(self) -> None:
        self.frontend._heap_table = 0

    def retire(self) -> None:
        """The pools have changed, so new blocks come from new chunks."""
        # With no call in between, so that no other thread sees the table's address outlive its arena.
        arena, self._current, self.frontend._heap_table, self.frontend._heap = self._current, None, 0, None
        if arena:
            arena.retire()

    def wanted(self, alignment: Any, permanent: Any, timeout: Any, label: Any) -> Wanted:
        alignment = integer(alignment, "alignment")
        if not 0 < alignment <= LARGEST_BLOCK or not is_power_of_two(alignment):
            raise ValueError(
                f"alignment must be a power of two, up to {format_size(LARGEST_BLOCK)}, not {alignment}"
            )
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise ValueError(f"timeout must be seconds or None, not {timeout!r}")
        number = self.context.tables.ledger.names.label(label)
        return Wanted(max(alignment, MIN_ALIGNMENT), PERMANENT if permanent else 0, number, timeout)

    def alloc(self, block: Handle, nbytes: int, wanted: Wanted, frame: FrameType | None) -> None:
        """Gives memory to a new, empty block."""
        site = self.context.site_of(frame)
        self._wait_for_room([nbytes], wanted.timeout, lambda: self._bind(block, nbytes, wanted, site))

    def alloc_many(
        self, kind: type[_Block], sizes: list[Any], wanted: Wanted, frame: FrameType
    ) -> list[_Block]:
        """All or nothing. While it waits it holds nothing, so two callers cannot keep each other out."""
        site, (alignment, flags, label, timeout) = self.context.site_of(frame), wanted
        blocks: list[_Block] = []

        def attempt() -> None:
            try:
                native.extend_blocks(self.frontend, sizes, blocks, alignment, flags, site, label)
                if len(blocks) < len(sizes):  # Only now do the sizes need Python's checks.
                    sizes[:] = list(map(checked_size, sizes))
                    if sum(sizes) > self._budget:
                        raise self._no_room(self._arena(), sum(sizes))
                while len(blocks) < len(sizes):
                    blocks.append(kind.__new__(kind))
                    self._bind(blocks[-1], sizes[len(blocks) - 1], wanted, site)
                    native.extend_blocks(self.frontend, sizes, blocks, alignment, flags, site, label)
            except BaseException:
                native.free_plain_blocks(self.frontend, blocks, site)
                for block in blocks:
                    if block._ticket:
                        block._parent.free(block, frame)
                blocks.clear()
                raise

        self._wait_for_room(sizes, timeout, attempt)
        return blocks

    def _wait_for_room(self, sizes: list[int], timeout: float | None, attempt: Callable[[], None]) -> None:
        deadline, pause, waits = time.monotonic() + (timeout or 0), _FIRST_PAUSE, 0
        while True:
            cooled = self._cooled_bytes()
            try:
                return attempt()
            except LimitError:
                # What another thread is mapping right now may be given back, or leave room for us.
                others_grow = any(thread != get_ident() for thread in list(self._growing.values()))
                left = deadline - time.monotonic()
                if sum(sizes) > self._budget:
                    raise
                patience = None if timeout is None else max(left, 0)
                # Another thread may have taken the blocks back since the attempt, and left none to wait for.
                if waits < _MOST_WAITS_FOR_GPU and (
                    self._wait_for_gpu(patience, for_all=waits > 0) or self._cooled_bytes() != cooled
                ):
                    waits += 1
                    continue
                left = deadline - time.monotonic()
                if left <= 0 and not (others_grow and left > -1):
                    raise
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _cooled_bytes(self) -> int:
        return sum(arena.table.cooling_out for arena in self.arenas[:])

    def _wait_for_gpu(self, timeout: float | None, *, for_all: bool) -> bool:
        """The limit may be the device's, which the other heaps on it share."""
        others = [heap for arena in self.arenas[:] for cache in arena.caches for heap in cache.heaps[:]]
        return any(heap.wait_for_gpu(timeout, for_all=for_all) for heap in (*self.arenas, *others))

    def _bind(self, block: Handle, nbytes: int, wanted: Wanted, site: int) -> None:
        while True:
            arena = self._arena()
            try:
                if self._alloc_in(arena, block, nbytes, wanted, site):
                    return
            except TransportGoneError:
                if arena.table.open and all(cache.table.open for cache in arena.caches):
                    raise

    def _alloc_in(self, arena: Arena, block: Handle, nbytes: int, wanted: Wanted, site: int) -> bool:
        """Returns False if the arena was retired or closed meanwhile."""
        arena.do_deferred_work()
        alignment, flags, label, _ = wanted
        red_zone = arena.table.margin
        if nbytes > arena.table.largest and nbytes <= arena.cap:
            red_zone = 0  # They would make it straddle two regions.
        is_oversize = nbytes > align_down(arena.cap, arena.unit)
        if is_oversize:  # Its chunk is several regions, so no other block may ever live there.
            arena = self._new_arena(arena.caches)
            arena.open()
        try:
            while arena.table.open and not arena.is_retired:
                outcome = native.bind_block(
                    block, arena, arena.address, nbytes, alignment, red_zone, flags, site, label
                )
                if outcome > 0:
                    return True
                if outcome == layout.LEDGER_AT_LIMIT:
                    self.context.tables.grow_records()
                elif outcome == layout.TABLE_FULL:
                    raise LimitError(
                        "this process's heaps have as many blocks as they can", status=errno.ENOSPC
                    )
                elif native.is_full(arena.address, nbytes):
                    raise self._no_room(arena, nbytes)
                else:
                    self._make_room(arena, nbytes, alignment, red_zone, is_oversize)
            return False
        finally:
            if is_oversize:
                arena.retire()

    def _no_room(self, arena: Arena, nbytes: int) -> LimitError:
        return LimitError(
            f"{self.name} cannot reserve {format_size(nbytes)} more: pool_max_bytes is {format_size(self._budget)}, "
            f"and {arena.who_holds() or 'it has no chunk'}. Free some, or raise pool_max_bytes.",
            status=errno.ENOSPC,
        )

    def _make_room(self, arena: Arena, nbytes: int, alignment: int, red_zone: int, is_oversize: bool) -> None:
        occupied = arena.table.occupied
        poller().poll()  # A registration that was released with `after=` may be all that keeps a block.
        arena.take_back_finished()
        if arena.table.occupied < occupied:
            return
        arena.release_spare(0)  # None of them fitted, and one larger chunk serves better than several small.
        if arena.renew_chunks(arena.caches, 0, EVERYTHING):
            return
        needed = native.span_bytes_for(arena.address, nbytes, alignment, red_zone)
        skew = PAGE if red_zone and alignment >= PAGE else 0
        if skew and arena.unit > PAGE:
            needed, skew = needed + alignment - PAGE, 0
        left = self._budget - self.reserved()
        step = max(self.context.settings.pool_chunk_bytes, min(self.reserved() // _GROWTH, _LARGEST_STEP))
        step = 0 if is_oversize else min(step, arena.cap, left, max(left // 2, _SMALL_STEP))
        few = needed * min(_FEW_BLOCKS, _FEW_BYTES // needed)
        steps = [align_down(each, arena.unit) for each in (step, min(step, few), 0)]
        if arena.has_budget:  # A tail that is too short for one more such block would be lost to the budget.
            steps = [each - each % needed for each in steps]
        sizes = {align_up(max(each, needed), arena.unit) for each in steps}
        allowed = [size for size in sorted(sizes, reverse=True) if size <= arena.cap] or [min(sizes)]
        for size in allowed:
            try:
                self._add_chunk(arena, size, max(alignment, arena.unit), skew, is_needed=size == allowed[-1])
                return
            except LimitError:
                if size != allowed[-1]:
                    continue
                quarantined = sum(each.table.quarantine_bytes for each in self.arenas)
                if self.trim(may_wait=False) or quarantined or arena.table.occupied < occupied:
                    return
                if self._give_up_reserve(size):
                    return
                reserved = self.reserved()
                arena.note_room(max(align_down(self._budget - reserved, arena.unit), 0))
                if self.reserved() != reserved or self._growing:  # Another thread has changed that.
                    arena.note_room(EVERYTHING)
                raise

    def _give_up_reserve(self, nbytes: int) -> bool:
        """Gives back a chunk of an unused reserve, if that is what keeps `nbytes` more out of the budget."""
        arena = self._current
        unused = arena.unused_reserve() if arena else []
        excess = self.reserved() + nbytes - self._budget
        helps = 0 < excess <= sum(chunk.nbytes for chunk in unused)
        return arena is not None and helps and arena.end_reserve(unused[-1:]) > 0

    def _add_chunk(
        self, arena: Arena, nbytes: int, alignment: int, skew: int, *, is_needed: bool
    ) -> Chunk[Arena]:
        chunk, thread = Chunk(arena, arena.caches, nbytes), get_ident()
        try:
            growing[thread] = is_needed
            self._growing[chunk] = thread
            arena.chunks.append(chunk)
            if self.reserved() > self._budget:
                raise self._no_room(arena, nbytes)
            chunk.place(self._backing.map(nbytes, alignment, skew))
            chunk.table.owner, chunk.table.is_checked = id(chunk), arena.table.checking
            chunk.register()
            if not native.add_chunk(arena.address, chunk.address):
                if arena.table.open:
                    raise LimitError("this process's heaps have as many chunks as they can")
                raise self.context.refusal(self.name) or TransportGoneError(
                    f"the pools of {self.name} changed"
                )
            self.total_reserved += nbytes
            self.peak_reserved = max(self.peak_reserved, self.reserved())
            return chunk
        except BaseException:
            if not chunk.table.added:
                arena.discard(chunk)
            raise
        finally:
            self._growing.pop(chunk, None)
            growing.pop(thread, None)
            if arena.is_retired:
                arena.retire()
            for cache in arena.caches:
                cache.queue.catch_up()

    def reserve(self, nbytes: int) -> None:
        """All or nothing."""
        if not 0 <= integer(nbytes, "nbytes") <= LARGEST_BLOCK:
            raise ValueError(f"cannot reserve {nbytes} bytes: the most is {format_size(LARGEST_BLOCK)}")
        arena = self._arena()
        most = max(arena.cap // arena.unit, 1) * arena.unit
        added: list[Chunk[Arena]] = []
        arena.release_spare(0)
        try:
            left = align_up(int(nbytes), arena.unit) - sum(
                chunk.nbytes for chunk in arena.chunks if chunk.is_reserved
            )
            while left > 0:
                added.append(self._add_chunk(arena, min(left, most), arena.unit, 0, is_needed=False))
                added[-1].is_reserved = True
                arena.table.spare_limit += added[-1].nbytes
                left -= most
        except MpoolError:
            arena.end_reserve(added)
            raise

    def trim(self, *, may_wait: bool = True) -> int:
        return sum(arena.trim(may_wait=may_wait) for arena in self.arenas[:])

    def figures(self) -> dict[str, int]:
        arenas = [arena for arena in self.arenas if arena.table.open]
        current = self._current
        return {
            "largest_free_bytes": native.largest_fit(current.address) if current else 0,
            "blocks": sum(arena.table.blocks for arena in self.arenas),
            "chunks": sum(len(arena.chunks) for arena in self.arenas),
            "spans": sum(arena.table.spans for arena in self.arenas),
            "requested_bytes": self.requested.current,
            "peak_requested_bytes": self.requested.peak,
            "total_requested_bytes": self.requested.total,
            "reserved_bytes": self.reserved(),
            "peak_reserved_bytes": self.peak_reserved,
            "total_reserved_bytes": self.total_reserved,
            "quarantined_bytes": sum(arena.table.quarantine_bytes for arena in arenas),
            "set_aside_bytes": sum(arena.set_aside_bytes() for arena in arenas),
        }
