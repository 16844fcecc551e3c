"""The ranges of one `register_many`, from addresses and sizes or from a list of objects."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from mpool._api.asked import Asked, Keywords, ask_for_object, owner_of_range
from mpool._base.request import Options, checked_range
from mpool._cache.cache import Cache
from mpool._freshness.owners import RAW
from mpool._native.handles import Owner
from mpool._native.layout import HOST_LIMIT

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Ranges(NamedTuple):
    rows: "NDArray[Any]"  # Four: where each range starts in the cache's index, its size, its hold and its ticket.
    kept: object
    options: Options
    owner: Owner  # Of all the raw ranges.
    objects: list[Asked]  # Empty for raw ranges. Each object has its own options and owner.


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
    rows = numpy.empty((4, len(addresses)), numpy.int64)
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
    return Ranges(rows, keeper, options, owner, [])


def of_objects(cache: Cache, values: Any, whole: bool, keywords: Keywords) -> Ranges:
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
    options, objects, starts = keywords.checked(cache, False, "host"), [], []
    for position, value in enumerate(values):
        try:
            objects.append(asked := ask_for_object(cache, value, whole, keywords))
            starts.append(cache.to_index(*asked.own_bytes, asked.options.memory))
        except (TypeError, ValueError) as error:
            advice = " Addresses need sizes." if isinstance(value, int) else ""
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"object {position}: {error}{advice and '.'}{advice}") from None
    rows = numpy.zeros((4, len(objects)), numpy.int64)
    rows[0], rows[1] = starts, [asked.own_bytes[1] for asked in objects]
    return Ranges(
        rows,
        [asked.kept for asked in objects],
        options,
        RAW,
        [asked._replace(kept=None) for asked in objects],
    )
