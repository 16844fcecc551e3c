"""A caller's hold on the regions that cover a range."""

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from mpool._errors import InvalidReleaseError
from mpool._native.layout import INDEX_MASK
from mpool._native.loader import native
from mpool._native.objects import Handle, accelerate
from mpool._process import BOUND
from mpool._segments import Segment, held_segments, only_key

if TYPE_CHECKING:
    from mpool._cache import Cache

_NO_KEY = object()


def site_of(cache: "Cache", frame: FrameType) -> int:
    return 0 if cache.process.inherited else int(native.site_of(frame, cache.table.num_callers))


def refuse_second_release(
    cache: "Cache", address: int, nbytes: int, site: int, made: int, ended: int
) -> NoReturn:
    message = "Invalid release of a registration"
    if not cache.process.inherited:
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

    def __init__(self) -> None:
        raise TypeError("a Registration comes from Pool.register or Pool.register_range")

    @property
    def address(self) -> int:
        """As it was asked for."""
        return int(self._owner._cache.from_index(self._address)[0])

    @property
    def nbytes(self) -> int:
        """As it was asked for."""
        return self._nbytes

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The regions that cover the range, in order of address."""
        cache: Cache = self._owner._cache
        holds = getattr(self, "_parts", None)
        if holds is None and self._ticket and cache.table.open:
            holds = [cache.process.book.record(self._ticket & INDEX_MASK).link]
        segments = held_segments(cache, list(holds or ())) if self._ticket else ()
        if not self._ticket:
            raise InvalidReleaseError(f"this registration with {cache.name} was released, and has no key")
        return segments

    @property
    def key(self) -> Any:
        """The transport's key. With several segments, each has its own, and this raises."""
        key = native.sole_key(self, _NO_KEY)
        return only_key(self._owner._cache, self.segments) if key is _NO_KEY else key

    def release(self) -> None:
        """Gives up the hold. A second release raises InvalidReleaseError."""
        site = site_of(self._owner._cache, sys._getframe(1))
        if not self._release(site):
            refuse_second_release(
                self._owner._cache, self.address, self._nbytes, site, self._site, self._end_site
            )

    def _release(self, site: int) -> bool:
        cache: Cache = self._owner._cache
        if cache.process.inherited:
            was_held, self._ticket = self._ticket != 0, 0
            return was_held
        if not native.end_registration(self, site):
            return False
        if cache.context.observer:
            cache.context.observer.released(self)
        _after_release(self)
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._ticket:
            self._release(site_of(self._owner._cache, sys._getframe(1)))

    def __repr__(self) -> str:
        state = "held" if self._ticket else "released"
        return f"<mpool.Registration of {self._nbytes} bytes at {self.address:#x} on {self._owner.name}, {state}>"


def _after_release(registration: Registration) -> None:
    kept, registration._kept = getattr(registration, "_kept", None), None
    registration._owner._cache.catch_up(kept, patient=bool(registration._revokes))


BOUND.update(registration_type=Registration, after_release=_after_release)
accelerate(
    Registration, release="registration_release", __enter__="handle_enter", __exit__="registration_exit"
)
