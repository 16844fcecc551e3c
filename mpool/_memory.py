"""Mappings of our own: the kernels' tables, and the memory of chunks."""

import ctypes
import errno
import mmap
import os
import weakref

from mpool._native.layout import PAGE
from mpool._native.loader import native

_NONE, _READ_WRITE = 0, mmap.PROT_READ | mmap.PROT_WRITE
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_FIXED, _NO_RESERVE, _HUGETLB = 0x10, 0x4000, 0x40000
_MBIND = {"x86_64": 237, "aarch64": 235, "ppc64le": 259, "riscv64": 235}
_MPOL_BIND = 2
_TABLE_ALIGNMENT = 1 << 21  # So that a table can move to huge pages once it is large.

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


def checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def system_call(numbers: dict[str, int], *arguments: int) -> int:
    if (number := numbers.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, f"not supported on {os.uname().machine}")
    return checked(libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def _map_aligned(nbytes: int, alignment: int, skew: int, protection: int) -> int:
    low = checked(libc.mmap(0, nbytes + alignment, protection, _ANONYMOUS | _NO_RESERVE, -1, 0))
    start = round_up(low + skew, alignment) - skew
    libc.munmap(low, start - low)
    libc.munmap(start + nbytes, low + alignment - start)
    return start


def reserve_table(nbytes: int) -> int:
    """Zeroed address space that lasts as long as the process, and takes memory only where it is touched."""
    address = _map_aligned(round_up(nbytes, PAGE), _TABLE_ALIGNMENT, 0, _READ_WRITE)
    libc.madvise(address, nbytes, mmap.MADV_NOHUGEPAGE)
    return address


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


class Mapping:
    """Unmapped when the last reference to it goes, so whatever may still touch it holds one."""

    fd = -1

    def __init__(
        self,
        nbytes: int,
        *,
        alignment: int = PAGE,
        skew: int = 0,
        shared: bool = False,
        hugetlb: bool = False,
    ) -> None:
        """`start + skew` is a multiple of `alignment`."""
        self.nbytes = nbytes
        flags = _ANONYMOUS | _HUGETLB * hugetlb
        if shared:
            self.fd = os.memfd_create("mpool", os.MFD_CLOEXEC | os.MFD_HUGETLB * hugetlb)
            self._close = weakref.finalize(self, os.close, self.fd)
            os.ftruncate(self.fd, nbytes)
            flags = mmap.MAP_SHARED
        if alignment <= PAGE:
            self._own(checked(libc.mmap(0, nbytes, _READ_WRITE, flags, self.fd, 0)))
        else:
            self._own(_map_aligned(nbytes, alignment, skew, _NONE))
            checked(libc.mmap(self.start, nbytes, _READ_WRITE, flags | _FIXED, self.fd, 0))

    def _own(self, start: int) -> None:
        self.start = start
        self._capsule = native.own_mapping(start, self.nbytes, native.address("mpool_unmap_capsule"))

    def ask_for_huge_pages(self) -> None:
        checked(libc.madvise(self.start, self.nbytes, mmap.MADV_HUGEPAGE))

    def bind(self, node: int) -> None:
        mask = (ctypes.c_uint64 * 17)()
        mask[node // 64] = 1 << node % 64
        system_call(_MBIND, self.start, self.nbytes, _MPOL_BIND, ctypes.addressof(mask), 1025, 0)

    def close_descriptor(self) -> None:
        if self.fd >= 0:
            self.fd = -1
            self._close()
