"""The structures of btl.h, declared for ctypes, and functions that read them from a library."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p

SYMBOL = "btl_component_v1"
NO_OVERLAP, SERIALIZED, CONCURRENT, BY_ADDRESS = 1, 2, 4, 8
MEMORY_BITS = {"host": 1, "cuda": 2}

CKey = c_uint64 * 3


class CRequest(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("address", c_void_p),
        ("nbytes", c_size_t),
        ("access", c_uint32),
        ("memory", c_uint32),
        ("memory_id", c_uint32),
    )


class CDevice(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("context", c_void_p),
        ("active_ports", c_uint32),
        ("flags", c_uint32),
        ("access", c_uint32),
        ("memory", c_uint32),
        ("alignment", c_size_t),
        ("max_region_bytes", c_size_t),
        ("max_regions", c_size_t),
    )


DeviceList = POINTER(c_void_p)


class CComponent(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        (
            "open",
            ctypes.CFUNCTYPE(c_int, c_char_p, POINTER(c_void_p), POINTER(DeviceList), POINTER(c_size_t)),
        ),
        ("reg", ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(CRequest), POINTER(c_uint64))),
        ("dereg", ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(c_uint64))),
        ("close", ctypes.CFUNCTYPE(c_int, c_void_p)),
    )


def _copy_in(target: ctypes.Structure, address: int, c_name: str, least: int) -> None:
    """Copy the fields that both the library's btl.h and ours have. Any that only ours has stay zero."""
    size = c_size_t.from_address(address).value
    if size < least:
        raise ValueError(f"a {c_name} has struct_size {size}, below {least}. Set it to sizeof({c_name})")
    ctypes.memmove(ctypes.addressof(target), address, min(size, ctypes.sizeof(target)))


def read_component(address: int) -> CComponent:
    table = CComponent()
    _copy_in(table, address, "btl_component", ctypes.sizeof(table))
    if missing := [field for field in ("name", "open", "reg", "dereg", "close") if not getattr(table, field)]:
        raise ValueError(f"{SYMBOL} has NULL for {', '.join(missing)}. Every field is required")
    return table


def read_device(address: int | None) -> CDevice:
    if not address:
        raise ValueError("open gave a NULL device")
    device = CDevice()
    _copy_in(device, address, "btl_device", CDevice.flags.offset)
    if not device.name:
        raise ValueError("open gave a device with no name")
    return device
