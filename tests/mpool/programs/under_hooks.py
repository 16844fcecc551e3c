"""What the cache does under monitor="hooks", with userfaultfd blocked.

Usage: under_hooks.py CASE
"""

import ctypes
import mmap
import os
import sys
import tempfile

from surroundings import block_system_call

import mpool
from memory import (
    MREMAP_FIXED,
    MREMAP_MAYMOVE,
    address_of,
    bytes_seen_by,
    counting,
    libc,
    map_pages,
    pinned_slots,
    touch,
)
from mpool._freshness.userfaultfd import _USERFAULTFD
from support import PAGE

MADV_DONTNEED_LOCKED, MADV_GUARD_INSTALL, MADV_GUARD_REMOVE = 24, 102, 103
SHM_REMAP = 0o40000
libc.shmat.restype = ctypes.c_size_t


def hits(pool):
    """The two writes mark the hits in a trace."""
    address = map_pages(4)
    pool.register_range(address, PAGE).release()
    os.write(1, b"from ")
    for _ in range(99):
        pool.register_range(address, PAGE).release()
    os.write(1, b"to ")
    print(pool.stats().hits)


def only_the_request(pool):
    address = map_pages(64)
    for page in range(32):  # A pattern that invites registering ahead.
        touch(pool, address + page * PAGE, PAGE)
        assert (
            max(start + nbytes for start, nbytes in pinned_slots(pool.device)) == address + (page + 1) * PAGE
        )


def shared_and_file_mappings(_):
    with tempfile.TemporaryFile() as file, mpool.Runtime([counting()], monitor="hooks") as runtime:
        file.truncate(PAGE)
        pool = runtime.pool()
        for descriptor, flags in (
            (-1, mmap.MAP_SHARED),
            (file.fileno(), mmap.MAP_SHARED),
            (file.fileno(), mmap.MAP_PRIVATE),
        ):
            with mmap.mmap(descriptor, PAGE, flags) as mapping:
                address = address_of(mapping)
                assert [touch(pool, address, PAGE) for _ in range(2)] == [False, True]
            pool.progress()
            assert pool.stats().regions == 0


def raw_munmap(address):
    assert (
        libc.syscall({"x86_64": 11}.get(os.uname().machine, 215), *map(ctypes.c_long, (address, PAGE))) == 0
    )
    assert libc.mmap(address, PAGE, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0) == address


def dontneed_locked(address):
    libc.madvise(address, PAGE, MADV_DONTNEED_LOCKED)  # An older kernel refuses it, and the pages stay.


def guard(address):
    libc.madvise(address, PAGE, MADV_GUARD_INSTALL)
    libc.madvise(address, PAGE, MADV_GUARD_REMOVE)


def shm_remap(address):
    segment = libc.shmget(0, PAGE, 0o1600)
    attached = libc.shmat(segment, ctypes.c_size_t(address), SHM_REMAP)
    libc.shmctl(segment, 0, None)
    assert attached == address


def mremap_onto(address):
    assert libc.mremap(map_pages(1), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, address) == address


def replaced_by(pool):
    address = map_pages(1)
    ctypes.memmove(address, b"old!", 4)
    assert [touch(pool, address, PAGE) for _ in range(2)] == [False, True]
    globals()[sys.argv[2]](address)
    ctypes.memmove(address, b"new!", 4)
    with pool.register_range(address, PAGE) as registration:
        print(bytes_seen_by(pool, registration, 4).decode())


def a_growing_heap(pool):
    """The last page of the heap is held while the heap grows from the middle of it."""
    libc.sbrk.restype = ctypes.c_size_t
    address = libc.sbrk(100)
    with pool.register_range(address, 100):
        libc.sbrk(PAGE)
        assert touch(pool, address, 100)


block_system_call(_USERFAULTFD[os.uname().machine])
with mpool.Runtime("uring", monitor="hooks") as runtime:
    globals()[sys.argv[1]](runtime.pool())
assert runtime.finalize().ok
