"""The CUDA driver, real or stand-in, for the programs in this folder. A call returns what it made, or raises."""

import ctypes
from ctypes import byref, c_size_t

library = ctypes.CDLL("libcuda.so.1")
PORTABLE, NON_BLOCKING = 1, 1

# The functions that return something through their first argument.
_MAKERS = """cuCtxGetCurrent cuCtxPopCurrent cuDevicePrimaryCtxRetain cuEventCreate cuMemAddressReserve cuMemAlloc
    cuMemCreate cuMemHostAlloc cuMemHostGetFlags cuStreamCreate""".split()  # noqa: SIM905
_UNSUFFIXED = ("cuCtxGetDevice", "cuCtxSynchronize")  # Their second versions take other arguments.


class DriverError(Exception):
    pass


def call(name, *arguments):
    function = getattr(library, name if name in _UNSUFFIXED else f"{name}_v2", None) or getattr(library, name)
    made = c_size_t()
    words = [c_size_t(each) if isinstance(each, int) else each for each in arguments]
    if status := function(*[byref(made)] * (name in _MAKERS), *words):
        raise DriverError(status, name)
    return made.value


class _Calls:
    def __getattr__(self, name):
        return lambda *arguments: call(name, *arguments)


cu = _Calls()


def use_gpu(ordinal=0):
    cu.cuInit(0)
    cu.cuCtxPushCurrent(context := cu.cuDevicePrimaryCtxRetain(ordinal))
    return context


def stand_in(name):
    return ctypes.c_long.in_dll(library, f"stand_in_{name}")


def flags_at(address):
    """None if the driver has not pinned it."""
    try:
        return cu.cuMemHostGetFlags(address)
    except DriverError:
        return None


def map_new(address, nbytes):
    """Puts new device memory behind a part of a reserved range."""
    handle = cu.cuMemCreate(nbytes, (ctypes.c_int * 8)(1, 0, 1), 0)  # Pinned, on GPU 0.
    cu.cuMemMap(address, nbytes, 0, handle, 0)
    cu.cuMemRelease(handle)


def address_of(value):
    return value.data_ptr() if hasattr(value, "data_ptr") else value.ctypes.data


class Event:
    """It has the method that torch's events have."""

    def __init__(self, stream):
        self.handle = cu.cuEventCreate(0)
        cu.cuEventRecord(self.handle, stream)

    def query(self):
        return library.cuEventQuery(c_size_t(self.handle)) == 0
