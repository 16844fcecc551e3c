"""A chunk: one mapping of a heap, registered once with each of its pools."""

import ctypes
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from mpool._base.alignment import PAGE, align_up
from mpool._base.request import Options
from mpool._cache.cache import Cache
from mpool._cache.index import region_of
from mpool._cache.miss import hold
from mpool._cache.region_kinds import watch_chunks
from mpool._heap.mapping import Mapping, Memory
from mpool._native import layout
from mpool._native.functions import ChunkAddress
from mpool._native.loader import native

_Arena = TypeVar("_Arena")
_serials = count(1)


class FormerHolds(NamedTuple):
    """Regions from before a chunk lost pages, and the blocks that still use their keys."""

    cache: Cache
    holds: list[int]
    tickets: set[int]


class Chunk(Generic[_Arena]):
    def __init__(self, arena: _Arena, caches: tuple[Cache, ...], nbytes: int) -> None:
        self.arena = arena
        self.nbytes = nbytes
        # Where one chunk lies in a block of another, the inner one is the later.
        self.serial = next(_serials)
        self.start = self.end = 0
        # Added to an address, each gives its place in that cache's tree.
        self.windows = dict.fromkeys(caches, 0)
        self.is_reserved = False
        self.holds: dict[Cache, list[int]] = {cache: [] for cache in caches}
        self.former: list[FormerHolds] = []
        self.leaving: set[int] = set()  # The tickets of the blocks that are asking for new regions.
        self.renewers: dict[Cache, int] = {}  # The thread that is registering it again.
        # Once the heap is closed: the addresses of the blocks not yet freed, and those that C may hold.
        self.survivors: set[int] = set()
        self.exposed_survivors: set[int] = set()
        self._key: object = None  # It keeps the table's `key` alive.
        self.table = layout.Chunk()
        self.address = ChunkAddress(ctypes.addressof(self.table))

    def place(self, mapping: Memory) -> None:
        self.mapping = mapping
        map_bytes = 4 * (self.nbytes // PAGE + 2)
        self._page_maps = Mapping(align_up(2 * map_bytes, PAGE))
        self.start, self.end = mapping.start, mapping.start + self.nbytes
        table = self.table
        table.start, table.nbytes = self.start, self.nbytes
        table.mapping, table.page_map = id(mapping), self._page_maps.start
        table.lost_pages = table.page_map + map_bytes

    def register(self) -> None:
        for cache, holds in self.holds.items():
            cache.operate(holds, self._register_with, cache, holds)

    def _register_with(self, cache: Cache, holds: list[int]) -> None:
        native.sync_unmap_events()
        native.invalidate(cache.address, self.start, self.end)  # The pages are new, whatever was cached here.
        self.hold_with(cache, holds)

    def hold_with(self, cache: Cache, holds: list[int]) -> None:
        watch_chunks(cache)
        hold(cache, holds, self.start, self.end, Options(cache.access, "chunk", False, None, "host"))

    def holds_under(self, cache: Cache, holds: list[int], start: int, nbytes: int) -> list[int]:
        """Those of them that a block needs: one, if any region has all of it."""
        holds, start = holds[:], start + self.windows[cache]
        if len(holds) < 2 or not cache.table.open:
            return holds
        end, regions = start + nbytes, {hold: cache.tables.region(region_of(hold)) for hold in holds}
        covering = [hold for hold, region in regions.items() if region.start <= start and end <= region.end]
        return covering[:1] or [
            hold for hold, region in regions.items() if region.start < end and start < region.end
        ]

    def remember_key(self, key: object, losses: int) -> None:
        """Lets the compiled `Block.key` answer from now on, if every block of this chunk has this key.

        `losses` is what the table's count was before the key was found.
        """
        ((cache, holds),), table = self.holds.items(), self.table
        if len(holds := holds[:]) == 1:
            entry = key, region_of(holds[0]), cache.address, id(key)
            # What follows has no call, so no other thread can renew the chunk in between.
            if not (table.key or table.is_stale or self.former) and table.losses == losses:
                self._key, table.key_region, table.key_cache, table.key = entry

    def deregister(self) -> None:
        """Each cache keeps the mapping until it has deregistered it."""
        for cache, holds in [*self.holds.items(), *[former[:2] for former in self.former[:]]]:
            if holds and not cache.table.open:
                cache.queue.keep_for_teardown(self.mapping)
            if holds:
                native.release_holds(cache.address, holds, self.mapping, layout.UNDO)
        for cache in self.holds:
            cache.queue.catch_up()
