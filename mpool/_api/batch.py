"""Many ranges, registered and released together."""

import ctypes
from functools import partial
from typing import Any, Self

from leakcheck._spi import PERMANENT
from mpool._api.batch_ranges import Ranges
from mpool._api.registration import callers_site, refuse_second_release, wait_for
from mpool._base.errors import InvalidReleaseError
from mpool._base.request import Options
from mpool._cache.cache import Cache
from mpool._cache.deregister_queue import releasing
from mpool._cache.miss import hold
from mpool._cache.segments import Segment, held_segments, only_key
from mpool._native.functions import BatchTableAddress
from mpool._native.handles import Owner
from mpool._native.layout import AWAITED, HOLD_SHIFT, BatchTable
from mpool._native.loader import native
from mpool._state.events import Observer
from mpool._state.waits import Wait


class Batch:
    """The registrations of one `Pool.register_many`, in the order asked for. A context manager."""

    __slots__ = (
        "__weakref__",
        "_end_site",
        "_held",
        "_holds",
        "_kept",
        "_objects",
        "_parent",
        "_range_owner",
        "_revokes",
        "_rows",
        "_site",
        "_spans",
        "_table",
        "_table_address",
    )

    def __init__(self, cache: Cache, ranges: Ranges, site: int) -> None:
        rows, self._kept, options, self._range_owner, self._objects = ranges
        self._parent, self._rows, self._site = cache, rows, site
        self._end_site = 0
        self._held = True
        self._revokes = options.cache == "off"
        # The table has the holds of the ranges that hit at once. Those of the others are in this list.
        self._holds: list[int] = []
        self._spans: dict[int, slice] = {}
        first, stride = rows.__array_interface__["data"][0], 8 * rows.shape[1]
        self._table = BatchTable(rows.shape[1], 0, 0, *(first + row * stride for row in range(4)))
        self._table.label = options.label
        self._table_address = BatchTableAddress(ctypes.addressof(self._table))
        try:
            cache.operate(self._holds, self._fill, options)
            if cache.context.observer:
                self._tell_observer(cache.context.observer, options)
            if cache.table.has_work or cache.context.operations.deferred:
                cache.queue.catch_up()
        except BaseException:
            self._let_go(site)
            raise

    def _tell_observer(self, observer: Observer, options: Options) -> None:
        cache = self._parent
        if not self._objects:
            ranges = [(cache.from_index(start)[0], nbytes) for start, nbytes in self._rows[:2].T.tolist()]
            observer.registered(cache.name, self, self._site, ranges, options, self._range_owner)
        for asked in self._objects:
            observer.registered(cache.name, self, self._site, [asked.cover], asked.options, asked.owner)

    def _hold(self, position: int, start: int, nbytes: int, options: Options, owner: Owner) -> None:
        first = len(self._holds)
        hold(self._parent, self._holds, start, start + nbytes, options, owner)
        self._spans[position] = slice(first, len(self._holds))

    def _hold_raw_ranges(self, table: BatchTableAddress, options: Options) -> None:
        if native.hold_many(
            self._parent.address, table, options.access, self._parent.hit_kinds(options), self._range_owner
        ):
            missed = (self._rows[2] == 0).nonzero()[0]
            for position, start, nbytes in zip(
                missed.tolist(), *self._rows[:2, missed].tolist(), strict=True
            ):
                self._hold(position, start, nbytes, options, self._range_owner)
                self._table.flags |= native.raw_flags(start, start + nbytes)

    def _record(self, count: int) -> None:
        """Gives the first `count` ranges their ledger records, where they have none yet."""
        self._table.count = count
        while not native.record_many(self._parent.address, self._table_address, self._site, self):
            self._parent.tables.grow_records()

    def _fill(self, options: Options) -> None:
        cache, table = self._parent, self._table_address
        try:
            self._table.flags |= PERMANENT * options.permanent
            if not self._objects:
                self._hold_raw_ranges(table, options)
            for position, (_, cover, _, owner, own_options) in enumerate(self._objects):
                self._hold(position, cache.to_index(*cover, own_options.memory), cover[1], own_options, owner)
                if not cache.overlap:  # The next object may share a page, and needs to know who holds it.
                    self._record(position + 1)
            self._record(len(self))
        except BaseException:
            native.release_many(cache.address, table)
            raise

    def __len__(self) -> int:
        return int(self._rows.shape[1])

    def _check_held(self) -> None:
        if not self._held:
            raise InvalidReleaseError(f"this batch on {self._parent.name} was released, and has no keys")
        if not self._parent.table.open:
            raise self._parent.revoked()

    @property
    def segments(self) -> list[tuple[Segment, ...]]:
        """For each range, the regions that cover it."""
        self._check_held()
        segments = [
            held_segments(self._parent, [taken] if taken else self._holds[self._spans[position]])
            for position, taken in enumerate(self._rows[2].tolist())
        ]
        self._check_held()
        return segments

    @property
    def keys(self) -> list[Any]:
        """A key for each range. Raises if any range is several segments."""
        self._check_held()
        if not self._parent.overlap or len(self._holds) != len(self._spans):
            return [only_key(self._parent, segments) for segments in self.segments]
        holds = self._rows[2].copy()
        holds[list(self._spans)] = self._holds
        keys = list(map(native.key_of, (holds >> HOLD_SHIFT).tolist()))
        self._check_held()
        return keys

    def release(self, *, after: object = None) -> None:
        """Releases every range. A second release raises InvalidReleaseError.

        after: as for `Registration.release`.
        """
        site = callers_site(self._parent)
        if not self._release(site, after):
            address = self._parent.from_index(int(self._rows[0, 0]))[0] if len(self) else 0
            refuse_second_release(
                self._parent, address, int(self._rows[1].sum()), site, self._site, self._end_site
            )

    def _release(self, site: int, after: object = None) -> bool:
        cache = self._parent
        is_over = wait_for(cache, after, self._kept) if self._held else None
        held, self._held = self._held, False
        if held and is_over:
            self._end_site = site
            wait = Wait(self._kept, int(self._rows[1].sum()), partial(self._end, site), is_over, True)
            for ticket in self._rows[3].tolist():
                native.add_record_flags(ticket, PERMANENT | AWAITED)
            cache.waits.add(self, wait, cache.waits)
        elif held and not cache.tables.inherited:
            self._end(site)
        return held

    def _end(self, site: int) -> None:
        self._let_go(site)
        if self._parent.context.observer:
            self._parent.context.observer.released(self)

    def _has_owner(self, owner: Owner) -> bool:
        return self._range_owner is owner or any(asked.owner is owner for asked in self._objects)

    def _let_go(self, site: int) -> None:
        self._held, self._end_site = False, site
        try:
            self._end_holds()
            self._parent.queue.catch_up(self._kept, patient=self._revokes)
            self._kept = None
        finally:
            releasing.discard(self)

    def _end_holds(self) -> None:
        cache = self._parent
        try:
            releasing.add(self)
            # Raw ranges share one owner, so one report stands for them all.
            owners = [asked.owner for asked in self._objects] or [self._range_owner]
            for position, owner in enumerate(owners[: self._table.recorded]):
                native.report_if_moved(owner, cache.address, int(self._rows[3, position]))
        finally:
            try:
                native.release_many(cache.address, self._table_address)
            finally:
                native.drop_holds(cache.address, self._holds, 0, False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._release(callers_site(self._parent))

    def __repr__(self) -> str:
        return f"<mpool.Batch of {len(self)} ranges on {self._parent.name}, {'held' if self._held else 'released'}>"
