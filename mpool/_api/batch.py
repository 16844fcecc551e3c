"""Many ranges, registered and released together."""

import ctypes
from typing import Any, Self

from mpool._api.batch_ranges import Ranges
from mpool._api.registration import begin_wait, callers_site, refuse_second_release, wait_for
from mpool._base.errors import InvalidReleaseError
from mpool._base.request import Options
from mpool._cache import miss
from mpool._cache.cache import Cache
from mpool._cache.segments import Segment, held_segments, only_segment, under
from mpool._native.functions import BatchTableAddress
from mpool._native.handles import Owner
from mpool._native.layout import INDEX_MASK, Request
from mpool._native.loader import native
from mpool._state.waits import Wait


class Batch:
    """The registrations of one `Pool.register_many`, in the order asked for. A `with` releases them at its end."""

    __slots__ = (
        "__weakref__",
        "_end_site",
        "_held",
        "_kept",
        "_owners",
        "_parent",
        "_parts",
        "_planned",
        "_rows",
        "_site",
        "_table",
        "_table_address",
    )

    def __init__(self, cache: Cache, ranges: Ranges, options: Options, site: int) -> None:
        self._rows, self._kept, self._owners, are_objects = ranges
        self._parent, self._site, self._end_site, self._held = cache, site, 0, True
        # The holds of the ranges that Python planned, by position and as a list. A record takes over a single one.
        self._planned: dict[int, list[int]] = {}
        self._parts: list[list[int]] = []
        self._table = table = ranges.table()
        self._table_address = BatchTableAddress(ctypes.addressof(table))
        table.parts, table.common = id(self._parts), cache.new_request(options, site, is_raw=not are_objects)
        table.common.handle, table.common.owner = id(self), 0 if are_objects else id(self._owners[0])
        native.serve_many(cache.address, self._table_address)

    def _plan(self, address: int) -> None:
        """The kernels call this with a request that they cannot serve."""
        self._planned[self._table.next] = holds = list[int]()
        self._parts.append(holds)
        miss.plan(self._parent, Request.from_address(address), holds)

    def __len__(self) -> int:
        return int(self._rows.shape[1])

    def _check_held(self) -> None:
        if not self._held:
            raise InvalidReleaseError(f"this batch on {self._parent.name} was released, and has no keys")
        if not self._parent.table.open:
            raise self._parent.revoked()

    @property
    def segments(self) -> list[tuple[Segment, ...]]:
        """For each range, the regions that cover it. Raises as `Registration.segments` does."""
        self._check_held()
        record = self._parent.tables.records.record
        holds = [
            self._planned.get(position, [])[:] or [record(ticket & INDEX_MASK).link]
            for position, ticket in enumerate(self._rows[2].tolist())
        ]
        self._check_held()
        segments = [
            under(held_segments(self._parent, each), self._parent.from_index(start)[0], nbytes)
            for each, start, nbytes in zip(holds, *self._rows[:2].tolist(), strict=True)
        ]
        self._check_held()
        return segments

    @property
    def keys(self) -> list[Any]:
        """A key for each range. Raises `RegistrationError` if any range is several segments."""
        keys: list[Any] = []
        native.keys_of_many(self._parent.address, self._table_address, keys)
        self._check_held()
        return (
            keys
            if len(keys) == len(self)
            else [only_segment(self._parent, each).key for each in self.segments]
        )

    def release(self, *, after: object = None) -> None:
        """Releases every range, as `Registration.release` does one. A second release raises `InvalidReleaseError`."""
        site = callers_site(self._parent)
        if not self._release(site, after):
            address = self._parent.from_index(int(self._rows[0, 0]))[0] if len(self) else 0
            refuse_second_release(
                self._parent, address, int(self._rows[1].sum()), site, self._site, self._end_site
            )

    def _release(self, site: int, after: object = None) -> bool:
        cache = self._parent
        is_over = wait_for(cache, after, self._kept) if self._held else None
        if is_over:
            tickets = self._rows[2].tolist()
            wait = Wait(self._kept, int(self._rows[1].sum()), self._end, is_over, True)
        held, self._held = self._held, False
        if not held:
            return False
        self._end_site = site
        try:
            if is_over and cache.context.observer:
                cache.context.observer.handed_over(self, self)
            begin_wait(cache, self, tickets, wait) if is_over else self._end()
        except KeyboardInterrupt:
            begin_wait(cache, self, tickets, wait) if is_over else self._end()
            raise
        return True

    def _end(self) -> None:
        native.release_many(self._parent.address, self._table_address)
        self._kept = None

    def _has_owner(self, owner: Owner) -> bool:
        return owner in self._owners

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._release(callers_site(self._parent))

    def __repr__(self) -> str:
        return f"<mpool.Batch of {len(self)} ranges on {self._parent.name}, {'held' if self._held else 'released'}>"
