"""Pages are discarded while the hooks are not trusted. The bytes that io_uring reads must be the new ones."""

import mmap
import sys

import mpool
from memory import address_of, bytes_seen_by, libc, private_map
from mpool._freshness.patches import libc_address
from support import PAGE


def discard_in_a_lapse(mapping):
    libc.mprotect(libc_address("munmap") & -PAGE, PAGE, mmap.PROT_READ | mmap.PROT_EXEC)  # As a patcher does.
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


with mpool.Runtime("uring") as runtime:
    globals()[sys.argv[1]](runtime.pool())
assert runtime.finalize().ok
