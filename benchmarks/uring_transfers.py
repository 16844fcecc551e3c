"""What the cache gains: io_uring writes from an array to a memfd, beside no cache and beside a copy through a pool."""

import os

import numpy
from measuring import MiB, best_of, row, timed

import mpool
from mpool._base.libc import memory_file


def compare(pool, file, nbytes):
    array, rounds = numpy.frombuffer(bytearray(os.urandom(nbytes)), "uint8"), 256 * MiB // nbytes

    def direct(mode):
        for _ in range(rounds):
            with pool.register(array, cache=mode) as registration:
                pool.device.write_fixed(file, registration.address, nbytes, registration.key)

    def copied():
        for _ in range(rounds):
            with pool.alloc(nbytes) as block:
                block.array()[:] = array
                pool.device.write_fixed(file, block.address, nbytes, block.keys[pool.name])

    sides = [timed(work, 1000 * rounds) for work in (lambda: direct("auto"), lambda: direct("off"), copied)]
    cached, uncached, copy = best_of(*sides)
    assert os.pread(file, nbytes, 0) == array.tobytes()
    row(f"io_uring write of {nbytes // MiB} MiB, cached: no cache", cached, uncached, "us")
    row(f"io_uring write of {nbytes // MiB} MiB, cached: copy through a pool", cached, copy, "us")


if __name__ == "__main__":
    with mpool.Runtime("uring") as runtime:
        for size in (MiB, 16 * MiB):
            try:
                compare(runtime.pool(), memory_file("target"), size)
            except mpool.LimitError as error:
                print(error)
