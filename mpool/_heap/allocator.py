"""A heap's policy: when to grow, by how much, within which budget. Each pool has one, and so has the runtime."""

import errno
import time
from _thread import get_ident
from collections.abc import Callable
from types import FrameType
from typing import Any

from leakcheck._spi import PERMANENT, Opaque, format_size
from mpool._base.alignment import PAGE, align_down, align_up, is_power_of_two
from mpool._base.errors import LimitError, MpoolError, TransportGoneError
from mpool._base.request import integer
from mpool._cache.cache import Cache
from mpool._heap.arena import Arena, all_chunks
from mpool._heap.backing import Backing
from mpool._heap.chunk import Chunk
from mpool._native import layout
from mpool._native.handles import Frontend, Handle
from mpool._native.layout import EVERYTHING, LARGEST_BLOCK, MIN_ALIGNMENT, Totals
from mpool._native.loader import native
from mpool._state.context import Context

# A new chunk is this fraction of the heap, which bounds both the unused tail and the number of chunks.
_GROWTH = 32
_LARGEST_STEP = 256 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.005


def _checked_request(nbytes: Any, alignment: Any, timeout: Any) -> tuple[int, int]:
    nbytes, alignment = integer(nbytes, "nbytes"), integer(alignment, "alignment")
    if not 0 < nbytes <= LARGEST_BLOCK:
        raise ValueError(f"a block has from 1 byte to {format_size(LARGEST_BLOCK)}, not {nbytes}")
    if not 0 < alignment <= LARGEST_BLOCK or not is_power_of_two(alignment):
        raise ValueError(
            f"alignment must be a power of two, up to {format_size(LARGEST_BLOCK)}, not {alignment}"
        )
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"timeout must be seconds or None, not {timeout!r}")
    return nbytes, max(alignment, MIN_ALIGNMENT)


