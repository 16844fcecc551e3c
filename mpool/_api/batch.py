"""Many ranges, registered and released together."""

import ctypes
from typing import TYPE_CHECKING, Any, Self

from leakcheck._spi import PERMANENT
from mpool._api.registration import callers_site, refuse_second_release
from mpool._base.errors import InvalidReleaseError
from mpool._base.request import Options, checked_range
from mpool._cache.cache import Cache
from mpool._cache.index import HIT_KINDS
from mpool._cache.miss import hold
from mpool._cache.segments import Segment, held_segments, only_key
from mpool._native.functions import BatchTableAddress
from mpool._native.layout import HOLD_SHIFT, HOST_LIMIT, BatchTable
from mpool._native.loader import native

if TYPE_CHECKING:
    from numpy.typing import NDArray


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


def checked_ranges(cache: Cache, addresses: Any, sizes: Any, memory: str) -> "NDArray[Any]":
    """Four rows: where each range starts in the cache's index, its size, and room for its hold and ticket."""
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


class Batch:
    """The registrations of one `Pool.register_many`, in the order asked for. A context manager."""

    __slots__ = (
        "__weakref__",
        "_cache",
        "_end_site",
        "_held",
        "_holds",
        "_kept",
        "_revokes",
        "_rows",
        "_site",
        "_spans",
        "_table",
    )

    def __init__(
        self, cache: Cache, rows: "NDArray[Any]", owner: object, options: Options, site: int
    ) -> None:
        self._cache, self._rows, self._kept, self._site = cache, rows, owner, site
        self._end_site = 0
        self._held = True
        self._revokes = options.cache == "off"
        # The table has the holds of the ranges that hit at once. Those of the others are in this list.
        self._holds: list[int] = []
        self._spans: dict[int, slice] = {}
        first, stride = rows.__array_interface__["data"][0], 8 * rows.shape[1]
        self._table = BatchTable(rows.shape[1], 0, 0, *(first + row * stride for row in range(4)))
        try:
            cache.operate(self._holds, self._fill, options)
            if cache.context.observer:
                ranges = [(cache.from_index(start)[0], nbytes) for start, nbytes in rows[:2].T.tolist()]
                cache.context.observer.registered(cache.name, self, site, ranges, options)
            if cache.table.has_work or cache.context.operations.deferred:
                cache.queue.catch_up()
        except BaseException:
            self._let_go(site)
            raise

    def _fill(self, options: Options) -> None:
        cache, table, holds = self._cache, BatchTableAddress(ctypes.addressof(self._table)), self._holds
        try:
            if native.hold_many(cache.address, table, options.access, HIT_KINDS[options.cache]):
                missed = (self._rows[2] == 0).nonzero()[0]
                for position, start, nbytes in zip(
                    missed.tolist(), *self._rows[:2, missed].tolist(), strict=True
                ):
                    first = len(holds)
                    hold(cache, holds, start, start + nbytes, options)
                    self._spans[position] = slice(first, len(holds))
                    self._table.flags |= native.raw_flags(start, start + nbytes)
            self._table.flags |= PERMANENT * options.permanent
            while not native.record_many(cache.address, table, self._site, self):
                cache.tables.grow_records()
        except BaseException:
            native.release_many(cache.address, table)
            raise

    def __len__(self) -> int:
        return int(self._rows.shape[1])

    def _check_held(self) -> None:
        if not self._held:
            raise InvalidReleaseError(f"this batch on {self._cache.name} was released, and has no keys")
        if not self._cache.table.open:
            raise self._cache.revoked()

    @property
    def segments(self) -> list[tuple[Segment, ...]]:
        """For each range, the regions that cover it."""
        self._check_held()
        segments = [
            held_segments(self._cache, [taken] if taken else self._holds[self._spans[position]])
            for position, taken in enumerate(self._rows[2].tolist())
        ]
        self._check_held()
        return segments

    @property
    def keys(self) -> list[Any]:
        """A key for each range. Raises if any range is several segments."""
        self._check_held()
        if not self._cache.overlap or len(self._holds) != len(self._spans):
            return [only_key(self._cache, segments) for segments in self.segments]
        holds = self._rows[2].copy()
        holds[list(self._spans)] = self._holds
        keys = list(map(native.key_of, (holds >> HOLD_SHIFT).tolist()))
        self._check_held()
        return keys

    def release(self) -> None:
        """Releases every range. A second release raises InvalidReleaseError."""
        site = callers_site(self._cache)
        if not self._release(site):
            address = self._cache.from_index(int(self._rows[0, 0]))[0] if len(self) else 0
            refuse_second_release(
                self._cache, address, int(self._rows[1].sum()), site, self._site, self._end_site
            )

    def _release(self, site: int) -> bool:
        held, self._held = self._held, False
        if held and not self._cache.tables.inherited:
            self._let_go(site)
            if self._cache.context.observer:
                self._cache.context.observer.released(self)
        return held

    def _let_go(self, site: int) -> None:
        cache = self._cache
        self._held, self._end_site = False, site
        try:
            native.release_many(cache.address, BatchTableAddress(ctypes.addressof(self._table)))
        finally:
            native.drop_holds(cache.address, self._holds, 0, False)
        kept, self._kept = self._kept, None
        cache.queue.catch_up(kept, patient=self._revokes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._release(callers_site(self._cache))

    def __repr__(self) -> str:
        return f"<mpool.Batch of {len(self)} ranges on {self._cache.name}, {'held' if self._held else 'released'}>"
