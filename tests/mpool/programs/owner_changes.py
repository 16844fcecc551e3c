"""An object's memory is replaced, mostly at the same address. Prints the changes after which old bytes were sent.

Usage: owner_changes.py MODE MONITOR
"""

import ctypes
import sys
import threading

import numpy
import torch

import mpool
from memory import bytes_seen_by, libc

SIZE = 1 << 20
libc.mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD, so that a free really unmaps.


def array_is_freed():
    yield numpy.empty(SIZE, "uint8")
    yield numpy.empty(SIZE, "uint8")


def tensor_is_freed():
    yield torch.empty(SIZE, dtype=torch.uint8)
    yield torch.empty(SIZE, dtype=torch.uint8)


def freed_on_another_thread():
    box = [numpy.empty(SIZE, "uint8")]
    thread = threading.Thread(target=lambda: (go.wait(), box.clear()))
    go = threading.Event()
    thread.start()
    yield box[0]
    go.set()
    thread.join()
    yield numpy.empty(SIZE, "uint8")


def array_is_resized():
    array = numpy.empty(SIZE, "uint8")
    yield array[SIZE // 2 :]
    array.resize(1)
    array.resize(SIZE)
    yield array[SIZE // 2 :]


def storage_is_resized_to_zero_and_back():
    yield (tensor := torch.empty(SIZE, dtype=torch.uint8))
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(SIZE)
    yield tensor


def tensor_grows_and_leaves_its_place_to_another():
    yield (tensor := torch.empty(SIZE, dtype=torch.uint8))
    tensor.resize_(2 * SIZE)
    yield torch.empty(SIZE, dtype=torch.uint8)


def tensor_is_set():
    yield (tensor := torch.empty(SIZE, dtype=torch.uint8))
    tensor.set_()
    yield tensor.set_(torch.empty(SIZE, dtype=torch.uint8))


def tensor_is_shared():
    yield (tensor := torch.empty(SIZE, dtype=torch.uint8))
    tensor.share_memory_()
    yield torch.empty(SIZE, dtype=torch.uint8)


def send(pool, value, text):
    with pool.register(value) as registration:
        ctypes.memmove(registration.address + SIZE // 4, text, 4)
        return registration.address, bytes_seen_by(pool, registration, SIZE // 4 + 4)[-4:]


CHANGES = [
    *(
        array_is_freed,
        tensor_is_freed,
        freed_on_another_thread,
        array_is_resized,
        tensor_is_set,
        tensor_is_shared,
    ),
    *(storage_is_resized_to_zero_and_back, tensor_grows_and_leaves_its_place_to_another),
]
with mpool.Runtime("uring", cache=sys.argv[1], monitor=sys.argv[2], max_idle_bytes=None) as runtime:
    pool = runtime.pool()
    for change in CHANGES:
        stale, reuses = 0, 0
        for _ in range(20):
            steps = change()
            first, _ = send(pool, next(steps), b"old!")
            second, sent = send(pool, next(steps), b"new!")
            stale, reuses = stale + (sent != b"new!"), reuses + (first == second)
            pool.flush()
        assert reuses, f"{change.__name__} never used an address twice"
        if stale:
            print(change.__name__)
assert runtime.finalize().ok, runtime.finalize()
