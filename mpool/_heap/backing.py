"""Mapping a chunk's memory as the settings ask: with huge pages, on a NUMA node, or shared."""

import errno
import os
from types import SimpleNamespace

from leakcheck._spi import format_size
from mpool._base.alignment import PAGE
from mpool._base.caller import warn
from mpool._base.errors import LimitError, MpoolError
from mpool._heap.mapping import Mapping


def huge_page_bytes(kind: str) -> int:
    try:
        if kind == "transparent":
            with open("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") as file:
                return int(file.read())
        with open("/proc/meminfo") as file:
            return int(file.read().partition("Hugepagesize:")[2].split()[0]) << 10
    except (OSError, IndexError):
        return 2 << 20


def why_no_transparent_pages(shared: bool) -> str | None:
    path = f"/sys/kernel/mm/transparent_hugepage/{'shmem_enabled' if shared else 'enabled'}"
    try:
        with open(path) as file:
            mode = file.read().partition("[")[2].partition("]")[0]
    except OSError:
        return "this kernel has none"
    return f"{path} is {mode!r}" if mode in ("never", "deny") else None


class Backing:
    """Maps memory as the settings ask. What the machine cannot give is done without, with one warning."""

    def __init__(self, settings: SimpleNamespace) -> None:
        self._settings = settings
        self._fallbacks: set[str] = set()
        self.unit = PAGE if settings.huge_pages == "off" else huge_page_bytes(settings.huge_pages)
        node, nodes = settings.numa_node, "/sys/devices/system/node"
        if node is not None and not os.path.isdir(f"{nodes}/node{node}") and (node or os.path.isdir(nodes)):
            raise ValueError(f"numa_node is {node}, and this machine has no such node")

    def _fall_back(self, reason: str) -> None:
        if reason not in self._fallbacks:
            self._fallbacks.add(reason)
            warn(reason)

    def map(self, nbytes: int, alignment: int, skew: int) -> Mapping:
        settings, fall_back = self._settings, self._fall_back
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
        settings = self._settings
        try:
            mapping = Mapping(nbytes, alignment=alignment, skew=skew, shared=settings.shared)
        except OSError as error:
            message = f"cannot map {format_size(nbytes)}: {error.strerror}"
            if error.errno in (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE):
                raise LimitError(message, status=error.errno) from error
            raise MpoolError(message) from error
        if settings.huge_pages != "off":
            if reason := why_no_transparent_pages(settings.shared):
                self._fall_back(f"transparent huge pages are off ({reason}), so chunks have ordinary pages")
            else:
                mapping.ask_for_huge_pages()
        return mapping
