"""CUDA's driver API, through NVIDIA's cuda-bindings.

The runtime API is avoided, because a call that it refuses stays in `cudaGetLastError`, where torch would find it.
"""

import ctypes
import errno
import importlib
import importlib.util
import os
from typing import Any, NamedTuple

from btl._core.errors import UnavailableError
from btl._transports.common.system_library import SystemLibrary

_SONAME = "libcuda.so.1"
_ATTRIBUTES = (
    *("MEMORY_TYPE", "BUFFER_ID", "MEMORY_BLOCK_ID"),
    *("RANGE_START_ADDR", "RANGE_SIZE", "MAPPING_BASE_ADDR", "MAPPING_SIZE"),
)


class Allocation(NamedTuple):
    """Memory that the driver knows: one allocation, one host registration, or one mapping of a reserved range."""

    start: int
    end: int
    is_host: bool
    identity: tuple[int, int]  # The driver never gives it to a later allocation.


def check_installed() -> None:
    """Raises UnavailableError unless the driver and the bindings are there. It loads neither."""
    try:
        SystemLibrary(_SONAME, package="", variable="", prototypes={}).locate()
    except UnavailableError:
        raise UnavailableError(
            f"there is no NVIDIA driver ({_SONAME}). Install it, or start the container with `--gpus all`.",
            status=errno.ENODEV,
        ) from None
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        raise UnavailableError(
            "cuda-bindings is not installed. Install mpool-leakcheck[cuda].", status=errno.ENOENT
        )


def load_driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def driver_in_use() -> Any:
    """The driver, if this process has loaded it already and the bindings are installed. Otherwise None."""
    try:
        ctypes.CDLL(_SONAME, os.RTLD_NOLOAD)
        return load_driver()
    except (OSError, ImportError):
        return None


def allocation_at(driver: Any, address: int) -> Allocation | None:
    """One call to the driver, which needs no current context. None where it knows of nothing at the address."""
    attributes = [getattr(driver.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in _ATTRIBUTES]
    status, values = driver.cuPointerGetAttributes(len(attributes), attributes, address)
    if status:
        return None
    memory_type, buffer_id, block_id, start, nbytes, mapping_start, mapping_bytes = map(int, values)
    end = start + nbytes
    # A small allocation is a part of a mapping, and a mapping of torch's expandable segments is a part of a range.
    if mapping_bytes:
        start, end = max(start, mapping_start), min(end, mapping_start + mapping_bytes)
    if not (memory_type and start <= address < end):
        return None
    return Allocation(
        start, end, memory_type == int(driver.CUmemorytype.CU_MEMORYTYPE_HOST), (buffer_id, block_id)
    )


def allocations_under(driver: Any, start: int, end: int) -> list[Allocation] | None:
    """The allocations that together hold a range, in order. None if any part of it is in none."""
    found: list[Allocation] = []
    while start < end:
        if (allocation := allocation_at(driver, start)) is None:
            return None
        found.append(allocation)
        start = allocation.end
    return found
