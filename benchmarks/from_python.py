"""What a Python caller pays for a hit, a miss and a block. It needs torch."""

import ctypes
import mmap
import tempfile
import timeit

import numpy
import torch
from dict_cache import DictCache
from lean_cache import LeanCache
from measuring import PAGE, best_of, build_library, do_nothing, every_second_page, row, timed

import btl
import mpool

CALLS = 100_000
# What is registered, its arguments, and the most that it should take of the lean cache's time.
HITS = [
    ("an array", "array", 0.5),
    ("a tensor", "tensor", 0.7),
    ("a tensor's view, whole=True", "view, whole=True", 0.7),
    ("an array's view, whole=True", "array_view, whole=True", 0.7),
    ("a tensor, access=", "tensor, access=READ", 0.7),
    ("a tensor, label=", "tensor, label='kv'", 0.7),
    ("a Block", "block", 0.5),
]


def statement(code, **names):
    """A side that gives the nanoseconds of one run of the code, in a loop that has the names as its own variables."""
    setup = "; ".join(f"{name} = names[{name!r}]" for name in names)
    timer = timeit.Timer(code, f"import gc; gc.enable(); {setup}", globals={"names": names})
    return lambda: timer.timeit(CALLS) * 1e9 / CALLS


def hits(mode):
    array, tensor = numpy.ones((256, 256)), torch.ones(256, 256)
    names = {"array": array, "tensor": tensor, "view": tensor[:, 64:128], "array_view": array[:, 64:128]}
    lean = statement(
        "key = cache.add(tensor); cache.remove(tensor)", cache=LeanCache(lambda *_: btl.Key()), tensor=tensor
    )
    with mpool.Runtime(cache=mode) as runtime, runtime.pool().alloc(PAGE) as block:
        names |= {"pool": runtime.pool(), "block": block, "READ": btl.Access.REMOTE_READ}
        for what, arguments, target in HITS:
            ours = statement(f"with pool.register({arguments}) as held: held.key", **names)
            row(f"Hit and key, {mode}, {what}: the lean cache", *best_of(ours, lean), "ns", at_most=target)
        if mode == "auto":
            ours = statement("block.key", **names)
            row("block.key: the lean cache", *best_of(ours, lean), "ns", at_most=0.1)
            ours = statement("pool.alloc(4096).free()", **names)
            theirs = statement("empty(4096, uint8)", empty=numpy.empty, uint8=numpy.uint8)
            row("pool.alloc(4096) and free: np.empty", *best_of(ours, theirs), "ns", at_most=3)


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
    page = numpy.frombuffer(mmap.mmap(-1, PAGE, flags=mmap.MAP_PRIVATE), "uint8")
    with tempfile.TemporaryDirectory() as folder, mpool.Runtime("uring", cache="held") as runtime:
        bare, pool = ctypes.CDLL(build_library("bare_uring.c", folder)).pin_and_unpin, runtime.pool()
        bare.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long]
        ours = statement("with pool.register(page) as held: held.key", pool=pool, page=page)
        theirs = timed(lambda: bare(pool.device.fileno(), page.ctypes.data, PAGE, CALLS), CALLS)
        figures = best_of(ours, theirs)
        row("A miss and its deregister on uring, 4 KiB: the two system calls", *figures, "ns", at_most=1.5)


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
    hits("auto")
    hits("owner")
    fresh_tensors()
    uring_miss()
    few, many = misses(1000), misses(1_000_000)
    row("A miss on a Python transport among 1M regions: among 1k", many / 1000, few / 1000, "us")
