"""A caller's hold on the regions that cover a range."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

from leakcheck._spi import PERMANENT
from mpool._api.element_order import order_of, runs_of
from mpool._base.errors import InvalidReleaseError
from mpool._cache import miss
from mpool._cache.cache import Cache
from mpool._cache.registering import address_of
from mpool._cache.segments import Segment, held_segments, only_segment, under
from mpool._freshness.owners import keeper_of_memory
from mpool._native.cpython import immortal
from mpool._native.handles import Handle, Owner
from mpool._native.layout import AWAITED, INDEX_MASK, Request
from mpool._native.loader import native
from mpool._state.conditions import Condition, pending
from mpool._state.waits import Wait

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

    from mpool._api.asked import Asked

_INHERITED = ("_table", "_address", "_nbytes", "_site", "_revokes", "_kept", "_owner", "_parent", "_parts")


def callers_site(cache: Cache) -> int:
    """The site from which the program called the method that calls this."""
    return cache.context.site_of(sys._getframe(2))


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


def wait_for(cache: Cache, after: object, kept: object) -> Condition | None:
    """What a release must wait for, if anything.

    A deregister on `cuda` waits for the GPU, which a graph capture forbids. A bare range cannot wait for the capture to
    end, since nothing keeps its memory.
    """
    if after is not None:
        is_over = pending(after)
        if is_over and not cache.table.open:  # Nothing polls a cache that is closed.
            immortal(kept)
        elif is_over:
            return is_over
    gate = cache.gate
    if gate.fences and kept is not None and cache.table.open and gate.is_capturing():
        return lambda: not gate.is_capturing()
    return None


def begin_wait(cache: Cache, handle: object, tickets: list[int], wait: Wait) -> None:
    """The handle has ended, and nothing else would ever release these. So a caller repeats this after Ctrl-C."""
    for ticket in tickets:
        native.add_record_flags(ticket, PERMANENT | AWAITED)
    cache.waits.add(handle, wait, cache.waits)


class Registration(Handle):
    """A hold on registered memory. It keeps its object alive and its keys valid until it is released.

    A `with` releases it at its end. Dropping it without a release is a leak.
    """

    __slots__ = ("__weakref__",)
    _parent: Cache
    _is_pin = False

    def __init__(self) -> None:
        raise TypeError("a Registration comes from Pool.register or Pool.register_range")

    @property
    def address(self) -> int:
        """The start of the range that was asked for. Its regions may begin earlier."""
        return self._parent.from_index(self._address)[0]

    @property
    def nbytes(self) -> int:
        """The size of the range that was asked for."""
        return self._nbytes

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The regions that cover the range, in order of address.

        Raises `InvalidReleaseError` after a release, and `TransportGoneError` once the transport is unloaded.
        """
        holds = holds_of(self)
        self._check_held(holds)
        segments = held_segments(self._parent, holds[:])
        self._check_held(holds)
        return under(segments, self.address, self._nbytes)

    def _check_held(self, holds: list[int]) -> None:
        if not self._ticket:
            raise InvalidReleaseError(
                f"this registration with {self._parent.name} was released, and has no key"
            )

    @property
    def key(self) -> Any:
        """The transport's key. Raises as `segments` does, and `RegistrationError` if there are several segments."""
        return only_segment(self._parent, self.segments).key

    @property
    def offset(self) -> int:
        """Where `address` lies in the one segment."""
        return self.address - only_segment(self._parent, self.segments).address

    @property
    def generation(self) -> int:
        """A number that no other region of the process ever has, so a peer can tell that its copy of a key is old."""
        return only_segment(self._parent, self.segments).generation

    @property
    def runs(self) -> "NDArray[numpy.int64]":
        """Rows of (address, nbytes) that give the object's elements in order. A contiguous object has one."""
        kept = getattr(self, "_kept", None)
        self._check_held([])
        return runs_of(order_of(kept), self.address, self._nbytes)

    def release(self, *, after: object = None) -> None:
        """Gives up the hold. A second release raises `InvalidReleaseError`.

        `after` is a CUDA event, a future, a `btl.Transfer`, or a function that returns whether it is done. Until then
        the memory stays registered, and its object alive.
        """
        site = callers_site(self._parent)
        if not self._release_after(site, after):
            refuse_second_release(self._parent, self.address, self._nbytes, site, self._site, self._end_site)

    def _release_after(self, site: int, after: object) -> bool:
        cache = self._parent
        try:
            is_over = wait_for(cache, after, getattr(self, "_kept", None)) if self._ticket else None
        except KeyboardInterrupt:
            if after is None:  # A `with` gets no second try.
                self._release(site)
            raise
        if not is_over:
            return self._release(site)
        heir = Registration.__new__(Registration)
        for field in _INHERITED:
            if hasattr(self, field):
                setattr(heir, field, getattr(self, field))
        end = partial(native.release, heir, site)
        wait = Wait(getattr(self, "_kept", None), self._nbytes, end, is_over, True)
        handles = cache.tables.records.handles
        # No call is made from here to the `try`, so no other thread or signal finds the ticket in both handles.
        heir._ticket, self._ticket = self._ticket, 0
        if not (ticket := heir._ticket):
            return False
        self._end_site, self._kept, handles[ticket & INDEX_MASK] = site, None, heir
        try:
            begin_wait(cache, heir, [ticket], wait)
        except KeyboardInterrupt:
            begin_wait(cache, heir, [ticket], wait)
            raise
        if cache.context.observer:
            cache.context.observer.handed_over(self, heir)
        return True

    def _release(self, site: int) -> bool:
        return bool(native.release(self, site))

    def _plan(self, address: int) -> None:
        """The kernels call this with a request that they cannot serve."""
        self._parts = holds = list[int]()
        miss.plan(self._parent, Request.from_address(address), holds, is_pin=self._is_pin)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._ticket:
            self._release_after(callers_site(self._parent), None)

    def _keepers(self) -> tuple[object, object]:
        """For btl: what keeps its memory in place under a transfer. A pin has only a weak reference to its owner."""
        reference = getattr(self._owner, "_reference", None)
        return keeper_of_memory(self), reference and reference()

    def _has_owner(self, owner: Owner) -> bool:
        return self._owner is owner

    def __repr__(self) -> str:
        state = "held" if self._ticket else "released"
        return f"<mpool.Registration of {self._nbytes} bytes at {self.address:#x} on {self._parent.name}, {state}>"


