"""The program's own memory, as a scenario maps, replaces and touches it."""

import ctypes
import io
import mmap
import os

from mpool._base.alignment import PAGE, align_up
from mpool._base.libc import NO_ACCESS, READ_WRITE, checked, libc, memory_file

_FIXED, _NO_RESERVE = 0x10, 0x4000
_MOVE_TO = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_PIECE = 1 << 20

_SIZE, _ADDRESS = ctypes.c_size_t, ctypes.c_ssize_t

# Prototypes of our own leave the declarations on the package's handle as they are.
_malloc = ctypes.CFUNCTYPE(_ADDRESS, _SIZE, use_errno=True)(("malloc", libc))
_free = ctypes.CFUNCTYPE(None, _SIZE)(("free", libc))
_mremap = ctypes.CFUNCTYPE(_ADDRESS, _SIZE, _SIZE, _SIZE, ctypes.c_int, _SIZE, use_errno=True)(
    ("mremap", libc)
)


def _map(address: int, nbytes: int, protection: int, sharing: int = mmap.MAP_PRIVATE) -> int:
    flags = sharing | mmap.MAP_ANONYMOUS | _NO_RESERVE | (_FIXED * bool(address))
    return checked(libc.mmap(address, nbytes, protection, flags, -1, 0))


class Pages:
    """A mapping. Its addresses stay reserved while it lives, so that `remap` never lands on someone else's."""

    _reserved = (0, 0)
    _unmap = libc.munmap

    def __init__(self, nbytes: int, room: int, kind: str, alignment: int) -> None:
        self.is_shared, self.is_readonly = kind == "shared", kind == "readonly"
        self._protection = {"readonly": mmap.PROT_READ, "device": NO_ACCESS}.get(kind, READ_WRITE)
        self._sharing = mmap.MAP_SHARED if kind == "shared" else mmap.MAP_PRIVATE
        alignment = max(alignment, PAGE)
        self.room = align_up(max(nbytes, room), alignment)
        length = self.room + alignment - PAGE
        self._reserved = _map(0, length, NO_ACCESS), length
        self.address = align_up(self._reserved[0], alignment)
        self.remap(self.address, align_up(nbytes, alignment))

    def remap(self, address: int, nbytes: int) -> None:
        _map(address, nbytes, self._protection, self._sharing)

    def unmap(self, address: int, nbytes: int) -> None:
        """The kernel unmaps what a fixed mapping replaces, and reports it as it does a munmap."""
        _map(address, nbytes, NO_ACCESS)

    def discard(self, address: int, nbytes: int) -> None:
        checked(libc.madvise(address, nbytes, mmap.MADV_DONTNEED))

    def move(self, address: int, nbytes: int) -> None:
        """mremap takes the pages elsewhere, as realloc may, and new ones are mapped in their place."""
        elsewhere = _map(0, nbytes, NO_ACCESS)
        try:
            checked(_mremap(address, nbytes, nbytes, _MOVE_TO, elsewhere))
            self.remap(address, nbytes)
        finally:
            libc.munmap(elsewhere, nbytes)

    def __del__(self) -> None:
        if self._reserved[1]:
            self._unmap(*self._reserved)


class HeapMemory:
    """From malloc. Freeing it also trims the heap, so its pages go back to the kernel."""

    address = 0

    def __init__(self, nbytes: int) -> None:
        self.room = nbytes
        self.allocate()

    def allocate(self) -> None:
        self.address = checked(_malloc(self.room) or -1)

    def free(self) -> None:
        address, self.address = self.address, 0
        _free(address)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)

    def __del__(self) -> None:
        if self.address:
            _free(self.address)


def buffer_at(address: int, nbytes: int) -> "ctypes.Array[ctypes.c_ubyte]":
    return (ctypes.c_ubyte * nbytes).from_address(address)


def scratch_file() -> io.FileIO:
    """A file in memory. Copying through one turns a bad address into an OSError instead of a crash."""
    return io.FileIO(memory_file("scenario"), "r+")


def load(address: int, nbytes: int) -> bytes:
    with scratch_file() as file:
        while (done := file.tell()) < nbytes:
            file.write(buffer_at(address + done, nbytes - done))
        return os.pread(file.fileno(), nbytes, 0)


def store(address: int, data: bytes) -> None:
    with scratch_file() as file:
        os.pwrite(file.fileno(), data, 0)
        while (done := file.tell()) < len(data):
            file.readinto(buffer_at(address + done, len(data) - done))


def pieces(address: int, nbytes: int) -> list[tuple[int, int]]:
    """Cuts a range into pieces, so that data of any size is handled in bounded memory."""
    return [
        (start, min(_PIECE, address + nbytes - start)) for start in range(address, address + nbytes, _PIECE)
    ]
