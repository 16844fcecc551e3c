"""Our cache, with default settings, beside that of UCX's wheel, which `make bench` installs. One C driver runs both."""

import ctypes
import importlib.util
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy
from measuring import PAGE, best_of, build_library, every_second_page, resident_bytes, row, timed

import btl
import mpool

LOOKUPS = 2_000_000
MILLION = 1_000_000


class Driver:
    def __init__(self, folder):
        sys.path.append(f"{sys.prefix}/ucx")  # The wheel is kept apart, so that the tests find Debian's UCX.
        wheel = Path(importlib.util.find_spec("libucx").origin).parent
        flags = [f"-I{wheel}/include", f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib", "-lucs", "-lucm"]
        library = build_library("driver.c", folder, *flags)
        self.c, self.transport = ctypes.CDLL(library), btl.from_library(library)
        job = [*[ctypes.c_void_p] * 3, *[ctypes.c_long] * 3]
        self.c.measure.argtypes, self.c.measure_beside_misses.argtypes = job, [*job, ctypes.c_void_p]
        self.c.measure.restype = self.c.measure_beside_misses.restype = ctypes.c_double
        self.c.new_ucx_cache.restype = ctypes.c_void_p

    @contextmanager
    def ucx(self, max_regions=None, is_shared=False):
        cache = self.c.new_ucx_cache(ctypes.c_long(max_regions or 0), is_shared)
        yield self.c.ucx_loop, cache
        self.c.end_ucx_cache(ctypes.c_void_p(cache))

    def runtime(self, **settings):
        """The regions pin nothing, so the budget that comes from RLIMIT_MEMLOCK is lifted, as UCX has none."""
        return mpool.Runtime([self.transport], max_idle_bytes=None, **settings)

    @contextmanager
    def mpool(self, max_regions=None, is_shared=False):
        with self.runtime(max_regions=max_regions) as runtime:
            yield self.c.mpool_loop, runtime.pool().c_api

    def nanoseconds(self, side, addresses, rounds=1, threads=1):
        """For each of the addresses: one get and its put."""
        seconds = self.c.measure(*side, addresses.ctypes.data, len(addresses), rounds, threads)
        return seconds * 1e9 / (rounds * len(addresses))

    def hits(self, side, addresses, threads=1):
        return lambda: self.nanoseconds(side, addresses, LOOKUPS // len(addresses), threads)


def shuffled(addresses):
    return numpy.random.default_rng(0).permutation(addresses)


def in_two_halves(addresses):
    """So that two threads share no region."""
    return numpy.concatenate([shuffled(half) for half in numpy.split(addresses, 2)])


def hits(driver, count, label, target):
    _mapping, addresses = every_second_page(count)
    order = shuffled(addresses)
    with driver.ucx() as ucx, driver.mpool() as ours:
        grown = []
        for side in (ours, ucx):
            before = resident_bytes()
            driver.nanoseconds(side, addresses)
            grown.append((resident_bytes() - before) / count)
        if count == MILLION:
            row("Memory a region, at 1M: UCX", *grown, "bytes", at_most=0.8)
        sides = driver.hits(ours, order), driver.hits(ucx, order)
        row(f"C hit and release, {label} regions: UCX", *best_of(*sides), "ns", at_most=target)
        halves = in_two_halves(addresses)
        two, one = best_of(driver.hits(ours, halves, 2), driver.hits(ours, halves), repeats=3)
        row(f"The same on two threads, {label} regions: one thread", 1e3 / two, 1e3 / one, "M/s")


def batches(driver):
    _mapping, addresses = every_second_page(100_000)
    order, sizes = shuffled(addresses), numpy.full(len(addresses), PAGE)
    with driver.ucx() as ucx, driver.runtime() as runtime:
        driver.nanoseconds(ucx, addresses)
        runtime.pool().register_many(addresses, sizes).release()
        batch = timed(lambda: runtime.pool().register_many(order, sizes).release(), len(order))
        figures = best_of(batch, driver.hits(ucx, order))
        row("register_many and release, 100k hits, a range: UCX", *figures, "ns")


def misses(driver, measure, max_regions):
    _mapping, addresses = every_second_page(MILLION if max_regions is None else MILLION // 2)

    def fill(opened):
        with opened as side:
            return driver.nanoseconds(side, addresses)

    sides = lambda: fill(driver.mpool(max_regions)), lambda: fill(driver.ucx(max_regions))
    row(f"{measure}: UCX", *best_of(*sides, repeats=3), "ns", at_most=1)


def hits_beside_misses(driver):
    _mapping, addresses = every_second_page(1000)
    order, rounds, count = in_two_halves(addresses), 2 * LOOKUPS // len(addresses), ctypes.c_long()

    def rates(cache):
        """Millions of hits a second, and thousands of misses."""
        with cache(is_shared=True) as side:
            driver.nanoseconds(side, addresses)
            job = order.ctypes.data, len(order), rounds, 2
            seconds = driver.c.measure_beside_misses(*side, *job, ctypes.byref(count))
        return rounds * len(order) / seconds / 1e6, count.value / seconds / 1e3

    # Medians, since the best run of each side would be the one whose third thread had the least of the cores.
    ours, theirs = numpy.median([[rates(driver.mpool), rates(driver.ucx)] for _ in range(7)], axis=0)
    row("C hits on two threads while a third misses and unmaps: UCX", ours[0], theirs[0], "M/s", at_least=1)
    row("The third thread's misses meanwhile: UCX", ours[1], theirs[1], "k/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        loaded = Driver(scratch)
        # The largest first, so that its memory is measured in fresh tables on both sides.
        for case in [(MILLION, "1M", 0.6), (100_000, "100k", 0.6), (1000, "1k", 0.75)]:
            hits(loaded, *case)
        batches(loaded)
        misses(loaded, "C miss, filling 1M regions", None)
        misses(loaded, "C miss, each evicting at a limit of 10k", 10_000)
        hits_beside_misses(loaded)
