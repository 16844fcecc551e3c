"""The package's one handle on libc, and the system calls that Python's own modules lack."""

import ctypes
import errno
import mmap
import os
import resource

from mpool._base.alignment import PAGE, align_up

NO_ACCESS, READ_WRITE = 0, mmap.PROT_READ | mmap.PROT_WRITE
ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_NO_RESERVE = 0x4000
_MAY_MOVE = 1
_TABLE_ALIGNMENT = 1 << 21  # So that a table can move to huge pages once it is large.
_CAP_IPC_LOCK = 1 << 14
_MFD_CLOEXEC, _MFD_HUGETLB = 1, 4

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.mremap.restype = ctypes.c_ssize_t
libc.mremap.argtypes = [*[ctypes.c_size_t] * 3, ctypes.c_int]
libc.munmap.argtypes = libc.munlock.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
libc.madvise.argtypes = libc.mprotect.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


def checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def system_call(numbers: dict[str, int], *arguments: int) -> int:
    if (number := numbers.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, f"not supported on {os.uname().machine}")
    return checked(libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def memory_file(name: str, *, hugetlb: bool = False) -> int:
    """Opens a memfd. Pythons built for an old glibc, such as conda-forge's, lack `os.memfd_create`."""
    return checked(libc.memfd_create(name.encode(), _MFD_CLOEXEC | (_MFD_HUGETLB if hugetlb else 0)))


def map_aligned(nbytes: int, alignment: int, skew: int, protection: int) -> int:
    """Maps anonymous memory whose address plus `skew` is a multiple of `alignment`."""
    low = checked(libc.mmap(0, nbytes + alignment, protection, ANONYMOUS | _NO_RESERVE, -1, 0))
    return _trim(low, nbytes, alignment, skew)


def _trim(low: int, nbytes: int, alignment: int, skew: int) -> int:
    start = align_up(low + skew, alignment) - skew
    libc.munmap(low, start - low)
    libc.munmap(start + nbytes, low + alignment - start)
    return start


def reserve_table(nbytes: int) -> int:
    """Zeroed address space that lasts as long as the process, and takes memory only where it is touched."""
    nbytes = align_up(nbytes, PAGE)
    # After mlockall, Linux would lock and fill all of a new mapping. One that is unlocked stays so as it grows.
    seed = checked(libc.mmap(0, PAGE, READ_WRITE, ANONYMOUS | _NO_RESERVE, -1, 0))
    try:
        if libc.madvise(seed, PAGE, mmap.MADV_DONTNEED):  # Linux refuses this for a locked page.
            libc.munlock(seed, PAGE)
        low = checked(libc.mremap(seed, PAGE, nbytes + _TABLE_ALIGNMENT, _MAY_MOVE))
    except OSError:
        libc.munmap(seed, PAGE)
        raise
    address = _trim(low, nbytes, _TABLE_ALIGNMENT, 0)
    libc.madvise(address, nbytes, mmap.MADV_NOHUGEPAGE)
    return address


def memlock_limit() -> int | None:
    """RLIMIT_MEMLOCK, or None where it does not bind this process."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    try:
        with open("/proc/self/status", "rb") as status, open("/proc/self/uid_map", "rb") as uid_map:
            may_lock = int(status.read().partition(b"CapEff:")[2].split()[0], 16) & _CAP_IPC_LOCK
            # A capability held only within a user namespace does not lift the limit.
            return None if may_lock and uid_map.read().split() == [b"0", b"0", b"4294967295"] else limit
    except (OSError, IndexError):
        return limit
