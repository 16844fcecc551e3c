"""A chunk: one mapping of a heap, registered once with each of its pools."""

import ctypes
from typing import Generic, TypeVar

from mpool._base.alignment import PAGE, align_up
from mpool._base.request import Options
from mpool._cache.cache import Cache
from mpool._cache.index import region_of
from mpool._cache.miss import hold
from mpool._heap.mapping import Mapping, Memory
from mpool._native import layout
from mpool._native.functions import ChunkAddress
from mpool._native.loader import native

_Arena = TypeVar("_Arena")


class Chunk(Generic[_Arena]):
    def __init__(self, arena: _Arena, caches: tuple[Cache, ...], nbytes: int) -> None:
        self.arena = arena
        self.nbytes = nbytes
        self.start = self.end = 0
        self.is_reserved = False
        self.holds: dict[Cache, list[int]] = {cache: [] for cache in caches}
        # Once the heap is closed: the addresses of the blocks not yet freed, and those that C may hold.
        self.survivors: set[int] = set()
        self.exposed_survivors: set[int] = set()
        self._keys: list[object] = []  # It keeps the table's `key` alive.
        self.table = layout.Chunk()
        self.address = ChunkAddress(ctypes.addressof(self.table))

    def place(self, mapping: Memory) -> None:
        self.mapping = mapping
        self._page_map = Mapping(align_up(4 * (self.nbytes // PAGE), PAGE))
        self.start, self.end = mapping.start, mapping.start + self.nbytes
        table = self.table
        table.start, table.nbytes = self.start, self.nbytes
        table.mapping, table.page_map = id(mapping), self._page_map.start

    def register(self) -> None:
        for cache, holds in self.holds.items():
            cache.operate(holds, self._register_with, cache, holds)

    def _register_with(self, cache: Cache, holds: list[int]) -> None:
        native.sync_unmap_events()
        native.invalidate(cache.address, self.start, self.end)  # The pages are new, whatever was cached here.
        hold(cache, holds, self.start, self.end, Options(cache.access, "chunk", False, None, "host"))

    def remember_key(self, key: object) -> None:
        """Lets the compiled `Block.key` answer from now on, if every block of this chunk has this key."""
        ((cache, holds),) = self.holds.items()
        if len(holds := holds[:]) == 1 and not self.table.key:
            self._keys.append(key)
            self.table.key_region, self.table.key_cache = region_of(holds[0]), cache.address
            self.table.key = id(key)

    def deregister(self) -> None:
        """Each cache keeps the mapping until it has deregistered it."""
        for cache, holds in self.holds.items():
            if holds and not cache.table.open:
                cache.queue.keep_for_teardown(self.mapping)
            if holds:
                native.release_holds(cache.address, holds, self.mapping, layout.UNDO)
        for cache in self.holds:
            cache.queue.catch_up()
