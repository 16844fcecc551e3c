"""Pins: registrations that last as long as an object's memory does, and do not keep it alive."""

import errno
from typing import Any, cast

from mpool._api.asked import Asked, Keywords, ask_for_object
from mpool._api.block import Block
from mpool._api.element_order import order_of
from mpool._api.registration import Registration, callers_site, complete, holds_of
from mpool._base.errors import InvalidReleaseError, RegistrationError
from mpool._cache.cache import Cache
from mpool._cache.index import region_of
from mpool._freshness import buffers, owners
from mpool._native.layout import REPLACED, VALID
from mpool._native.loader import native


class Pin(Registration):
    """What `Pool.pin` returns. Its `_kept` is only the `Order` of a strided view."""

    __slots__ = ()
    _is_pin = True

    def _check_held(self, holds: list[int]) -> None:
        cache = self._parent
        if not cache.table.open:
            raise cache.revoked()
        if not native.has_record(self):
            raise InvalidReleaseError(
                f"this pin on {cache.name} has ended. Keep its object until the transfer is done, and call pin again "
                "after the object has been resized, unpinned, or pinned with more access."
            )
        if not all(cache.tables.region(region_of(hold)).state & VALID for hold in holds[:]):
            raise RegistrationError(
                f"the memory of this pin on {cache.name} has changed. Call pin again.", status=errno.ESTALE
            )

    def release(self, *, after: object = None) -> None:
        """Does nothing. A pin ends with its object, or at `Pool.unpin`."""
        if after is not None:
            raise TypeError("a pin does not keep its object alive, so it cannot wait. Use register for that.")

    def __exit__(self, *exception: object) -> None:
        pass

    def __repr__(self) -> str:
        state = "pinned" if self._parent.table.open and native.has_record(self) else "ended"
        return f"<mpool.Registration of {self._nbytes} bytes at {self.address:#x} on {self._parent.name}, {state}>"


def _ask(cache: Cache, obj: Any, label: str | None) -> Asked:
    mode = "held" if cache.defaults.cache == "off" else None
    asked = ask_for_object(cache, obj, True, Keywords(None, mode, True, None, label))
    owner = asked.owner if owners.is_known(asked.owner) else owners.owner_of_outermost_array(obj)
    if not owners.is_known(owner):
        remedy = "Use its own key" if isinstance(obj, Block) else "Pin an array over it, or use register"
        raise TypeError(f"cannot pin this {type(obj).__name__}: mpool would not see its end. {remedy}.")
    if cache.gate.fences and not native.ends_before_its_memory(owner):
        raise TypeError(
            f"cannot pin this {type(obj).__name__} on {cache.name}: its memory could be unmapped unseen, and CUDA "
            "would then use the old pages for whatever came there next. Use register, which keeps it mapped."
        )
    if buffers.holds_objects(asked.kept):
        raise ValueError("cannot pin this array: it holds pointers to Python objects")
    return asked._replace(owner=native.owner_of_whole(owner))


def _has_lost_its_region(cache: Cache, new: Pin) -> bool:
    """Until it has begun, a pin does not keep another thread's larger region from taking the place of its own."""
    holds = holds_of(new)
    return not native.has_record(new) or any(
        cache.tables.note(region_of(hold)).reason == REPLACED for hold in holds[:]
    )


def pin(cache: Cache, obj: object, label: str | None) -> Pin:
    asked = _ask(cache, obj, label)
    owner, options = asked.owner, asked.options
    whole = owner._start, owner._end - owner._start
    found = native.current_pin(cache.address, owner, options.access)
    if options.memory != "host":  # Only a request has the driver check it.
        found = None
    is_first = True
    while found is None:
        new, site = Pin.__new__(Pin), callers_site(cache)
        try:
            complete(new, cache, asked._replace(own_bytes=whole, cover=whole), site, is_raw=False)
            found = native.begin_pin(cache.address, new)
        finally:
            if found is not new:
                native.release(new, 0)
        if found is None:
            raise (
                cache.refusal()
                if not cache.table.open
                else ValueError("this object moved while it was being pinned")
            )
        # A device's first pin of a file's pages may move its change time, and the key must not change at the next call.
        if found is not new or (is_first and options.memory == "host") or _has_lost_its_region(cache, new):
            found, is_first = native.current_pin(cache.address, owner, options.access), False
    if cache.table.has_work:
        cache.queue.catch_up()
    order, (address, nbytes) = order_of(asked.kept), asked.own_bytes
    if order is None and nbytes == found._nbytes:
        return cast(Pin, found)
    return cast(Pin, native.part_of_pin(found, found._address + address - whole[0], nbytes, order))


def unpin(cache: Cache, obj: object) -> None:
    try:
        owner = _ask(cache, obj, None).owner
    except ValueError:  # It has no bytes now, so its pin has ended, or ends at the next check of its owner.
        return owners.sweep()
    native.end_pin(cache.address, owner)


def forget_pins(handles: list[object]) -> None:
    """After finalize. Otherwise a pinned object would keep its cache, and so the transport, for as long as it lives."""
    for handle in handles:
        if isinstance(handle, Pin):
            getattr(handle._owner, "_pins", {}).pop(handle._parent, None)
