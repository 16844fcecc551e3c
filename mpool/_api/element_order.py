"""Where the elements of a registration's object lie, from first to last."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from mpool._freshness.buffers import OwnMemory, holds_objects, imported_class
from mpool._freshness.foreign import read_export, span_of
from mpool._freshness.owners import learn_type_of
from mpool._native.cpython import immortal
from mpool._native.loader import native

if TYPE_CHECKING:
    from numpy.typing import NDArray

MOST_RUNS = 1 << 24
_MOST_RUNS_KEPT = 1024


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
        itemsize = kept.element_size()
        return Order(kept.shape, [step * itemsize for step in kept.stride()], itemsize)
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


def _runs_from_zero(axes: Sequence[tuple[int, int]], length: int) -> "NDArray[Any]":
    """For an object whose lowest byte is at 0. Each axis is a size and a stride."""
    import numpy

    starts = numpy.array([sum((1 - size) * step for size, step in axes if step < 0)], "int64")
    for size, step in axes:
        starts = (starts[:, None] + numpy.arange(size) * step).ravel()
    runs = numpy.empty((len(starts), 2), "int64")
    runs[:, 0], runs[:, 1] = starts, length
    return runs


@lru_cache(64)
def _pattern(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[int, Callable[[], "NDArray[Any]"]]:
    """The bytes that such an object spans, and what makes its runs. The pages of a KV cache all share one pattern."""
    nbytes = span_of(shape, strides, itemsize).nbytes
    axes = [(size, step) for size, step in zip(shape, strides, strict=True) if size != 1]
    length = itemsize
    while axes and axes[-1][1] == length:
        length *= axes.pop()[0]
    if (count := math.prod(size for size, _ in axes)) > MOST_RUNS:
        raise ValueError(
            f"this object lies in {count:,} runs, and the most is {MOST_RUNS:,}. Use a contiguous copy."
        )
    make = partial(_runs_from_zero, axes, length)
    return nbytes, make().copy if count <= _MOST_RUNS_KEPT else make


def runs_of(order: Order | None, address: int, nbytes: int) -> "NDArray[Any]":
    """`address` is that of the object's lowest byte."""
    import numpy

    if order is None:
        runs = numpy.array(((address, nbytes),), "int64")
        # A program that registers only tensors has not shown the kernels an array yet.
        if not native.bindings.one_run and learn_type_of(runs):
            native.bindings.one_run = immortal(runs.copy())  # The compiled getter copies it.
        return runs
    if order.objection:
        raise ValueError(f"this object's bytes are not its elements: {order.objection}.")
    spanned, make = _pattern(tuple(order.shape), tuple(order.strides), order.itemsize)
    if spanned != nbytes:
        raise ValueError("this object's shape or strides have changed since it was registered")
    runs = make()
    starts = runs[:, 0]
    starts += address
    return runs
