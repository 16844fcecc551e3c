"""Prints the bytes that io_uring moves after the pages behind a cached address have been replaced.

Usage: pages_change_hands.py CHANGE CACHE_MODE [MONITOR]

Each change yields an address twice, with other pages behind it the second time.
"""

import ctypes
import mmap
import os
import sys

import mpool
from memory import MREMAP_FIXED, MREMAP_MAYMOVE, bytes_seen_by, libc, map_pages
from mpool._base.libc import memory_file
from support import PAGE

SIZE = 16 * PAGE


def munmap():
    yield (address := map_pages(16))
    libc.munmap(address, SIZE)
    yield map_pages(16, at=address)


def map_fixed():
    yield (address := map_pages(16))
    yield map_pages(16, at=address)


def mremap():
    yield (address := map_pages(16))
    libc.mremap(address, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, map_pages(16))
    yield map_pages(16, at=address)


def madvise():
    yield (address := map_pages(16))
    libc.madvise(address, SIZE, mmap.MADV_DONTNEED)
    yield address


def heap_trimming():
    libc.mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD
    libc.mallopt(-1, 1 << 16)  # M_TRIM_THRESHOLD
    block = libc.malloc(8 << 20)
    yield block + (4 << 20)
    libc.free(block)
    libc.malloc_trim(0)
    assert abs(libc.malloc(8 << 20) - block) < 1 << 20
    yield block + (4 << 20)


def realloc():
    block = libc.malloc(64 << 20)
    yield block + (1 << 20)
    assert libc.realloc(block, PAGE) == block == libc.realloc(block, 64 << 20)
    yield block + (1 << 20)


def torch_resize():
    import torch

    storage = torch.empty(64 << 20, dtype=torch.uint8).untyped_storage()
    yield (address := storage.data_ptr() + (32 << 20))
    storage.resize_(0)
    storage.resize_(64 << 20)
    assert 0 < address - storage.data_ptr() < 63 << 20
    yield address


with mpool.Runtime("uring", cache=sys.argv[2], monitor=[*sys.argv, "auto"][3]) as runtime:
    pool = runtime.pool()
    pool.register_range(map_pages(1), 1).release()
    for address, text in zip(globals()[sys.argv[1]](), [b"old!", b"new!"], strict=True):
        ctypes.memmove(address, text, 4)
        with pool.register_range(address, PAGE) as registration:
            written = bytes_seen_by(pool, registration, 4)
            file = memory_file("source")
            os.write(file, b"read")
            pool.device.read_fixed(file, address + 4, 4, registration.key)
        arrived = ctypes.string_at(address + 4, 4) == b"read"
    print(written, arrived)
