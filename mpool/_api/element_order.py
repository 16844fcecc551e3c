"""Where the elements of a registration's object lie, from first to last."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mpool._freshness.buffers import OwnMemory, holds_objects, imported_class
from mpool._freshness.foreign import read_export, span_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

MOST_RUNS = 1 << 24


class RangeKeeper(tuple[object]):
    """Holds the `owner=` of a raw range. The caller asked for bytes, so that object's layout does not matter."""

    __slots__ = ()


class Order(NamedTuple):
    """Of an object whose bytes are not simply its elements in order. Strides are in bytes."""

    shape: Sequence[int] = ()
    strides: Sequence[int] = ()
    itemsize: int = 0
    objection: str | None = None  # Why no order of its bytes gives its elements, and the remedy.


_CONJUGATE = Order(objection="it is a conjugate or negative view. Use tensor.resolve_conj().resolve_neg()")
_OBJECTS = Order(objection="it holds pointers to Python objects. Use an array of numbers or bytes")


def order_of(kept: Any) -> Order | None:
    """None if its bytes are its elements in order. `kept` is the object, or tuples that start with it."""
    while type(kept) is tuple:
        kept = kept[0]
    if isinstance(kept, imported_class("torch", "Tensor")):
        if kept.is_conj() or kept.is_neg():
            return _CONJUGATE
        if kept.is_contiguous():
            return None
        return Order(kept.shape, [step * kept.element_size() for step in kept.stride()], kept.element_size())
    if isinstance(kept, (memoryview, imported_class("numpy", "ndarray"))):
        if holds_objects(kept):
            return _OBJECTS
        is_in_order = getattr(kept, "flags", kept).c_contiguous
        return None if is_in_order else Order(kept.shape or (), kept.strides or (), kept.itemsize)
    if kept is None or isinstance(kept, RangeKeeper | OwnMemory):
        return None
    if isinstance(kept, Order):
        return kept
    export = read_export(kept)
    return Order(*export.steps) if export and not export.span.is_in_order else None


def runs_of(order: Order | None, address: int, nbytes: int) -> "NDArray[Any]":
    """`address` is that of the object's lowest byte."""
    import numpy

    if order is None:
        return numpy.array(((address, nbytes),), "int64")
    if order.objection:
        raise ValueError(f"this object's bytes are not its elements: {order.objection}.")
    span = span_of(order.shape, order.strides, order.itemsize)
    if span.nbytes != nbytes:
        raise ValueError("this object's shape or strides have changed since it was registered")
    axes = [(size, step) for size, step in zip(order.shape, order.strides, strict=True) if size != 1]
    length = order.itemsize
    while axes and axes[-1][1] == length:
        length *= axes.pop()[0]
    if (count := math.prod(size for size, _ in axes)) > MOST_RUNS:
        raise ValueError(
            f"this object lies in {count:,} runs, and the most is {MOST_RUNS:,}. Use a contiguous copy."
        )
    runs = numpy.empty((count, 2), "int64")
    starts = numpy.ix_(*(numpy.arange(size, dtype="int64") * step for size, step in axes))
    runs[:, 0], runs[:, 1] = numpy.ravel(sum(starts, address - span.offset)), length
    return runs
