"""Offloads KV pages from a GPU into pinned host memory, and brings them back.

An inference server would do this with torch. The driver is called directly here, so that nothing else is needed.
"""

import ctypes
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

driver = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    words = [ctypes.c_size_t(each) if isinstance(each, int) else each for each in arguments]
    if status := getattr(driver, name)(*words):
        raise RuntimeError(f"{name} failed with status {status}")


def make(name, *arguments):
    call(name, ctypes.byref(made := ctypes.c_size_t()), *arguments)
    return made.value


with runtime:
    call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", 0))
    on_gpu, stream = make("cuMemAlloc_v2", PAGES * PAGE_BYTES), make("cuStreamCreate", 0)
    computed = numpy.random.default_rng(0).integers(0, 256, PAGES * PAGE_BYTES, "uint8")
    with runtime.pool().register(computed):  # Memory that exists already is pinned in place.
        call("cuMemcpyHtoDAsync_v2", on_gpu, computed.ctypes.data, computed.nbytes, stream)

    offloaded = [runtime.pool().alloc(PAGE_BYTES) for _ in range(PAGES)]  # These are born pinned.
    for number, block in enumerate(offloaded):
        call("cuMemcpyDtoHAsync_v2", block.address, on_gpu + number * PAGE_BYTES, PAGE_BYTES, stream)

    # The GPU needs its memory for something else, and later wants the pages back, in other slots.
    for slot, block in enumerate(reversed(offloaded)):
        call("cuMemcpyHtoDAsync_v2", on_gpu + slot * PAGE_BYTES, block.address, PAGE_BYTES, stream)
        block.free()  # Its memory is not reused until the copy has finished.

    restored = runtime.pool().empty((PAGES, PAGE_BYTES), "uint8")
    call("cuMemcpyDtoHAsync_v2", restored.ctypes.data, on_gpu, restored.nbytes, stream)
    call("cuCtxSynchronize")
    assert numpy.array_equal(restored[::-1].ravel(), computed)
    print(f"{PAGES} pages went to pinned memory, and every byte came back")
    call("cuMemFree_v2", on_gpu)
