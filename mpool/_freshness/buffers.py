"""Where an object's bytes are, and what keeps them there."""

import contextlib
import ctypes
import re
import sys
from typing import Any, NamedTuple

from mpool._base.errors import MpoolError
from mpool._freshness.foreign import read_export, span_of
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

    @property
    def memory(self) -> str:
        return "host"


def imported_class(module: str, name: str) -> Any:
    """For `isinstance`. It matches nothing until the program has finished importing the module itself."""
    return getattr(sys.modules.get(module), name, ())


def _not_contiguous(value: object, remedy: str) -> ValueError:
    return ValueError(
        f"cannot register this {type(value).__name__}: it is not contiguous. "
        f"Pass whole=True to register its base, or register a copy from {remedy}."
    )


def _tensor_memory(tensor: Any) -> str:
    if (device := tensor.device).type == "cpu":
        return "host"
    if device.type != "cuda":
        raise ValueError(f"cannot register a tensor on {device}: only cpu and cuda memory can be")
    return f"cuda:{device.index or 0}"


def _storage_of(tensor: Any) -> Any:
    """Refuses a tensor that only stands for others, as a subclass may, or whose elements are in no memory."""
    _tensor_memory(tensor)
    with contextlib.suppress(RuntimeError):
        storage = tensor.untyped_storage()
        if not tensor.numel() or (
            storage.device.type != "meta" and (storage.data_ptr() or not storage.nbytes())
        ):
            return storage
    remedy = "this rank's part, from `.to_local()`" if hasattr(tensor, "to_local") else "a plain tensor"
    raise ValueError(
        f"cannot register this {type(tensor).__name__}: it has no memory of its own. Register {remedy}."
    )


def _describe_tensor(tensor: Any, torch: Any, with_gaps: bool) -> Buffer:
    if tensor.layout != torch.strided:
        raise _not_contiguous(tensor, "tensor.contiguous()")
    storage, itemsize = _storage_of(tensor), tensor.element_size()
    nbytes = tensor.numel() * itemsize
    if not tensor.is_contiguous():
        span = span_of(tensor.shape, [stride * itemsize for stride in tensor.stride()], itemsize)
        if not (span.is_dense or with_gaps):
            raise _not_contiguous(tensor, "tensor.contiguous()")
        nbytes = span.nbytes
    if tensor.storage_offset() * itemsize + nbytes > storage.nbytes() and nbytes:
        if tensor.is_quantized:
            raise ValueError(
                "cannot register this tensor: its elements are not whole bytes. Register its storage."
            )
        raise ValueError(f"cannot register this tensor: its storage was resized to {storage.nbytes()} bytes")
    # The storage too, since `tensor.set_` would let it go.
    return Buffer(tensor.data_ptr(), nbytes, False, _tensor_memory(tensor), (tensor, storage))


def describe(value: Any, *, with_gaps: bool = False) -> Buffer:
    """Where the object's bytes are. If `with_gaps` allows a strided view, that is from its lowest byte to its
    highest."""
    if isinstance(value, OwnMemory):
        return Buffer(value._address, value._nbytes, False, value.memory, value)
    facts, ndarray = BufferFacts(), imported_class("numpy", "ndarray")
    if isinstance(value, ndarray) and type(value) is not ndarray:
        value = ndarray.view(value, ndarray)
    kept = native.keep_buffer(value, bool(with_gaps), BufferFactsAddress(ctypes.addressof(facts)))
    if kept is not None:
        return tuple.__new__(Buffer, (facts.address, facts.nbytes, facts.readonly, "host", kept))
    if isinstance(value, imported_class("torch", "Tensor")):
        return _describe_tensor(value, sys.modules["torch"], with_gaps)
    if isinstance(value, imported_class("torch", "UntypedStorage")):
        memory = _tensor_memory(value)
        try:
            return Buffer(value.data_ptr(), value.nbytes(), False, memory, value)
        except RuntimeError as error:
            raise ValueError(f"cannot register this storage: {error}") from None
    if not isinstance(value, ndarray):
        try:
            memoryview(value).release()  # A closed mmap or a released view says so here.
        except TypeError:
            return _describe_foreign(value, with_gaps)
    raise _not_contiguous(value, "numpy.ascontiguousarray")


def _describe_foreign(value: Any, with_gaps: bool) -> Buffer:
    if (export := read_export(value)) is None:
        raise TypeError(
            f"cannot register a {type(value).__name__}: give a buffer, numpy array, torch tensor, Block, or an object "
            "with __dlpack__ or __cuda_array_interface__; or use register_range for raw memory"
        ) from None
    if not (export.span.is_dense or with_gaps):
        raise _not_contiguous(value, "its own library") from None
    address = export.address + export.span.offset
    return Buffer(address, export.span.nbytes, export.readonly, export.memory, (value, export.kept))


def as_exporter(value: Any) -> Any:
    """The object that stands for this one's memory, where it has no buffer of its own."""
    if isinstance(value, imported_class("multiprocessing.shared_memory", "SharedMemory")):
        if value.buf is None:
            raise ValueError("cannot register this SharedMemory: it is closed")
        return value.buf
    return value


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
        if (
            base.memory == widest.memory
            and base.address <= widest.address
            and base.address + base.nbytes >= widest.address + widest.nbytes
        ):
            widest = base._replace(kept=(view.kept, base.kept))


def extent_kept_by(kept: Any) -> tuple[int, int] | None:
    """The host memory that stays where it is while a registration keeps this."""
    while isinstance(kept, tuple) and kept:
        kept = kept[0]
    try:
        base = describe_base(kept, describe(kept, with_gaps=True))
    except (TypeError, ValueError, MpoolError):
        return None
    return (base.address, base.address + base.nbytes) if base.memory == "host" else None


def extents_kept_by(kept: Any) -> list[tuple[int, int]]:
    """The same for lists of such objects, however nested."""
    if isinstance(kept, list):
        return [extent for each in kept for extent in extents_kept_by(each)]
    return [extent] if kept is not None and (extent := extent_kept_by(kept)) else []


def holds_objects(kept: Any) -> bool:
    """Whether what a registration keeps has references to Python objects in its memory."""
    if isinstance(kept, tuple):
        return any(map(holds_objects, kept))
    if isinstance(kept, memoryview):
        without_names = re.sub(":[^:]*:", "", kept.format)
        return "O" in without_names or holds_objects(kept.obj)
    return isinstance(kept, imported_class("numpy", "ndarray")) and kept.dtype.hasobject
