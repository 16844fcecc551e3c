"""Registers each sort of object 100 times, and prints the hits. Two marks in its system calls enclose the last 99.

Usage: owners_in_a_container.py MODE FOLDER. Under "owner", userfaultfd is blocked.
"""

import contextlib
import os
import sys
import threading
from multiprocessing.shared_memory import SharedMemory

import numpy
import torch

import mpool
from confining import USERFAULTFD, block_system_call

mode, folder = sys.argv[1:]
if mode == "owner":
    block_system_call(USERFAULTFD)
torch.save(torch.ones(1 << 16), f"{folder}/saved.pt")
shared_memory = SharedMemory(create=True, size=1 << 16)
shared_memory.unlink()
objects = {
    "array": numpy.ones(1 << 16),
    "view": numpy.ones(1 << 16).reshape(16, -1)[3],
    "tensor": torch.ones(1 << 16),
    "shared-tensor": torch.ones(1 << 16).share_memory_(),
    "loaded-tensor": torch.load(f"{folder}/saved.pt", mmap=True),
    "shared-memory": shared_memory.buf,
}
with mpool.Runtime("uring", cache=mode, max_idle_bytes=None) as runtime:
    pool, threads = runtime.pool(), threading.active_count()
    for name, value in list(objects.items())[: None if mode == "owner" else 3]:
        before = pool.stats().hits
        for number in range(100):
            pool.register(value).release()
            if number == 0:
                with contextlib.suppress(OSError):
                    os.stat("/the hits begin")
        with contextlib.suppress(OSError):
            os.stat("/the hits end")
        print(name, pool.stats().hits - before)
    assert mode != "owner" or threading.active_count() == threads
