"""What a Python caller pays for a hit and a miss, with default settings. It needs torch."""

import ctypes
import tempfile
import timeit

import numpy
import torch
from dict_cache import DictCache
from measuring import PAGE, best_of, build_library, do_nothing, every_second_page, row, timed

import btl
import mpool

CALLS = 100_000
# What is registered, its arguments, and the most that it should take of the dict's time.
HITS = [
    ("a tensor", "tensor", 1.5),
    ("a tensor's view, whole=True", "view, whole=True", None),
    ("an array", "array", None),
    ("a Block", "block", None),
]


def statement(code, **names):
    """A side that gives the nanoseconds of one run of the code, in a loop that has the names as its own variables."""
    setup = "; ".join(f"{name} = names[{name!r}]" for name in names)
    timer = timeit.Timer(code, f"import gc; gc.enable(); {setup}", globals={"names": names})
    return lambda: timer.timeit(CALLS) * 1e9 / CALLS


def hits():
    tensor = torch.ones(256, 256)
    names = {"array": numpy.ones((256, 256)), "tensor": tensor, "view": tensor[:, 64:128]}
    cache = DictCache(lambda address, nbytes: 1, lambda key: None)
    lookup = statement("cache.key_of(tensor)", cache=cache, tensor=tensor)
    with mpool.Runtime() as runtime, runtime.pool().alloc(PAGE) as block:
        names |= {"pool": runtime.pool(), "block": block}
        for what, arguments, target in HITS:
            ours = statement(f"with pool.register({arguments}) as held: held.key", **names)
            row(f"Hit, key and release, {what}: the dict", *best_of(ours, lookup), "ns", at_most=target)
        ours = statement("pool.pin(tensor).key", **names)
        row("pool.pin(tensor).key: the dict", *best_of(ours, lookup), "ns", at_most=1)
        shared = torch.ones(256, 256).share_memory_()
        ours = statement("with pool.register(shared) as held: held.key", shared=shared, **names)
        row("Hit, key and release, a shared tensor: the dict", *best_of(ours, lookup), "ns")
        with runtime.pool().register(tensor) as held:
            for name in ("offset", "generation", "segments", "runs"):
                sides = statement(f"held.{name}", held=held), statement("held.key", held=held)
                row(f"registration.{name}: its key", *best_of(*sides), "ns")


def many_arrays():
    arrays = [numpy.ones(1 << 12) for _ in range(1000)]
    with mpool.Runtime([do_nothing()]) as runtime:
        pool = runtime.pool()

        def loop():
            for held in [pool.register(array) for array in arrays]:
                held.release()

        sides = timed(lambda: pool.register_many(arrays).release(), 1000), timed(loop, 1000)
        row(
            "register_many of 1,000 arrays: a loop of register",
            *best_of(*sides, repeats=200),
            "ns",
            at_most=0.8,
        )


def fresh_tensors():
    """Making, registering, releasing and freeing. With `by_address`, both sides deregister each tensor."""
    cache = DictCache(lambda address, nbytes: 1, lambda key: None)
    theirs = statement("cache.key_of(empty(4096))", cache=cache, empty=torch.empty)
    for what, traits in (("a Python transport", {}), ("one with by_address", {"by_address": True})):
        with mpool.Runtime([do_nothing(**traits)]) as runtime:
            code = "with pool.register(empty(4096)) as held: held.key"
            ours = statement(code, pool=runtime.pool(), empty=torch.empty)
            row(f"A fresh tensor on {what}: the dict", *best_of(ours, theirs), "ns", at_most=2)


def uring_miss():
    page, other = (numpy.ones(1 << 20, "uint8")[:64] for _ in range(2))
    # With room for one region, each of the two evicts the other.
    with tempfile.TemporaryDirectory() as folder, mpool.Runtime("uring", max_regions=1) as runtime:
        bare, pool = ctypes.CDLL(build_library("bare_uring.c", folder)).pin_and_unpin, runtime.pool()
        bare.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long]
        code = "with pool.register(page) as held: held.key\nwith pool.register(other) as held: held.key"
        both = statement(code, pool=pool, page=page, other=other)
        theirs = timed(lambda: bare(pool.device.fileno(), page.ctypes.data & -PAGE, PAGE, CALLS), CALLS)
        figures = best_of(lambda: (both() / 2, pool.flush())[0], theirs)
        row("A miss and its deregister on uring, 4 KiB: the two system calls", *figures, "ns", at_most=2)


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
    hits()
    many_arrays()
    fresh_tensors()
    uring_miss()
    few, many = misses(1000), misses(1_000_000)
    row("A miss on a Python transport among 1M regions: among 1k", many / 1000, few / 1000, "us")
