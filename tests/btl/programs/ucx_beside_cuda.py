"""The steps of test_ucx_cuda.py, for a process whose UCX has found the stand-in CUDA driver."""

import ctypes
import itertools
from ctypes import byref, c_int, c_size_t, c_void_p

from fabric_steps import address_of, fresh

import btl
from interrupting import interrupted

cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuMemcpyAsync.argtypes = [c_size_t] * 4
GPU = ctypes.addressof(c_int.in_dll(cuda, "gpu_memory"))
STACK = [1, 7 << 40]
for context in STACK:
    cuda.cuCtxPushCurrent_v2(c_void_p(context))


def count(name):
    return c_int.in_dll(cuda, name).value


def contexts():
    "This thread's stack, from the bottom."
    found = []
    while not cuda.cuCtxPopCurrent_v2(byref(top := c_void_p())):
        found.insert(0, top.value)
    for context in found:
        cuda.cuCtxPushCurrent_v2(c_void_p(context))
    return found


def copy_beside_a_region(pool):
    "Returns the number of CUDA pins, and the status of a copy that shares a page with a registered buffer."
    memory, before = fresh(1 << 16), count("pin_calls")
    with pool.register(memoryview(memory)[:20_000], cache="off"):
        return count("pin_calls") - before, cuda.cuMemcpyAsync(GPU, address_of(memory) + 20_000, 20_000, 0)


def stacks_after_each_interrupt():
    component, memory, seen = btl.Ucx(), fresh(4096), []
    (device,) = component.open()
    request = btl.Request(address_of(memory), len(memory), btl.Access.NONE)
    for point in itertools.count():
        if not interrupted(point, lambda: device.register(request)):
            component.close()
            return seen
        seen.append(contexts())
