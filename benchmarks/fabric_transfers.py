"""Puts to another process over libfabric: with the cache, without it, and by copying through a pool's block.

The three ways take turns, in a rotating order, and each figure is a median. tcp and shm pin nothing, so there a
registration costs only bookkeeping. Try an RDMA adapter with `--providers verbs --domain mlx5_0`.
"""

import argparse
import multiprocessing
import statistics
import time
import zlib

import numpy as np

import btl
import mpool

MiB = 1 << 20
SIZES = (MiB, 16 * MiB)
WARM_UP_ROUNDS = 3


def receive(provider, domain, pipe):
    with mpool.Runtime([btl.Ofi(providers=provider, domains=domain)]) as runtime:
        pool = runtime.pool()
        with btl.Endpoint(pool) as endpoint, pool.alloc(max(SIZES)) as block:
            pipe.send_bytes(bytes(endpoint.expose(block)))
            while nbytes := pipe.recv():
                pipe.send(zlib.crc32(block.array()[:nbytes]))


def put_a_copy(pool, endpoint, array, window):
    with pool.alloc(array.nbytes) as block:
        block.array()[:] = array
        endpoint.put(block, window)


def measure(ways, nbytes, rounds, pipe):
    array = np.random.default_rng(0).integers(256, size=nbytes, dtype="uint8")
    for way in ways:
        array += 1
        way(array)
        pipe.send(nbytes)
        if pipe.recv() != zlib.crc32(array):
            raise SystemExit("the data arrived damaged")
    seconds = [[] for _ in ways]
    for turn in range(WARM_UP_ROUNDS + rounds):
        for step in range(len(ways)):
            index = (turn + step) % len(ways)
            started = time.perf_counter()
            ways[index](array)
            seconds[index].append(time.perf_counter() - started)
    return [statistics.median(each[WARM_UP_ROUNDS:]) for each in seconds]


def compare(provider, domain, rounds):
    pipe, far_end = multiprocessing.Pipe()
    receiver = multiprocessing.get_context("spawn").Process(
        target=receive, args=(provider, domain, far_end), daemon=True
    )
    receiver.start()
    far_end.close()
    window = btl.Window.from_bytes(pipe.recv_bytes())
    ofi = btl.Ofi(providers=provider, domains=domain)
    with (
        mpool.Runtime([ofi]) as cached,
        mpool.Runtime([ofi], cache="off") as uncached,
        btl.Endpoint(cached.pool()) as with_cache,
        btl.Endpoint(uncached.pool()) as without_cache,
        # An endpoint of its own, so that each way finds its thread equally long asleep.
        btl.Endpoint(cached.pool()) as copying,
    ):
        ways = (
            lambda array: with_cache.put(array, window),
            lambda array: without_cache.put(array, window),
            lambda array: put_a_copy(cached.pool(), copying, array, window),
        )
        for nbytes in SIZES:
            base, off, copy = measure(ways, nbytes, rounds, pipe)
            print(
                f"{provider:<10}{nbytes // MiB:>3} MiB{base * 1e3:>11.2f} ms{off / base:>11.2f}x{copy / base:>11.2f}x"
            )
        pipe.send(0)
        receiver.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--providers", default="tcp,shm")
    parser.add_argument("--domain", default="lo", help="the interface or adapter (default: lo)")
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    print(f"{'provider':<10}{'size':>7}{'cached put':>14}{'cache off':>12}{'pool copy':>12}")
    for provider in options.providers.split(","):
        compare(provider, options.domain, options.rounds)


if __name__ == "__main__":
    main()
