"""Where an object's bytes are, and what keeps them there."""

import ctypes
import sys
from typing import Any, NamedTuple

from mpool._base.errors import MpoolError
from mpool._native.cpython import immortal
from mpool._native.functions import BufferFactsAddress
from mpool._native.handles import Handle
from mpool._native.layout import BufferFacts
from mpool._native.loader import native


class Buffer(NamedTuple):
    address: int
    nbytes: int
    readonly: bool
    memory: str
    kept: object


class OwnMemory(Handle):
    """Memory from one of our heaps, which stays where it is while this object lives."""

    __slots__ = ()


def _imported_class(module: str, name: str) -> Any:
    """For `isinstance`. It matches nothing until the program has finished importing the module itself."""
    return getattr(sys.modules.get(module), name, ())


def _not_contiguous(value: object, remedy: str) -> ValueError:
    return ValueError(
        f"cannot register this {type(value).__name__}: it is not contiguous. "
        f"Register its base, or a copy from {remedy}."
    )


def _tensor_memory(tensor: Any) -> str:
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"cannot register a tensor on {tensor.device}: only cpu and cuda memory can be")
    return "host" if tensor.device.type == "cpu" else f"cuda:{tensor.device.index or 0}"


def _is_dense(tensor: Any) -> bool:
    """Whether its elements fill one range, in any order of dimensions, as a transposed tensor's do."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _describe_tensor(tensor: Any, torch: Any) -> Buffer:
    if tensor.layout != torch.strided or not (tensor.is_contiguous() or _is_dense(tensor)):
        raise _not_contiguous(tensor, "tensor.contiguous()")
    storage, nbytes = tensor.untyped_storage(), tensor.numel() * tensor.element_size()
    if tensor.storage_offset() * tensor.element_size() + nbytes > storage.nbytes() and nbytes:
        raise ValueError(f"cannot register this tensor: its storage was resized to {storage.nbytes()} bytes")
    # The storage too, since `tensor.set_` would let it go.
    return Buffer(tensor.data_ptr(), nbytes, False, _tensor_memory(tensor), (tensor, storage))


def describe(value: Any) -> Buffer:
    facts, ndarray = BufferFacts(), _imported_class("numpy", "ndarray")
    if isinstance(value, ndarray):
        if not native.bindings.array_type:  # The fast path learns of arrays here.
            native.bindings.array_type = immortal(ndarray)
        if type(value) is not ndarray:
            value = ndarray.view(value, ndarray)
    kept = native.keep_buffer(value, BufferFactsAddress(ctypes.addressof(facts)))
    if kept is not None:
        return tuple.__new__(Buffer, (facts.address, facts.nbytes, facts.readonly, "host", kept))
    if isinstance(value, OwnMemory):
        return Buffer(value._address, value._nbytes, False, "host", value)
    if isinstance(value, _imported_class("torch", "Tensor")):
        return _describe_tensor(value, sys.modules["torch"])
    if isinstance(value, _imported_class("torch", "UntypedStorage")):
        return Buffer(value.data_ptr(), value.nbytes(), False, _tensor_memory(value), value)
    if not isinstance(value, ndarray):
        try:
            memoryview(value).release()  # A closed mmap or a released view says so here.
        except TypeError:
            raise TypeError(
                f"cannot register a {type(value).__name__}: give a contiguous buffer, numpy array, torch tensor "
                "or Block, or use register_range for raw memory"
            ) from None
    raise _not_contiguous(value, "numpy.ascontiguousarray")


def describe_base(value: Any, view: Buffer) -> Buffer:
    """The largest contiguous buffer that `value` is a view of."""
    widest = view
    while True:
        if isinstance(value, OwnMemory):
            return view._replace(address=value._address, nbytes=value._nbytes)
        if hasattr(value, "untyped_storage"):
            value = value.untyped_storage()
        else:
            value = value.obj if isinstance(value, memoryview) else getattr(value, "base", None)
        if value is None:
            return widest
        try:
            base = describe(value)
        except (TypeError, ValueError):
            continue
        if base.address <= widest.address and base.address + base.nbytes >= widest.address + widest.nbytes:
            widest = base._replace(kept=(view.kept, base.kept))


def extent_kept_by(kept: Any) -> tuple[int, int] | None:
    """The host memory that stays where it is while a registration keeps this."""
    while isinstance(kept, tuple) and kept:
        kept = kept[0]
    try:
        base = describe_base(kept, describe(kept))
    except (TypeError, ValueError, MpoolError):
        return None
    return (base.address, base.address + base.nbytes) if base.memory == "host" else None
