"""A caller's hold on the regions that cover a range."""

import sys
from typing import Any, NoReturn, Self

from mpool._api.asked import Range
from mpool._base.errors import InvalidReleaseError
from mpool._base.request import Options
from mpool._cache import miss
from mpool._cache.cache import Cache
from mpool._cache.deregister_queue import releasing
from mpool._cache.index import HIT_KINDS
from mpool._cache.segments import Segment, held_segments, only_key
from mpool._native.handles import Handle
from mpool._native.layout import INDEX_MASK
from mpool._native.loader import native


def callers_site(cache: Cache) -> int:
    """The site from which the program called the method that calls this."""
    return cache.context.sites.of(sys._getframe(2), cache.table.num_callers)


def refuse_second_release(
    cache: Cache, address: int, nbytes: int, site: int, made: int, ended: int
) -> NoReturn:
    message = "Invalid release of a registration"
    if not cache.tables.inherited:
        message = cache.context.scope.error(
            "invalid-release",
            message,
            site=site,
            detail=f"Address {address:#x} starts {nbytes:,} bytes on {cache.name} that were already released",
            freed=ended,
            allocated=made,
            allocated_title="They were registered at",
        )
    raise InvalidReleaseError(message)


class Registration(Handle):
    """Keeps its buffer alive and its keys valid until it is released. Dropping it instead is a leak."""

    __slots__ = ("__weakref__",)
    _parent: Cache

    def __init__(self) -> None:
        raise TypeError("a Registration comes from Pool.register or Pool.register_range")

    @property
    def address(self) -> int:
        """As it was asked for."""
        return self._parent.from_index(self._address)[0]

    @property
    def nbytes(self) -> int:
        """As it was asked for."""
        return self._nbytes

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The regions that cover the range, in order of address."""
        cache = self._parent
        holds = getattr(self, "_parts", None)
        if holds is None and self._ticket and cache.table.open:
            holds = [cache.tables.records.record(self._ticket & INDEX_MASK).link]
        segments = held_segments(cache, list(holds or ())) if self._ticket else ()
        if not self._ticket:
            raise InvalidReleaseError(f"this registration with {cache.name} was released, and has no key")
        return segments

    @property
    def key(self) -> Any:
        """The transport's key. With several segments, each has its own, and this raises."""
        return only_key(self._parent, self.segments)

    def release(self) -> None:
        """Gives up the hold. A second release raises InvalidReleaseError."""
        site = callers_site(self._parent)
        if not self._release(site):
            refuse_second_release(self._parent, self.address, self._nbytes, site, self._site, self._end_site)

    def _release(self, site: int) -> bool:
        cache = self._parent
        if cache.tables.inherited:
            was_held, self._ticket = self._ticket != 0, 0
            return was_held
        if not native.end_registration(self, site):
            return False
        if cache.context.observer:
            cache.context.observer.released(self)
        after_release(self)
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._ticket:
            self._release(callers_site(self._parent))

    def __repr__(self) -> str:
        state = "held" if self._ticket else "released"
        return f"<mpool.Registration of {self._nbytes} bytes at {self.address:#x} on {self._parent.name}, {state}>"


def after_release(registration: Registration) -> None:
    """Makes the deregisters that a release has brought due, and only then lets go of the memory."""
    kept = getattr(registration, "_kept", None)
    try:
        registration._parent.queue.catch_up(kept, patient=bool(registration._revokes))
    finally:
        registration._kept = None
        releasing.discard(registration)


def complete(
    registration: Registration, options: Options | None = None, cover: Range | None = None
) -> Registration:
    """Gives a new registration its regions, which cover its own range or the wider `cover`.

    The compiled `register` calls this after a miss, with no options: the request had the defaults.
    """
    cache = registration._parent
    holds: list[int] = []
    try:
        if not (
            options
            and cover
            and native.bind_hit(registration, cache.address, *cover, options.access, HIT_KINDS[options.cache])
        ):
            cache.operate(holds, _hold, registration, holds, options, cover)
        if cache.table.has_work or cache.context.operations.deferred:
            cache.queue.catch_up()
        return registration
    except BaseException:
        abandon(registration, 0)
        raise


def abandon(registration: Registration, site: int) -> None:
    """Ends a registration that its caller will never get, however far it came."""
    try:
        native.end_registration(registration, site)
        registration._parent.queue.catch_up(registration._kept)
    finally:
        releasing.discard(registration)


def _hold(registration: Registration, holds: list[int], options: Options | None, cover: Range | None) -> None:
    cache = registration._parent
    start, nbytes = cover or (registration._address, registration._nbytes)
    miss.hold(cache, holds, start, start + nbytes, options or cache.defaults, registration._owner)
    while not native.bind_registration(registration, cache.address, holds):
        cache.tables.grow_records()


def duplicate(original: Registration, site: int, flags: int) -> Registration:
    """A second registration with the same regions and keys, which is released on its own."""
    cache, copy = original._parent, Registration.__new__(Registration)
    copy._parent, copy._address, copy._nbytes = cache, original._address, original._nbytes
    copy._kept, copy._owner = getattr(original, "_kept", None), original._owner
    copy._site, copy._flags = site, flags
    holds: list[int] = []

    def hold() -> None:
        native.hold_again(original, holds)
        _ = original.segments  # This raises if it was released or revoked, and the holds are then undone.
        while not native.bind_registration(copy, cache.address, holds):
            cache.tables.grow_records()

    cache.operate(holds, hold)
    return copy
