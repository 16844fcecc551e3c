"""Mapping a block of a memfd-backed pool in another process."""

import mmap
import os
import weakref
from functools import partial
from typing import NamedTuple

from mpool._base.errors import MpoolError
from mpool._heap.mapping import Memory

# Each chunk is mapped once, for as long as any view of it lives. A mapping keeps its file's inode from reuse.
_mapped: dict[tuple[str, int], weakref.ref[mmap.mmap]] = {}


def _map_chunk(path: str, inode: int) -> mmap.mmap | None:
    reference = _mapped.get((path, inode))
    if (chunk := reference() if reference else None) is None or chunk.closed:
        with open(path, "r+b") as file:
            if os.fstat(file.fileno()).st_ino != inode:
                return None
            chunk = mmap.mmap(file.fileno(), 0)
        _mapped[path, inode] = weakref.ref(chunk, partial(_mapped.pop, (path, inode)))
    return chunk


class SharedBlock(NamedTuple):
    """What `Block.share` returns: plain data, to be sent to another process of the same user on the same host."""

    pid: int
    fd: int
    inode: int
    offset: int
    nbytes: int

    def map(self) -> memoryview:
        """Maps the block into this process, and returns its bytes. They are the block's only until it is freed.

        Raises `MpoolError` if its process has ended, or has given the memory back.
        """
        path = f"/proc/{int(self.pid)}/fd/{int(self.fd)}"
        try:
            # The number may have gone to another file since, and opening that could have effects of its own.
            is_there = os.readlink(path).startswith("/memfd:mpool") and os.stat(path).st_ino == self.inode
            if is_there and (chunk := _map_chunk(path, self.inode)) is not None:
                if not 0 <= self.offset < self.offset + self.nbytes <= len(chunk):
                    raise MpoolError(f"cannot map {self}: its chunk has only {len(chunk)} bytes")
                return memoryview(chunk)[self.offset : self.offset + self.nbytes]
        except OSError as error:
            raise MpoolError(
                f"cannot map the block of process {self.pid}: {error.strerror} ({path})"
            ) from error
        raise MpoolError(f"cannot map the block of process {self.pid}: its memory was given back")


def share(mapping: Memory, address: int, nbytes: int) -> SharedBlock:
    if mapping.file is None:
        raise MpoolError(
            "this block is private to its process; start the Runtime with shared=True. "
            "For a heap over your own shared memory, send that and block.offset."
        )
    if (fd := mapping.file.fileno()) < 0:
        raise MpoolError(
            "this block cannot be shared: the program has closed the file descriptor of its memory"
        )
    return SharedBlock(os.getpid(), fd, os.fstat(fd).st_ino, address - mapping.start, nbytes)