class Allocator(Opaque):
    """It has no lock: each native step is atomic, and threads that grow at once add a chunk each."""

    def __init__(
        self, context: Context, backing: Backing, name: str, caches: Callable[[], tuple[Cache, ...]]
    ) -> None:
        """`caches` gives those that new chunks are registered with, or raises if there can be no new blocks."""
        self.context = context
        self.name = name
        self.arenas: list[Arena] = []
        self.requested = Totals()
        self.peak_reserved = self.total_reserved = 0
        self.frontend = Frontend()  # The Pool or Runtime whose compiled `alloc` uses the current arena.
        self._backing = backing
        self._caches = caches
        self._current: Arena | None = None
        self._growing: dict[Chunk[Arena], int] = {}
        budget = context.settings.pool_max_bytes
        self._budget: int = EVERYTHING if budget is None else budget

    def reserved(self) -> int:
        return sum(chunk.nbytes for arena in self.arenas[:] for chunk in arena.chunks[:])

    def _new_arena(self, caches: tuple[Cache, ...]) -> Arena:
        return Arena(self.context, self.name, caches, self._backing.unit, self.arenas, self.requested)

    def _arena(self) -> Arena:
        caches = self._caches()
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
                caches = self._caches()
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

    def alloc(
        self,
        block: Handle,
        nbytes: int,
        alignment: int,
        permanent: bool,
        timeout: float | None,
        frame: FrameType,
    ) -> None:
        """Gives memory to a new, empty Block."""
        nbytes, alignment = _checked_request(nbytes, alignment, timeout)
        deadline, pause = time.monotonic() + (timeout or 0), _FIRST_PAUSE
        while True:
            arena = self._arena()
            try:
                flags = PERMANENT if permanent else 0
                if self._alloc_in(arena, block, nbytes, alignment, flags, arena.site_of(frame)):
                    return
            except TransportGoneError:
                if arena.table.open and all(cache.table.open for cache in arena.caches):
                    raise
            except LimitError:
                # What another thread is mapping right now may be given back, or leave room for us.
                others_grow = any(thread != get_ident() for thread in list(self._growing.values()))
                left = deadline - time.monotonic()
                if nbytes > self._budget or (left <= 0 and not (others_grow and left > -1)):
                    raise
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _alloc_in(
        self, arena: Arena, block: Handle, nbytes: int, alignment: int, flags: int, site: int
    ) -> bool:
        """Returns False if the arena was retired or closed meanwhile."""
        arena.do_deferred_work()
        red_zone = arena.table.red_zone
        if nbytes > arena.table.largest and nbytes <= arena.cap:
            red_zone = 0  # They would make it straddle two regions.
        is_oversize = nbytes > align_down(arena.cap, arena.unit)
        if is_oversize:  # Its chunk is several regions, so no other block may ever live there.
            arena = self._new_arena(arena.caches)
            arena.open()
        try:
            while arena.table.open and not arena.is_retired:
                outcome = native.bind_block(
                    block, arena, arena.address, nbytes, alignment, red_zone, flags, site
                )
                if outcome > 0:
                    return True
                if outcome == layout.LEDGER_AT_LIMIT:
                    self.context.tables.grow_records()
                elif outcome == layout.TABLE_FULL:
                    raise LimitError(
                        "this process's heaps have as many slabs and large blocks as they can",
                        status=errno.ENOSPC,
                    )
                else:
                    self._make_room(arena, nbytes, alignment, red_zone, is_oversize)
            return False
        finally:
            if is_oversize:
                arena.retire()

    def _make_room(self, arena: Arena, nbytes: int, alignment: int, red_zone: int, is_oversize: bool) -> None:
        occupied = sum(chunk.table.occupied for chunk in arena.chunks)
        arena.end_waits()
        if sum(chunk.table.occupied for chunk in arena.chunks) < occupied:
            return
        arena.release_spare(0)  # None of them fitted, and one larger chunk serves better than several small.
        needed = native.span_bytes_for(nbytes, alignment, red_zone)
        least = align_up(nbytes + red_zone + align_up(red_zone, min(alignment, PAGE)), PAGE)
        skew = PAGE if red_zone and alignment >= PAGE else 0
        if skew and arena.unit > PAGE:
            needed, least, skew = needed + alignment - PAGE, least + alignment - PAGE, 0
        step = max(self.context.settings.pool_chunk_bytes, min(self.reserved() // _GROWTH, _LARGEST_STEP))
        step = 0 if is_oversize else min(step, arena.cap, (self._budget - self.reserved()) // 2)
        sizes = {
            align_up(size, arena.unit) for size in (max(needed, align_down(step, arena.unit)), needed, least)
        }
        allowed = [size for size in sorted(sizes, reverse=True) if size <= arena.cap] or [min(sizes)]
        for size in allowed:
            try:
                self._add_chunk(arena, size, max(alignment, arena.unit), skew)
                arena.table.frugal |= size < needed
                return
            except LimitError:
                if size != allowed[-1]:
                    continue
                quarantined = sum(each.table.quarantine_bytes for each in self.arenas)
                if self.trim() or quarantined:
                    return
                if least < needed and not arena.table.frugal:
                    arena.table.frugal = 1
                    return
                raise

    def _add_chunk(self, arena: Arena, nbytes: int, alignment: int, skew: int) -> Chunk[Arena]:
        chunk = Chunk(arena, arena.caches, nbytes)
        try:
            self._growing[chunk] = get_ident()
            arena.chunks.append(chunk)
            if self.reserved() > self._budget:
                raise LimitError(
                    f"{self.name} cannot reserve {format_size(nbytes)} more: pool_max_bytes is "
                    f"{format_size(self._budget)}, and {arena.who_holds()}. Free some, or raise pool_max_bytes.",
                    status=errno.ENOSPC,
                )
            chunk.map(self._backing, alignment, skew)
            all_chunks().add(chunk)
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
                added.append(self._add_chunk(arena, min(left, most), arena.unit, 0))
                added[-1].is_reserved = True
                arena.table.spare_limit += added[-1].nbytes
                left -= most
        except MpoolError:
            for chunk in added:
                chunk.is_reserved = False
                arena.table.spare_limit -= chunk.nbytes
            arena.release_spare(0)
            raise

    def trim(self) -> int:
        return sum(arena.give_back_spare() for arena in self.arenas[:])

    def figures(self) -> dict[str, int]:
        arenas = [arena for arena in self.arenas if arena.table.open]
        return {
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
            "set_aside_bytes": sum(
                lease._nbytes for arena in arenas for lease in list(arena.set_aside_blocks.values())
            ),
        }
