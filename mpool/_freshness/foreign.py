"""Objects of other array libraries, which describe their memory through DLPack or `__cuda_array_interface__`."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpool._native.cpython import capsule_pointer, interpreter_function
from mpool._native.functions import ReachAddress
from mpool._native.layout import DLTensor, Reach
from mpool._native.loader import native

# DLDeviceType. torch calls ROCm's devices "cuda" too.
_HOST_DEVICES = (1, 3, 11)  # The CPU, and host memory that CUDA or ROCm has pinned.
_CUDA_DEVICES = (2, 10, 13)  # CUDA, ROCm, and CUDA's managed memory.
_READ_ONLY, _IS_COPY = 1, 2
_EXCHANGE_CAPSULE = b"dlpack_exchange_api"

_capsule_is_named = interpreter_function("PyCapsule_IsValid", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


class _DLPackExchangeAPI(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("earlier_versions", ctypes.c_void_p),
        ("managed_tensor_functions", ctypes.c_void_p * 3),
        ("dltensor_from_py_object_no_sync", ctypes.c_size_t),
    )


def tensor_reader(cls: type) -> int:
    """The address of the C function that describes this class's instances as DLTensors, or 0 if it offers none."""
    capsule = getattr(cls, "__dlpack_c_exchange_api__", None)
    if not _capsule_is_named(capsule, _EXCHANGE_CAPSULE):
        return 0
    api = _DLPackExchangeAPI.from_address(capsule_pointer(capsule, _EXCHANGE_CAPSULE))
    return api.dltensor_from_py_object_no_sync if api.major == 1 else 0


def span_of(shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> Reach:
    """Strides are in bytes, and None means C's order."""
    sizes, steps, span = array("q", shape), array("q", () if strides is None else strides), Reach()
    if strides is not None and len(steps) != len(sizes):
        raise ValueError("the shape and the strides differ in length")
    first_step = steps.buffer_info()[0] if steps else 0
    native.measure(
        len(sizes), sizes.buffer_info()[0], first_step, 1, itemsize, ReachAddress(ctypes.addressof(span))
    )
    if span.nbytes < 0:
        raise ValueError(f"no array can have the shape {tuple(shape)} and the strides {strides}")
    return span


class Export(NamedTuple):
    address: int  # Of the first element.
    span: Reach
    readonly: bool
    memory: str
    kept: object
    steps: tuple[Sequence[int], Sequence[int], int]  # The shape, the strides if it has any, and the itemsize.


def _refusal(value: object, reason: str) -> ValueError:
    return ValueError(f"cannot register this {type(value).__name__}: {reason}")


def _export_capsule(value: Any) -> object:
    """The capsule is never consumed, so it keeps the memory until it is dropped.

    No stream is named. The protocol has -1 for "do not synchronize", but JAX takes that for the address of a stream.
    """
    try:
        try:
            return value.__dlpack__(max_version=(1, 0), copy=False)
        except TypeError:  # The protocol's own way to meet an exporter from before version 1.
            return value.__dlpack__()
    except BufferError as error:
        raise _refusal(value, f"it cannot be exported without a copy ({error})") from error


def _read_dlpack(value: Any) -> Export:
    capsule, flags = _export_capsule(value), 0
    if _capsule_is_named(capsule, b"dltensor_versioned"):
        managed = _DLManagedTensorVersioned.from_address(capsule_pointer(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            raise _refusal(value, f"it exports DLPack {managed.major}, and mpool reads version 1")
        tensor, flags = managed.tensor, managed.flags
    elif _capsule_is_named(capsule, b"dltensor"):
        tensor = DLTensor.from_address(capsule_pointer(capsule, b"dltensor"))
    else:
        raise _refusal(value, "its __dlpack__ gave no unused DLPack capsule")
    if flags & _IS_COPY:
        raise _refusal(value, "its __dlpack__ gave a copy")
    if tensor.device_type not in (*_HOST_DEVICES, *_CUDA_DEVICES):
        raise _refusal(
            value, f"it is on DLPack device type {tensor.device_type}, which is neither host nor cuda memory"
        )
    itemsize, spare_bits = divmod(tensor.bits * tensor.lanes, 8)
    if spare_bits:
        raise _refusal(value, "its elements are not whole bytes; register a view of it as uint8")
    shape, steps = (
        ctypes.cast(each, ctypes.POINTER(ctypes.c_int64)) for each in (tensor.shape, tensor.strides)
    )
    strides = [step * itemsize for step in steps[: tensor.ndim]] if steps else None
    span = span_of(shape[: tensor.ndim], strides, itemsize)
    memory = "host" if tensor.device_type in _HOST_DEVICES else f"cuda:{tensor.device_id}"
    return Export(
        tensor.data + tensor.byte_offset,
        span,
        bool(flags & _READ_ONLY),
        memory,
        capsule,
        (shape[: tensor.ndim], strides or (), itemsize),
    )


def move_to_device(capsule: object, device: tuple[int, int]) -> None:
    """Makes an unused DLPack capsule say that its memory is on this type and number of device."""
    if _capsule_is_named(capsule, b"dltensor"):
        tensor = DLTensor.from_address(capsule_pointer(capsule, b"dltensor"))
    else:
        tensor = _DLManagedTensorVersioned.from_address(
            capsule_pointer(capsule, b"dltensor_versioned")
        ).tensor
    tensor.device_type, tensor.device_id = device


def _read_cuda_interface(value: Any, interface: Any) -> Export:
    import numpy

    try:
        address, readonly = interface["data"]
        shape, strides = interface["shape"], interface.get("strides")
        itemsize = numpy.dtype(interface["typestr"]).itemsize
        span = span_of(shape, strides, itemsize)
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise _refusal(value, f"its __cuda_array_interface__ is malformed ({error!r})") from error
    # The interface names no device. Libraries that use several say it here.
    device = getattr(getattr(value, "device", None), "id", 0)
    return Export(
        int(address or 0), span, bool(readonly), f"cuda:{int(device)}", None, (shape, strides or (), itemsize)
    )


def read_export(value: Any) -> Export | None:
    """None if the object has neither protocol. DLPack comes first, since it names the device."""
    if hasattr(value, "__dlpack__"):
        return _read_dlpack(value)
    interface = getattr(value, "__cuda_array_interface__", None)
    return None if interface is None else _read_cuda_interface(value, interface)
