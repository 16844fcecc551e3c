"""Fills an RLIMIT_MEMLOCK of 8 MiB, and prints the error for one more registration."""

import ctypes

import pytest

import mpool
from memory import become_unprivileged, libc, private_map
from support import PAGE, MiB

PR_SET_THP_DISABLE = 41

# Where huge pages are on for all memory, a buffer may get one, and the error would then name that charge too.
assert libc.prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
mpool.Runtime("uring").finalize()
become_unprivileged(8 * MiB)
with mpool.Runtime("uring") as runtime:
    pool = runtime.pool()
    buffers = [private_map(MiB // PAGE) for _ in range(20)]
    for buffer in buffers:
        pool.register(buffer).release()
    assert pool.stats().registered_bytes <= 2 * MiB
    # Each has a line of its own, since the error groups registrations by line.
    with (
        pool.register(private_map(4 * MiB // PAGE)),  # The largest.
        pool.register(buffers[0]),
        pool.register(buffers[1]),
        pytest.raises(mpool.LimitError) as refused,
    ):
        pool.register(private_map(4 * MiB // PAGE))
    print(refused.value)
