"""mpool's cache beside UCX's, from one C driver. Needs a compiler and libucx-dev."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy
from measuring import PAGE, best_of, every_second_page, resident_bytes, row, timed

import btl
import mpool

LOOKUPS = 2_000_000


def load_driver(folder):
    library = Path(folder, "driver.so")
    includes = [f"-I{btl.get_include()}", f"-I{mpool.get_include()}"]
    source = Path(__file__).with_name("driver.c")
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", *includes, source, "-o", library, "-lucs", "-lucm"], check=True
    )
    driver = ctypes.CDLL(str(library))
    driver.new_ucx_cache.restype = ctypes.c_void_p
    driver.measure.restype = ctypes.c_double
    driver.measure.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_long] * 3]
    return driver, btl.from_library(library)


def fill(pool, addresses):
    for address in addresses:
        pool.register_range(address, PAGE).release()


def compare(driver, transport, count, label, target):
    _mapping, addresses = every_second_page(count)
    shuffled = numpy.random.default_rng(0).permutation(addresses)

    def side(loop, cache, order=shuffled, threads=1):
        rounds = LOOKUPS // count
        return lambda: (
            driver.measure(loop, cache, order.ctypes.data, count, rounds, threads) * 1e9 / (rounds * count)
        )

    before, ucx = resident_bytes(), driver.new_ucx_cache()
    ucx_miss = driver.measure(driver.ucx_loop, ucx, addresses.ctypes.data, count, 1, 1) * 1e9 / count
    ucx_bytes, theirs = resident_bytes() - before, side(driver.ucx_loop, ucx)
    with mpool.Runtime([transport], cache="manual", max_idle_bytes=None) as runtime:
        pool, before = runtime.pool(), resident_bytes()
        our_miss = timed(lambda: fill(pool, addresses), count)()
        our_bytes, ours = resident_bytes() - before, side(driver.mpool_loop, pool.c_api)
        row(
            f"C hit and release, manual, {label} regions: UCX",
            *best_of(ours, theirs, repeats=5),
            "ns",
            at_most=target,
        )
        halves = numpy.concatenate(
            [shuffled[shuffled < addresses[count // 2]], shuffled[shuffled >= addresses[count // 2]]]
        )
        one, two = best_of(
            side(driver.mpool_loop, pool.c_api, halves), side(driver.mpool_loop, pool.c_api, halves, 2)
        )
        row(
            f"The same on two threads, {label} regions: one thread", 1e3 / two, 1e3 / one, "M/s", at_least=1.6
        )
    if count == 1_000_000:
        row("Memory a region, at 1M: UCX", our_bytes / count, ucx_bytes / count, "bytes", at_most=1)
        row("A miss, filling 1M regions from Python: UCX from C", our_miss, ucx_miss, "ns")
        return
    with mpool.Runtime([transport], max_idle_bytes=None) as runtime:
        pool, sizes = runtime.pool(), numpy.full(count, PAGE)
        pool.register_many(addresses, sizes).release()
        if count == 1000:
            check = side(driver.check_loop, runtime._context.tables.header.userfaultfd)
            hit, kernel, ucx_hit = best_of(side(driver.mpool_loop, pool.c_api), check, theirs, repeats=3)
            row("C hit on watched memory: the kernel check plus 100 ns", hit, kernel + 100, "ns", at_most=1)
            row("C hit on watched memory: UCX", hit, ucx_hit, "ns")
        else:
            batch = timed(lambda: pool.register_many(shuffled, sizes).release(), count)
            row(
                "register_many and release, 100k hits, a range: UCX",
                *best_of(batch, theirs),
                "ns",
                at_most=0.33,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        loaded = load_driver(scratch)
        # The largest first, so that its memory is measured in fresh tables on both sides.
        for case in [(1_000_000, "1M", 0.33), (100_000, "100k", 0.33), (1000, "1k", 0.6)]:
            compare(*loaded, *case)
