"""What is pinned now, and for whom. Each registered byte is in exactly one row.

Many things can claim one byte of a region: a block, the chunk around it, and any number of registrations. The byte
goes to the innermost, and what nobody claims goes to the region's largest registration.
"""

import ctypes
import heapq
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple, cast

from leakcheck._spi import KIND_MASK, PERMANENT, REGISTRATION, Frame, Record, format_size
from mpool._cache.cache import Cache
from mpool._cache.index import region_of
from mpool._cache.neighbours import Seen, look
from mpool._heap.arena import Arena
from mpool._heap.borrowed import BorrowedArena, BorrowedChunk
from mpool._heap.chunk import Chunk
from mpool._native.functions import SumsAddress
from mpool._native.layout import AWAITED, CHUNK, LOCKFREE_RECORD, PINNED, Sums
from mpool._native.loader import native
from mpool._state.call_sites import describe_frame

State = Literal["held", "permanent", "pinned", "viewed", "set-aside", "idle", "spare"]


class InventoryRow(NamedTuple):
    """All that one pool has pinned in one state, under one label, for one call site.

    `label` is empty if none was given, and `stack` is empty where no call stands behind the row.
    """

    pool: str
    state: State
    label: str
    stack: tuple[Frame, ...]
    count: int  # type: ignore[assignment]  # Hides tuple.count, which nothing needs.
    nbytes: int


class Inventory(tuple[InventoryRow, ...]):
    """What `Runtime.inventory` returns: a tuple of `InventoryRow`, the largest first. Printing it gives a table."""

    __slots__ = ()

    def __str__(self) -> str:
        lines = [("Pool", "State", "Count", "Size", "Label", "Made at")]
        for row in self:
            made_at = "".join(describe_frame(frame) for frame in row.stack[:1])
            lines.append((row.pool, row.state, f"{row.count:,}", format_size(row.nbytes), row.label, made_at))
        lines.append(("Total", "", "", format_size(sum(row.nbytes for row in self)), "", ""))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map("{:{}{}}".format, line, "<<>><<", widths)).rstrip() for line in lines)


class _Key(NamedTuple):
    state: str
    label: int = 0
    site: int = 0


class _Claim(NamedTuple):
    rank: int  # The lowest gets a byte. Heaps have negative ones, and a registration has its size.
    start: int
    end: int
    key: _Key


def _shares(start: int, end: int, claims: list[_Claim], rest: _Key) -> Iterator[tuple[_Key, int]]:
    """Deals out the bytes of a range."""
    waiting = sorted(claims, key=lambda claim: -claim.start)
    begun: list[_Claim] = []
    while start < end:
        while waiting and waiting[-1].start <= start:
            heapq.heappush(begun, waiting.pop())
        while begun and begun[0].end <= start:
            heapq.heappop(begun)
        stop = min(end, waiting[-1].start if waiting else end, begun[0].end if begun else end)
        yield begun[0].key if begun else rest, stop - start
        start = stop


def _chunks_in(cache: Cache, arena: Arena) -> list[Chunk[Arena]]:
    return [chunk for chunk in arena.chunks[:] if chunk.table.added and chunk.holds[cache]]


