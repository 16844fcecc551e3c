"""Pages are discarded while the hooks are not trusted. The bytes that io_uring reads must be the new ones."""

import ctypes
import mmap
import os
import sys

from replacing import helper

import mpool
from memory import address_of, bytes_seen_by, libc, map_pages, private_map, touch, wait_until
from mpool._base.libc import memory_file
from mpool._freshness.patches import libc_address
from mpool._native.layout import ProcessTables
from mpool._state.tables import process_tables
from support import PAGE


def lapse():
    libc.mprotect(libc_address("munmap") & -PAGE, PAGE, mmap.PROT_READ | mmap.PROT_EXEC)  # As a patcher does.


def discard_in_a_lapse(mapping):
    lapse()
    mapping.madvise(mmap.MADV_DONTNEED)
    mapping[:64] = b"n" * 64


def a_batch_over_both_monitors(pool):
    watched, hooked = private_map(1), private_map(1)
    hooked.madvise(mmap.MADV_DONTFORK)  # So that the two do not merge.
    addresses = [address_of(watched), address_of(hooked)]
    pool.register(hooked).release()
    pool.register_range(addresses[0], PAGE).release()
    discard_in_a_lapse(hooked)
    with pool.register_many(addresses, PAGE) as batch, pool.register(hooked) as registration:
        assert bytes_seen_by(pool, registration) == b"n" * 64 and batch.keys[1] == registration.key


def a_pin(pool):
    pool.pin(mapping := private_map(1))
    discard_in_a_lapse(mapping)
    assert bytes_seen_by(pool, pin := pool.pin(mapping)) == b"n" * 64
    assert pool.pin(mapping).generation == pin.generation


def a_file_mapping(pool):
    """The file is as it was when the hooks are trusted again, and its address has other pages."""
    os.ftruncate(file := memory_file("old"), PAGE)
    address = libc.mmap(0, PAGE, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file, 0)
    wait_until(lambda: touch(pool, address, PAGE))
    lapse()
    ctypes.memset(map_pages(1, at=address), ord("n"), 64)
    pool.register(private_map(1)).release()
    with pool.register_range(address, PAGE) as registration:
        assert bytes_seen_by(pool, registration) == b"n" * 64


def a_chunk(pool):
    """Nothing tests the hooks again in a program that only allocates."""
    lock = ctypes.addressof(process_tables().header) + ProcessTables.lock.offset
    with pool.alloc(4 * PAGE, alignment=PAGE) as block:
        address = block.address
        touch(pool, other := map_pages(1), PAGE)
        helper.discard_holding(ctypes.c_size_t(lock), ctypes.c_size_t(other))
    libc.madvise(address, 4 * PAGE, mmap.MADV_DONTNEED)
    with pool.alloc(4 * PAGE, alignment=PAGE) as block:
        ctypes.memset(block.address, ord("n"), 64)
        assert bytes_seen_by(pool, block) == b"n" * 64


with mpool.Runtime("uring", monitor="hooks" if sys.argv[1] == "a_chunk" else "auto") as runtime:
    globals()[sys.argv[1]](runtime.pool())
assert runtime.finalize().ok
