"""Sums up the calls that a transport gets during seeded runs, under each mode and each sort of limit.

Usage: calls_of_a_seeded_run.py TRANSPORT compiled|python
"""

import itertools
import random
import sys
import zlib
from unittest import mock

import numpy

import btl
import mpool
from books import Books, python_calls_to_the_device
from support import PAGE

LIMITS = [{}, {"max_regions": 12}, {"max_bytes": 300 * PAGE}, {"max_idle_bytes": 60 * PAGE}]
library, way = sys.argv[1:]
array = numpy.zeros(500 * PAGE, "uint8")
pages = array[-array.ctypes.data % PAGE + 64 * PAGE :]


def play(pool, dice):
    held = []
    for _ in range(400):
        first, access = dice.randrange(300 * PAGE), dice.choice([None, None, btl.Access.REMOTE_READ])
        view = pages[first : first + dice.randrange(1, 12 * PAGE)]
        held.append(pool.register(view, access=access))
        assert held[-1].key.remote <= view.ctypes.data
        if dice.random() < 0.1:
            pool.invalidate(view.ctypes.data, 1)
        while len(held) > dice.randrange(6):
            held.pop(dice.randrange(len(held))).release()
    for registration in held:
        registration.release()


for seed, (cache, limit) in enumerate(itertools.product(["manual", "held", "off", "owner"], LIMITS)):
    books = Books(library)
    with mpool.Runtime([books.transport], cache=cache, **{"max_idle_bytes": None, **limit}) as runtime:
        pool = runtime.pool()
        if way == "python":  # A method that the program has wrapped is always called.
            pool.device.register = mock.Mock(wraps=pool.device.register)
        with python_calls_to_the_device() as calls:
            play(pool, random.Random(seed))
        assert (len(calls) < books.attempts) == (way == "compiled")
        stats = pool.stats()
        print(cache, *limit, stats.hits, stats.misses, stats.evictions, stats.invalidations, end=": ")
    calls = [((address - pages.ctypes.data) // PAGE, nbytes // PAGE) for address, nbytes in books.calls]
    print(f"{len(calls)} calls, with the checksum {zlib.crc32(repr(calls).encode()):08x}")
