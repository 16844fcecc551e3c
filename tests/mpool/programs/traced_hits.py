"""Registers private memory 100 times in each way, with default settings. Two marks in a trace enclose the last 99.

It prints the hits, and whether a userfaultfd is open by then. Usage: traced_hits.py WAY...
"""

import contextlib
import os
import sys
from pathlib import Path

import numpy

import mpool
from memory import CApi, counting, map_pages
from support import PAGE


def array(pool):
    value = numpy.ones(9999)
    return lambda: pool.register(value).release()


def tensor(pool):
    import torch

    value = torch.ones(9999)
    return lambda: pool.register(value).release()


def address(pool):
    start = map_pages(1)
    return lambda: pool.register_range(start, PAGE).release()


def from_c(pool):
    api, start = CApi(pool), map_pages(1)
    return lambda: api.release(api.acquire(start, PAGE))


with mpool.Runtime([counting()]) as runtime:
    for way in sys.argv[1:]:
        use, before = globals()[way](runtime.pool()), runtime.stats().hits
        use()
        with contextlib.suppress(OSError):
            os.stat("/the hits begin")
        for _ in range(99):
            use()
        with contextlib.suppress(OSError):
            os.stat("/the hits end")
        files = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        print(way, runtime.stats().hits - before, any("userfaultfd" in file for file in files))
