"""Two threads make, register and free arrays at the same addresses, while a third maps and unmaps there without the
GIL.

Usage: array_race.py ROUNDS MODE
"""

import itertools
import sys
import threading

import numpy

import btl
import mpool
from memory import libc, map_pages
from support import PAGE

PAGES = 64
sys.setswitchinterval(1e-5)
libc.mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD, so that a free really unmaps.
libc.mallopt(-2, 0)  # M_TOP_PAD
born, stale, reused, numbers, is_done = {}, [], set(), itertools.count(), False
# A key is the number of the allocation that was at the address when it was registered.
component = btl.from_functions(
    "t", lambda request: born[request.address], lambda key: None, threading="concurrent"
)


def check(registration, number):
    with registration:
        if registration.key != number:
            stale.append(number)


def have_met():
    addresses = [address for address, _ in reused.copy()]
    return len(addresses) > len(set(addresses))


def with_arrays(pool):
    for turn in itertools.count():
        # On a busy machine, the threads may take longer than their rounds to meet at an address.
        if turn >= int(sys.argv[1]) // 2 and have_met():
            return
        array = numpy.empty(PAGES * PAGE - 64, "uint8")
        address = array.__array_interface__["data"][0]
        assert address % PAGE == 16, "malloc did not map it"
        born[address - 16] = number = next(numbers)
        reused.add((address, threading.get_ident()))
        check(pool.register(array), number)
        check(pool.register(array), number)
        del array


def with_mappings(pool):
    while not is_done:
        address = map_pages(PAGES)
        born[address] = number = next(numbers)
        check(pool.register_range(address, PAGES * PAGE), number)
        libc.munmap(address, PAGES * PAGE)


with mpool.Runtime([component], cache=sys.argv[2], max_idle_bytes=None) as runtime:
    threads = [
        threading.Thread(target=work, args=[runtime.pool()])
        for work in (with_mappings, with_arrays, with_arrays)
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads[1:]]
    is_done = True
    threads[0].join()
    assert runtime.pool().stats().hits > int(sys.argv[1]) // 2
assert have_met(), "the threads never shared an address"
assert runtime.finalize().ok
print(len(stale), "stale")
