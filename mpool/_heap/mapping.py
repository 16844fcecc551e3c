"""The memory under a chunk."""

import ctypes
import mmap
import os

from btl._spi import Descriptor, when_dropped
from mpool._base import libc
from mpool._base.alignment import PAGE
from mpool._native.loader import native, symbol_address

_FIXED, _HUGETLB = 0x10, 0x40000
_MBIND = {"x86_64": 237, "aarch64": 235, "ppc64le": 259, "riscv64": 235}
_MPOL_BIND = 2


class Memory:
    """What a chunk lies in. It stays in place while this object lives."""

    start: int
    file: Descriptor | None = None  # The memfd behind a shared mapping.

    def close_descriptor(self) -> None:
        file, self.file = self.file, None
        if file:
            file.close()


def _close(file: Descriptor, _: int) -> None:
    file.close()


class Mapping(Memory):
    """Unmapped when the last reference to it goes, so whatever may still touch it holds one."""

    def __init__(
        self, nbytes: int, alignment: int = PAGE, skew: int = 0, shared: bool = False, hugetlb: bool = False
    ) -> None:
        """`start + skew` is a multiple of `alignment`."""
        self.nbytes = nbytes
        fd, flags = -1, libc.ANONYMOUS | (_HUGETLB * hugetlb)
        if shared:
            self.file = Descriptor(fd := libc.memory_file("mpool", hugetlb=hugetlb))
            when_dropped(self, native.call_to_the_end, _close, self.file)
            os.ftruncate(fd, nbytes)
            flags = mmap.MAP_SHARED
        if alignment <= PAGE:
            self._own(libc.checked(libc.libc.mmap(0, nbytes, libc.READ_WRITE, flags, fd, 0)))
        else:
            self._own(libc.map_aligned(nbytes, alignment, skew, libc.NO_ACCESS))
            libc.checked(libc.libc.mmap(self.start, nbytes, libc.READ_WRITE, flags | _FIXED, fd, 0))

    def _own(self, start: int) -> None:
        self.start = start
        self._capsule = native.own_mapping(start, self.nbytes, symbol_address("unmap_capsule"))

    def ask_for_huge_pages(self) -> None:
        libc.checked(libc.libc.madvise(self.start, self.nbytes, mmap.MADV_HUGEPAGE))

    def bind(self, node: int) -> None:
        mask = (ctypes.c_uint64 * 17)()
        mask[node // 64] = 1 << (node % 64)
        libc.system_call(_MBIND, self.start, self.nbytes, _MPOL_BIND, ctypes.addressof(mask), 1025, 0)
