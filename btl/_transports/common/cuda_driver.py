"""CUDA's driver API, called directly.

NVIDIA's Python bindings are avoided, because torch pins versions of them that refuse our calls. So is the runtime API,
because a call that it refuses stays in `cudaGetLastError`, where torch would find it.
"""

import ctypes
import errno
import os
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from btl._core.errors import UnavailableError
from btl._core.interrupts import call_into
from btl._transports.common.system_library import SystemLibrary

NOT_FOUND, NOT_READY = 500, 600
CAPTURE_ERRORS = range(900, 909)
_RELAXED_CAPTURE_MODE = 2
_HOST_MEMORY = 1
# MEMORY_TYPE, BUFFER_ID, MEMORY_BLOCK_ID, RANGE_START_ADDR, RANGE_SIZE, MAPPING_BASE_ADDR and MAPPING_SIZE.
_ATTRIBUTES = (c_int * 7)(2, 7, 20, 11, 12, 19, 18)
_Values = c_size_t * len(_ATTRIBUTES)

_SONAME = "libcuda.so.1"
_library = SystemLibrary(_SONAME, package="", variable="", prototypes={})
# Each function's arguments. Every one returns a status, which is 0 for success.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, c_void_p),
    "cuDeviceGet": (c_void_p, c_int),
    "cuDeviceGetCount": (c_void_p,),
    "cuDeviceGetAttribute": (c_void_p, c_int, c_int),
    "cuDevicePrimaryCtxGetState": (c_int, c_void_p, c_void_p),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxGetCurrent": (c_void_p,),
    "cuCtxGetDevice": (c_void_p,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (c_void_p,),
    "cuCtxRecordEvent": (c_void_p, c_void_p),  # From CUDA 12.5.
    "cuCtxSynchronize": (),
    "cuEventCreate": (c_void_p, c_uint),
    "cuEventQuery": (c_void_p,),
    "cuEventSynchronize": (c_void_p,),
    "cuEventDestroy_v2": (c_void_p,),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuPointerGetAttributes": (c_uint, c_void_p, c_void_p, c_size_t),
    "cuStreamIsCapturing": (c_void_p, c_void_p),
    "cuThreadExchangeStreamCaptureMode": (c_void_p,),
}


class Allocation(NamedTuple):
    """Memory that the driver knows: one allocation, one host registration, or one mapping of a reserved range."""

    start: int
    end: int
    is_host: bool
    identity: tuple[int, int]  # The driver never gives it to a later allocation.


def missing(*arguments: object) -> int:
    """Stands for a function that this driver lacks."""
    return NOT_FOUND


class Driver:
    """It has each of the functions as an attribute, without the suffix of its version."""

    def __init__(self, library: ctypes.CDLL) -> None:
        for name, arguments in _FUNCTIONS.items():
            function: Any = getattr(library, name, missing)
            if function is not missing:
                function.argtypes = arguments
            setattr(self, name.removesuffix("_v2"), function)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def name_of(self, status: int) -> str:
        name = ctypes.c_char_p()
        self.cuGetErrorName(status, byref(name))
        return name.value.decode() if name.value else f"status {status}"

    def call(self, context: int, result: list[Any], function: Callable[..., Any], *arguments: object) -> Any:
        """Calls a function in a context, or with 0 in the thread's own. `result` is as for `call_into`.

        The thread's capture mode is relaxed meanwhile. Otherwise, while any thread captures a graph, the driver refuses
        calls such as pinning and querying an event, and spoils the capture.
        """
        mode, popped = byref(c_int(_RELAXED_CAPTURE_MODE)), byref(c_void_p())
        relaxed: list[int] = []
        pushed: list[int] = []
        try:
            call_into(relaxed, self.cuThreadExchangeStreamCaptureMode, mode)
            status = context and call_into(pushed, self.cuCtxPushCurrent, context)
            return status or call_into(result, function, *arguments)
        finally:
            try:
                if pushed == [0]:
                    self.cuCtxPopCurrent(popped)
            finally:
                if relaxed == [0]:
                    self.cuThreadExchangeStreamCaptureMode(mode)

    def allocation_at(self, address: int) -> Allocation | None:
        """One call to the driver, which needs no current context. None where it knows of nothing at the address."""
        values = _Values()
        places = _Values(*range(first := ctypes.addressof(values), first + ctypes.sizeof(values), 8))
        if self.cuPointerGetAttributes(len(values), _ATTRIBUTES, places, address):
            return None
        memory_type, buffer_id, block_id, start, nbytes, mapping_start, mapping_bytes = values
        end = start + nbytes
        # A small allocation is a part of a mapping, and a mapping of torch's expandable segments is a part of a range.
        if mapping_bytes:
            start, end = max(start, mapping_start), min(end, mapping_start + mapping_bytes)
        if not (memory_type and start <= address < end):
            return None
        return Allocation(start, end, memory_type == _HOST_MEMORY, (buffer_id, block_id))

    def allocations_under(self, start: int, end: int) -> list[Allocation] | None:
        """The allocations that together hold a range, in order. None if any part of it is in none."""
        found: list[Allocation] = []
        while start < end:
            if (allocation := self.allocation_at(start)) is None:
                return None
            found.append(allocation)
            start = allocation.end
        return found


def check_installed() -> None:
    """Raises UnavailableError unless the driver is there. It does not load it."""
    try:
        _library.locate()
    except UnavailableError:
        raise UnavailableError(
            f"there is no NVIDIA driver ({_SONAME}). Install it, or start the container with `--gpus all`.",
            status=errno.ENODEV,
        ) from None


def load_driver() -> Driver:
    check_installed()
    return Driver(_library.load())


def driver_in_use() -> Driver | None:
    """The driver, if this process has loaded it already."""
    try:
        return Driver(ctypes.CDLL(_SONAME, os.RTLD_NOLOAD))
    except OSError:
        return None
