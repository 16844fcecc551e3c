"""Two threads get memory from mmap and from malloc, read into it through io_uring, and give it back.

Usage: allocator_race.py ROUNDS [blocked]. With `blocked`, userfaultfd is.
"""

import ctypes
import os
import sys
import threading

import mpool
from confining import USERFAULTFD, block_system_call
from memory import libc, map_pages
from mpool._base.libc import memory_file
from mpool._freshness.hooks import hooks_monitor
from support import PAGE

sys.setswitchinterval(1e-5)
outcomes, source = [], memory_file("source")
os.write(source, b"\1")


def read_into(pool, address):
    byte = ctypes.c_uint8.from_address(address)
    for _ in range(2):
        byte.value = 0
        with pool.register_range(address, 1) as registration:
            pool.device.read_fixed(source, address, 1, registration.key)
        if byte.value != 1:
            return False
    return True


def work(pool):
    for turn in range(int(sys.argv[1]) // 2):
        if turn % 2:
            outcomes.append(read_into(pool, address := map_pages(4)))
            libc.munmap(address, 4 * PAGE)
        else:
            outcomes.append(read_into(pool, (block := libc.malloc(300_000)) + 150_000))
            libc.free(block)


if "blocked" in sys.argv:
    block_system_call(USERFAULTFD)
with mpool.Runtime("uring") as runtime:
    threads = [threading.Thread(target=work, args=[runtime.pool()]) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    stats = runtime.pool().stats()
    # More than those of mmap, so the allocator gave pages back too.
    assert stats.hits > len(outcomes) // 2 and stats.invalidations > len(outcomes) * 0.51, stats
assert runtime.finalize().ok
print(
    outcomes.count(False),
    "stale of",
    len(outcomes),
    "without hooks" if hooks_monitor().install() else "with hooks",
)
