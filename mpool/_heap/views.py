"""A block's memory as a buffer, a numpy array, a torch tensor or a DLPack capsule. Each keeps that memory."""

import math
import sys
from collections.abc import Iterable
from typing import Any

from mpool._base.request import integer
from mpool._freshness.buffers import OwnMemory, imported_class
from mpool._freshness.foreign import move_to_device
from mpool._heap.lease import Lease
from mpool._native.handles import Handle

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_good_torch_types: set[int] = set()  # By identity, since torch's dtypes are never freed.


def require_host(memory: str, error: type[Exception]) -> None:
    if memory != "host":
        raise error(f"this is {memory} memory, which the host cannot read. Use a torch tensor or DLPack.")


def exporter_of(value: Handle, may_be_dropped: bool = False) -> OwnMemory:
    """What exports the buffer of a block, or of a lease. The compiled buffer protocol calls this.

    `numpy.ndarray(buffer=block)` drops the buffer at once, and keeps only the block. So such a block keeps its mapping,
    and that also tells `free` to wait for the block's last reference.
    """
    exporter = value if isinstance(value, OwnMemory) else Lease.of(value, is_view=True)
    require_host(exporter.memory, BufferError)
    if may_be_dropped and exporter is not value:
        value._parts = exporter._parts
    return exporter


def is_torch_type(dtype: object) -> bool:
    return isinstance(dtype, imported_class("torch", "dtype"))


def numpy_type(dtype: Any) -> Any:
    import numpy

    item = numpy.dtype(dtype)
    if item.hasobject or not item.itemsize:
        raise TypeError(f"a block holds plain bytes, so it cannot be an array of {item}")
    return item


def torch_type(dtype: Any) -> Any:
    if id(dtype) in _good_torch_types:
        return dtype
    if not is_torch_type(dtype):
        raise TypeError(f"a tensor needs a torch dtype, such as torch.bfloat16, not {dtype!r:.80}")
    # Without a scale, torch crashes on a quantized tensor.
    if str(dtype).startswith(("torch.qint", "torch.quint")):
        raise TypeError(f"a block holds plain bytes, so it cannot be a tensor of {dtype}")
    _good_torch_types.add(id(dtype))
    return dtype


def dimensions_of(shape: Any) -> tuple[int, ...]:
    if type(shape) is tuple and set(map(type, shape)) == {int}:
        return shape
    is_sequence = isinstance(shape, Iterable) and getattr(shape, "ndim", 1) > 0
    return tuple(integer(size, "a dimension") for size in (shape if is_sequence else [shape]))


def fitted(shape: Any, item: Any, nbytes: int) -> tuple[int, ...]:
    """The dimensions of a view of a block's start. One may be -1, which makes it a view of the whole block."""
    dimensions = (-1,) if shape is None else dimensions_of(shape)
    if min(dimensions, default=0) >= 0 and item.itemsize * math.prod(dimensions) <= nbytes:
        return dimensions
    unknown = [size for size in dimensions if size < 0]
    needed = item.itemsize * math.prod(size for size in dimensions if size >= 0)
    if unknown not in ([], [-1]):
        raise ValueError(f"shape {shape} has a negative size, and only one may be -1")
    if not unknown:
        raise ValueError(f"shape {shape} of {item} needs {needed} bytes, and the block has {nbytes}")
    if not needed or nbytes % needed:
        rows = "" if len(dimensions) == 1 else f"rows of shape {shape} of "
        raise ValueError(f"a block of {nbytes} bytes is no whole number of {rows}{item}; give a shape")
    return tuple(nbytes // needed if size < 0 else size for size in dimensions)


class _Bytes:
    """Describes memory to numpy, which only passes the description on. So it may be a device's."""

    def __init__(self, memory: OwnMemory) -> None:
        self._memory = memory
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (memory._nbytes,),
            "data": (memory._address, False),
        }


def dlpack_device(memory: str) -> tuple[int, int]:
    return (_DLPACK_CPU, 0) if memory == "host" else (_DLPACK_CUDA, int(memory.partition(":")[2] or 0))


def dlpack_capsule(memory: OwnMemory, options: dict[str, Any]) -> Any:
    """mpool starts no work on a device, so there is no stream to wait for."""
    import numpy

    octets: Any = numpy.asarray(_Bytes(memory))
    if memory.memory == "host":
        return octets.__dlpack__(**options)
    device = dlpack_device(memory.memory)
    if options.get("copy") or tuple(options.get("dl_device") or device) != device:
        raise BufferError(f"mpool cannot copy {memory.memory} memory")
    capsule = octets.__dlpack__(**{name: options[name] for name in options.keys() & {"max_version"}})
    move_to_device(capsule, device)
    return capsule


def tensor_over(memory: OwnMemory, dtype: Any, shape: Any) -> Any:
    """For host memory that has exactly that many items. `resize_` only gives the shape, and makes no second tensor."""
    return sys.modules["torch"].frombuffer(memory, dtype=dtype).resize_(shape)


def tensor_of(memory: OwnMemory, dtype: Any, dimensions: tuple[int, ...]) -> Any:
    """For the start of any memory."""
    torch, count = sys.modules["torch"], math.prod(dimensions)
    if memory.memory == "host" and count:
        return torch.frombuffer(memory, dtype=dtype, count=count).resize_(dimensions)
    octets = torch.from_dlpack(dlpack_capsule(memory, {}))
    return octets[: count * dtype.itemsize].view(dtype).view(dimensions)