class _Census:
    """Of one pool. `arenas` are those with chunks in it."""

    def __init__(self, cache: Cache, arenas: list[Arena]) -> None:
        self.counts, self.nbytes = Counter[_Key](), Counter[_Key]()
        self._cache = cache
        self._claims = defaultdict[int, list[_Claim]](list)  # By the region's slot.
        regions = look(cache, cache.regions())
        for arena in arenas:
            self._add_heap(arena)
        self._add_registrations()
        for region in regions:
            self._deal(region)

    def _claim(self, slots: Iterable[int], claim: _Claim) -> None:
        self.counts[claim.key] += 1
        for slot in slots:
            self._claims[slot].append(claim)

    def _add_heap(self, arena: Arena) -> None:
        cache = self._cache
        chunks = sorted(_chunks_in(cache, arena), key=lambda each: each.start)
        starts = [chunk.start for chunk in chunks]
        slots = [list(map(region_of, chunk.holds[cache])) for chunk in chunks]
        window = chunks[0].windows[cache] if chunks else 0
        for chunk, own in zip(chunks, slots, strict=True):
            spare = _Key("spare")
            if isinstance(arena, BorrowedArena) and isinstance(chunk, BorrowedChunk):
                spare = _Key("spare", arena.terms.label, sum(each._site for each in chunk.registrations[:1]))
            self._claim(own, _Claim(1 - 2 * chunk.serial, chunk.start + window, chunk.end + window, spare))
        for state, record in arena.contents() if chunks else ():
            start, key = record.address + window, _Key(state, record.label, record.site)
            place = bisect_right(starts, record.address) - 1
            self._claim(slots[place], _Claim(-2 * chunks[place].serial, start, start + record.nbytes, key))

    def _add_registrations(self) -> None:
        cache, records = self._cache, self._cache.tables.records
        for run in records.columns().of_kind(REGISTRATION):
            for index in range(run.start, run.stop):
                record = Record.from_buffer_copy(records.record(index))
                if (record.state & KIND_MASK) != REGISTRATION or record.next != cache.table.number:
                    continue
                start, end = record.address, record.address + record.nbytes
                has_one_hold = record.link and not record.state & LOCKFREE_RECORD
                slots = [region_of(record.link)] if has_one_hold else cache.regions(start, end)
                is_permanent = record.state & (PERMANENT | AWAITED) == PERMANENT
                state = "pinned" if record.state & PINNED else "permanent" if is_permanent else "held"
                key = _Key(state, record.label, record.site)
                self._claim(slots, _Claim(record.nbytes, start, end, key))

    def _deal(self, region: Seen) -> None:
        claims = self._claims.get(region.slot, []) if region.is_held else []
        if claims:
            rest = max(claims).key
        else:
            rest = _Key("idle" if not region.is_held else "spare" if region.kind == CHUNK else "held")
            self.counts[rest] += 1
        for key, nbytes in _shares(region.start, region.end, claims, rest):
            self.nbytes[key] += nbytes


def rows_of(cache: Cache, arenas: list[Arena]) -> Iterator[InventoryRow]:
    if cache.tables.inherited or not cache.table.regions:
        return
    census, ledger = _Census(cache, arenas), cache.tables.ledger
    for key, count in census.counts.items():
        if census.nbytes[key] or key.state != "spare":
            label, stack = ledger.names.owners.get(key.label, ""), ledger.stack(key.site)
            yield InventoryRow(cache.name, cast(State, key.state), label, stack, count, census.nbytes[key])


def bytes_by_state(cache: Cache, arenas: list[Arena]) -> dict[str, int]:
    """The inventory's sums that are also figures. The kernels work them out far faster than rows can be made."""
    sums = Sums()
    borrowed = [arena for arena in arenas if isinstance(arena, BorrowedArena)]
    chunks = [chunk for arena in arenas for chunk in _chunks_in(cache, arena)] if borrowed else []
    extents = sorted((chunk.start + chunk.windows[cache], chunk.nbytes) for chunk in chunks)
    if any(start + nbytes > later for (start, nbytes), (later, _) in pairwise(extents)):
        # One heap lies in a block of another, whose state only the rows know.
        for row in rows_of(cache, arenas):
            name = "held" if row.state in ("permanent", "pinned") else row.state
            if name in ("held", "idle", "viewed"):
                setattr(sums, name, getattr(sums, name) + row.nbytes)
    elif cache.table.regions and not cache.tables.inherited:
        address = SumsAddress(ctypes.addressof(sums))
        sums.held -= sum(arena.reserved_bytes() for arena in borrowed)
        native.add_regions(cache.address, address)
        for arena in arenas:
            for chunk in arena.chunks[:]:
                native.add_blocks(chunk.address, address)
    # Another thread may have changed a heap between two of these steps.
    return {"held_bytes": max(sums.held, 0), "idle_bytes": sums.idle, "viewed_bytes": max(sums.viewed, 0)}
