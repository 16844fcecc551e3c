"""A chunk: one mapping of a heap, registered once with each of its pools."""

import ctypes
import errno
import os
from typing import TYPE_CHECKING

from mpool._errors import LimitError, MpoolError
from mpool._memory import Mapping, huge_page_bytes, round_up, why_no_transparent_pages
from mpool._native import layout
from mpool._native.layout import PAGE
from mpool._native.loader import native
from mpool._request import Options
from mpool._sizes import format_size

if TYPE_CHECKING:
    from mpool._arena import Arena
    from mpool._cache import Cache
    from mpool._context import Context


class Backing:
    """Maps memory as the settings ask. What the machine cannot give is done without, and the reason is kept."""

    def __init__(self, context: "Context") -> None:
        self._context = context
        settings = context.settings
        self.unit = PAGE if settings.huge_pages == "off" else huge_page_bytes(settings.huge_pages)
        node, nodes = settings.numa_node, "/sys/devices/system/node"
        if node is not None and not os.path.isdir(f"{nodes}/node{node}") and (node or os.path.isdir(nodes)):
            raise ValueError(f"numa_node is {node}, and this machine has no such node")

    def map(self, nbytes: int, alignment: int, skew: int) -> Mapping:
        settings, fall_back = self._context.settings, self._context.fall_back
        mapping = None
        if settings.huge_pages == "explicit":
            try:
                mapping = Mapping(nbytes, alignment=alignment, shared=settings.shared, hugetlb=True)
            except OSError as error:
                fall_back(
                    f"explicit huge pages are not to be had ({error.strerror}; see the sysctl vm.nr_hugepages), "
                    "so chunks ask for transparent ones"
                )
        if mapping is None:
            mapping = self._map_ordinary(nbytes, alignment, skew)
        if settings.numa_node is not None:
            try:
                mapping.bind(settings.numa_node)
            except OSError as error:
                fall_back(
                    f"chunks cannot be bound to NUMA node {settings.numa_node} (mbind: {error.strerror})"
                )
        return mapping

    def _map_ordinary(self, nbytes: int, alignment: int, skew: int) -> Mapping:
        settings = self._context.settings
        try:
            mapping = Mapping(nbytes, alignment=alignment, skew=skew, shared=settings.shared)
        except OSError as error:
            message = f"cannot map {format_size(nbytes)}: {error.strerror}"
            if error.errno in (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE):
                raise LimitError(message, status=error.errno) from error
            raise MpoolError(message) from error
        if settings.huge_pages != "off":
            if reason := why_no_transparent_pages(settings.shared):
                self._context.fall_back(
                    f"transparent huge pages are off ({reason}), so chunks have ordinary pages"
                )
            else:
                mapping.ask_for_huge_pages()
        return mapping


class Chunk:
    def __init__(self, arena: "Arena", nbytes: int) -> None:
        self.arena = arena
        self.nbytes = nbytes
        self.start = self.end = 0
        self.is_reserved = False
        self.holds: dict[Cache, list[int]] = {cache: [] for cache in arena.caches}
        # Once the heap is closed: the addresses of the blocks not yet freed, and those that C may hold.
        self.survivors: set[int] = set()
        self.exposed_survivors: set[int] = set()
        self.table = layout.Chunk()
        self.address = ctypes.addressof(self.table)

    def map(self, backing: Backing, alignment: int, skew: int) -> None:
        self.mapping = backing.map(self.nbytes, alignment, skew)
        self._page_map = Mapping(round_up(4 * (self.nbytes // PAGE), PAGE))
        self.start, self.end = self.mapping.start, self.mapping.start + self.nbytes
        self.table.start, self.table.nbytes, self.table.page_map = (
            self.start,
            self.nbytes,
            self._page_map.start,
        )

    def register(self) -> None:
        for cache, holds in self.holds.items():
            cache.operate(holds, self._register_with, cache, holds)

    def _register_with(self, cache: "Cache", holds: list[int]) -> None:
        native.settle()
        native.invalidate(cache.address, self.start, self.end)  # The pages are new, whatever was cached here.
        cache.hold(holds, self.start, self.end, Options(cache.access, "chunk", False, None, "host"))

    def deregister(self) -> None:
        """Each cache keeps the mapping until it has deregistered it."""
        for cache, holds in self.holds.items():
            if holds:
                native.drop_holds(cache.address, holds, 0, True)
                cache.drain.keep(self.mapping)
        for cache in self.holds:
            cache.catch_up()
