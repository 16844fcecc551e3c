"""Two threads map, register and unmap the same addresses, and count the stale keys that they get.

Usage: remap_race.py ROUNDS [MONITOR]
"""

import itertools
import sys
import threading

import btl
import mpool
from memory import libc, map_pages
from support import PAGE

sys.setswitchinterval(1e-5)
born, stale, reused = {}, [], set()
# A key is the number of the mapping that was at the address when it was registered.
component = btl.from_functions(
    "t", lambda request: born[request.address], lambda key: None, threading="concurrent"
)
numbers = itertools.count()


def work(pool):
    for _ in range(int(sys.argv[1]) // 2):
        address = map_pages(4)
        born[address] = number = next(numbers)
        reused.add((address, threading.get_ident()))
        with pool.register_range(address, 4 * PAGE) as registration:
            if registration.key != number:
                stale.append(number)
        libc.munmap(address, 4 * PAGE)


with mpool.Runtime([component], monitor=[*sys.argv, "auto"][2]) as runtime:
    threads = [threading.Thread(target=work, args=[runtime.pool()]) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert runtime.pool().stats().invalidations > int(sys.argv[1]) // 2
assert len(reused) > len(born), "the threads never shared an address"
assert runtime.finalize().ok
print(len(stale), "stale of", next(numbers))
