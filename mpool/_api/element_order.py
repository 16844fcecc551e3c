"""Whether a registration's bytes, from first to last, are the elements of the object that it was made of."""

from typing import Any

from mpool._freshness.buffers import OwnMemory, imported_class
from mpool._freshness.foreign import read_export


class RangeKeeper(tuple[object]):
    """Holds the `owner=` of a raw range. The caller asked for bytes, so that object's layout does not matter."""

    __slots__ = ()


def _tensor_disorder(tensor: Any) -> str | None:
    if tensor.is_conj() or tensor.is_neg():
        return "it is a conjugate or negative view. Use tensor.resolve_conj().resolve_neg().contiguous()"
    return None if tensor.is_contiguous() else "it is transposed or strided. Use tensor.contiguous()"


def _buffer_disorder(exporter: object, is_in_order: bool) -> str | None:
    if getattr(getattr(exporter, "dtype", None), "hasobject", False):
        return "it holds pointers to Python objects. Use an array of numbers or bytes"
    return None if is_in_order else "it is in Fortran order, reversed or strided. Use numpy.ascontiguousarray"


def disorder_of(kept: Any) -> str | None:
    """If they are not, the reason and the remedy. `kept` is the object, or tuples that start with it."""
    while type(kept) is tuple:
        kept = kept[0]
    if kept is None or isinstance(kept, RangeKeeper | OwnMemory):
        return None
    if isinstance(kept, memoryview):
        return _buffer_disorder(kept.obj, kept.c_contiguous)
    if isinstance(kept, imported_class("numpy", "ndarray")):
        return _buffer_disorder(kept, kept.flags.c_contiguous)
    if isinstance(kept, imported_class("torch", "Tensor")):
        return _tensor_disorder(kept)
    if (export := read_export(kept)) and not export.span.is_in_order:
        return "it is transposed, reversed or strided. Use a contiguous copy"
    return None
