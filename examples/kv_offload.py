"""Offloads KV pages from a GPU into pinned host memory, and brings them back. It needs the `cuda` extra."""

import sys

import numpy

import btl
import mpool

PAGES, PAGE_BYTES = 16, 1 << 20

try:
    runtime = mpool.Runtime("cuda")
except btl.UnavailableError as reason:
    print(f"This example needs a GPU: {reason}")
    sys.exit()

from cuda.bindings import driver  # noqa: E402


def call(function, *arguments):
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__}: {status!r}")
    return results[0] if results else None


with runtime:
    # An inference server would have this context and its cache already, as torch tensors.
    call(driver.cuCtxPushCurrent, call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, 0)))
    on_gpu = int(call(driver.cuMemAlloc, PAGES * PAGE_BYTES))
    computed = numpy.random.default_rng(0).integers(0, 256, PAGES * PAGE_BYTES, "uint8")
    with runtime.pool().register(computed):  # Memory that exists already is pinned in place.
        call(driver.cuMemcpyHtoD, on_gpu, computed.ctypes.data, computed.nbytes)

    offloaded = [runtime.pool().alloc(PAGE_BYTES) for _ in range(PAGES)]  # These are born pinned.
    for number, block in enumerate(offloaded):
        call(driver.cuMemcpyDtoH, block.address, on_gpu + number * PAGE_BYTES, PAGE_BYTES)

    # The GPU needs its memory for something else, and later wants the pages back, in other slots.
    for slot, block in enumerate(reversed(offloaded)):
        call(driver.cuMemcpyHtoD, on_gpu + slot * PAGE_BYTES, block.address, PAGE_BYTES)
        block.free()

    restored = numpy.empty((PAGES, PAGE_BYTES), "uint8")
    with runtime.pool().register(restored):
        call(driver.cuMemcpyDtoH, restored.ctypes.data, on_gpu, restored.nbytes)
    assert numpy.array_equal(restored[::-1].ravel(), computed)
    print(f"{PAGES} pages went to pinned memory, and every byte came back")
    call(driver.cuMemFree, on_gpu)
