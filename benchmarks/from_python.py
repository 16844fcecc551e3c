"""What a Python caller pays for a hit, a miss and a block."""

import threading

import numpy
from measuring import PAGE, best_of, do_nothing, every_second_page, row, timed

import btl
import mpool

CALLS = 100_000


class HandWrittenCache:
    """What people write today: a dict keyed on pointer and size, a lock, a count and a context manager."""

    class Hold:
        __slots__ = ("entry", "lock")

        def __init__(self, lock, entry):
            self.lock, self.entry = lock, entry

        def __enter__(self):
            return self

        def __exit__(self, *exception):
            with self.lock:
                self.entry[1] -= 1

    def __init__(self):
        self.entries, self.lock = {}, threading.Lock()

    def register(self, array):
        key = array.ctypes.data, array.nbytes
        with self.lock:
            entry = self.entries.get(key) or self.entries.setdefault(key, ["key", 0])
            entry[1] += 1
        return self.Hold(self.lock, entry)


def hits(cache, array):
    for _ in range(CALLS):
        with cache.register(array):
            pass


def blocks(pool):
    for _ in range(CALLS):
        pool.alloc(4096).free()


def arrays():
    for _ in range(CALLS):
        numpy.empty(4096, numpy.uint8)


def misses(regions):
    """Nanoseconds a miss and its release beyond the device's own, at random places among `regions` others."""
    _mapping, addresses = every_second_page(regions)
    component, sample = do_nothing(), 500
    chosen = (numpy.random.default_rng(0).permutation(addresses)[:sample] + PAGE).tolist()
    with mpool.Runtime([component], max_idle_bytes=None) as runtime:
        pool, request = runtime.pool(), btl.Request(0, PAGE, btl.Access.ALL)
        pool.register_many(addresses, PAGE).release()

        def ours():
            elapsed = timed(
                lambda: [pool.register_range(address, PAGE).release() for address in chosen], sample
            )()
            for address in chosen:
                pool.invalidate(address, PAGE)
            return elapsed

        total, device = best_of(
            ours, timed(lambda: [component.register(request) for _ in chosen], sample), repeats=15
        )
    return total - device


if __name__ == "__main__":
    with mpool.Runtime([do_nothing()]) as runtime:
        pool, array, by_hand = runtime.pool(), numpy.ones(1 << 16), HandWrittenCache()
        sides = timed(lambda: hits(pool, array), CALLS), timed(lambda: hits(by_hand, array), CALLS)
        row("with pool.register(array): a hand-written cache", *best_of(*sides), "ns", at_most=0.4)
        sides = timed(lambda: blocks(pool), CALLS), timed(arrays, CALLS)
        row("pool.alloc(4096) and free: np.empty", *best_of(*sides), "ns", at_most=3)
    few, many = misses(1000), misses(1_000_000)
    row("A miss and its release among 1k regions: 10 us", few / 1000, 10, "us", at_most=1)
    row("A miss and its release among 1M regions: 10 us", many / 1000, 10, "us", at_most=1)