def holds_of(registration: Registration) -> list[int]:
    """They can be believed only if it is still held afterwards."""
    cache, holds = registration._parent, getattr(registration, "_parts", None)
    if not holds and registration._ticket and cache.table.open:
        holds = [cache.tables.records.record(registration._ticket & INDEX_MASK).link]
    return holds or []


def complete(new: Registration, cache: Cache, asked: "Asked", site: int, *, is_raw: bool) -> Registration:
    own_bytes, cover, kept, owner, options = asked
    start = cache.to_index(*cover, options.memory)
    new._parent, new._kept, new._owner = cache, kept, owner
    request = cache.new_request(options, site, is_raw=is_raw)
    request.start, request.end = start, start + cover[1]
    request.address, request.nbytes = start + own_bytes[0] - cover[0], own_bytes[1]
    native.complete(new, address_of(request))
    return new


def duplicate(original: Registration, site: int, flags: int) -> Registration:
    """A second registration with the same regions and keys, which is released on its own."""
    cache, copy = original._parent, Registration.__new__(Registration)
    copy._parent, copy._address, copy._nbytes = cache, original._address, original._nbytes
    copy._kept, copy._owner = getattr(original, "_kept", None), original._owner
    copy._table, copy._site, copy._parts = cache.address, site, []
    request = Request(address=copy._address, nbytes=copy._nbytes, flags=flags, site=site, handle=id(copy))

    def hold() -> None:
        native.hold_again(original, copy._parts)
        _ = original.segments  # This raises if it was released or revoked, and the holds are then undone.
        miss.record(cache, request, copy._parts)

    try:
        cache.operate(copy._parts, hold)
    finally:
        copy._ticket = request.ticket
    return copy
