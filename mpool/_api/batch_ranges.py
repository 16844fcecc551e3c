"""The ranges of one `register_many`, from addresses and sizes or from a list of objects."""

import ctypes
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from mpool._api.asked import Keywords, ask_for_object, owner_of_range
from mpool._base.request import Options, checked_range
from mpool._cache.cache import Cache
from mpool._freshness.owners import RAW
from mpool._native.functions import BatchTableAddress
from mpool._native.handles import Owner
from mpool._native.layout import HOST_LIMIT, BatchTable
from mpool._native.loader import native

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ROWS = ("starts", "sizes", "tickets", "cover_starts", "cover_ends", "accesses")


class Ranges(NamedTuple):
    rows: "NDArray[Any]"  # `BatchTable`'s arrays: three for raw ranges, and six for objects.
    kept: object
    owners: list[Owner]  # One for all the raw ranges, or one for each object.
    are_objects: bool

    def table(self) -> BatchTable:
        first, count = self.rows.__array_interface__["data"][0], self.rows.shape[1]
        table = BatchTable(count=count, kept=id(self.kept), owners=id(self.owners) * self.are_objects)
        for row, name in zip(range(len(self.rows)), _ROWS, strict=False):
            setattr(table, name, first + 8 * count * row)
        return table


def _integers(values: Any, name: str) -> "NDArray[Any]":
    import numpy

    array = numpy.asarray(values)
    if array.dtype.kind not in "iu" and array.size:
        # numpy makes floats or objects of a list whose integers share no type.
        array = numpy.asarray(values, dtype=object)
        if not all(
            isinstance(value, int | numpy.integer) and not isinstance(value, bool) for value in array.flat
        ):
            raise TypeError(f"{name} must be integers")
    return array


def _checked_rows(cache: Cache, addresses: Any, sizes: Any, memory: str) -> "NDArray[Any]":
    import numpy

    addresses, sizes = _integers(addresses, "addresses"), _integers(sizes, "sizes")
    if addresses.ndim != 1 or sizes.shape not in ((), addresses.shape):
        raise ValueError(
            f"addresses and sizes must be flat and equally long, not of shapes {addresses.shape} and {sizes.shape}"
        )
    rows = numpy.empty((3, len(addresses)), numpy.int64)
    rows[2] = 0
    if not len(addresses):
        return rows
    if (
        addresses.min() >= 0
        and sizes.min() > 0
        and int(addresses.max()) + int(sizes.max()) <= HOST_LIMIT // 2
    ):
        rows[0] = addresses
        rows[0] += cache.to_index(0, 1, memory)
    else:
        for position, (address, nbytes) in enumerate(
            zip(addresses, numpy.broadcast_to(sizes, addresses.shape), strict=True)
        ):
            try:
                rows[0, position] = cache.to_index(*checked_range(address, nbytes), memory)
            except ValueError as error:
                raise ValueError(f"range {position}: {error}") from None
    rows[1] = sizes
    return rows


def of_addresses(cache: Cache, addresses: Any, sizes: Any, keeper: object, options: Options) -> Ranges:
    rows, owner = _checked_rows(cache, addresses, sizes, options.memory), RAW
    if keeper is not None and rows.shape[1]:
        start, end = int(rows[0].min()), int((rows[0] + rows[1]).max())
        owner = owner_of_range(keeper, cache.from_index(start)[0], end - start, options.memory)
    return Ranges(rows, keeper, [owner], False)


def of_objects(cache: Cache, values: Any, whole: bool, keywords: Keywords, options: Options) -> Ranges:
    import numpy

    # One array or tensor is iterable too, and would silently become its rows.
    if (
        not isinstance(values, Iterable)
        or hasattr(values, "shape")
        or isinstance(values, bytes | bytearray | str)
    ):
        raise TypeError(
            f"register_many takes a list of objects, or addresses and sizes, not a {type(values).__name__}"
        )
    values = list(values)
    kept, owners = list[object]([None]) * len(values), [RAW] * len(values)
    ranges = Ranges(numpy.zeros((6, len(values)), numpy.int64), kept, owners, True)
    table, access = ranges.table(), -1 if keywords.access is None else options.access
    while True:
        native.read_objects(
            cache.address, BatchTableAddress(ctypes.addressof(table)), values, bool(whole), access
        )
        if (position := table.next) == len(values):
            return ranges
        try:
            own_bytes, cover, kept[position], owners[position], own = ask_for_object(
                cache, values[position], whole, keywords
            )
            start = cache.to_index(*cover, own.memory)
        except (TypeError, ValueError) as error:
            advice = " Addresses need sizes." if isinstance(values[position], int) else ""
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"object {position}: {error}{advice and '.'}{advice}") from None
        own_start = start + own_bytes[0] - cover[0]
        ranges.rows[:, position] = own_start, own_bytes[1], 0, start, start + cover[1], own.access
        table.next += 1
