"""The range of memory that a strided array touches."""

from collections.abc import Sequence
from typing import NamedTuple


class Span(NamedTuple):
    offset: int  # Of the lowest byte, from the first element. It is negative where a stride is.
    nbytes: int
    is_dense: bool  # The elements fill the range, in any order of dimensions, as a transposed array's do.
    is_in_order: bool = True  # They fill it in C's order.


def span_of(shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> Span:
    """Strides are in bytes, and None means C order."""
    if 0 in shape:
        return Span(0, 0, True)
    filled = itemsize
    if strides is None:
        for size in shape:
            filled *= size
        return Span(0, filled, True)
    low, high, is_dense = 0, itemsize, True
    for stride, size in sorted(zip(strides, shape, strict=True), key=lambda axis: abs(axis[0])):
        is_dense &= size == 1 or abs(stride) == filled
        filled *= size
        reach = (size - 1) * stride
        low, high = low + min(reach, 0), high + max(reach, 0)
    steps = [stride for stride, size in zip(strides, shape, strict=True) if size > 1]
    return Span(low, high - low, is_dense, is_dense and not low and steps == sorted(steps, reverse=True))
