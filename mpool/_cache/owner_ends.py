"""What a cache does when the object that some of its regions were made for ends."""

import time
from typing import Any

from leakcheck._spi import Record
from mpool._cache.cache import Cache, caches
from mpool._cache.index import kind_mask
from mpool._cache.neighbours import look
from mpool._native.handles import Owner
from mpool._native.layout import AWAITED, OWNED
from mpool._native.loader import native

_POLL_SECONDS = 0.001


def after_owner_end(owner: Owner, number: int) -> None:
    """Runs on the thread that frees or resizes the object, and for an array or a storage, before its memory goes.

    The program may be holding a lock of its transport's there. So the device is called at once only where that was
    asked for: by its trait `by_address`, or by cache="owner", which has no thread to do it. Otherwise the deregister is
    the reaper's, or waits for the next call.
    """
    for cache in caches().open[:]:
        if cache.context.observer:
            cache.context.observer.owner_ended(number)
        extent = cache.range_of(owner)
        kinds = native.end_owned_regions(cache.address, *extent, number) if extent else 0
        # With `kinds` and no work, another thread is deregistering them, and a by_address device must wait for it.
        # With work and no `kinds`, an interrupted first call may have queued them already.
        is_urgent = (
            kinds or cache.table.has_work
            if cache.by_address
            else kinds & kind_mask(OWNED) and cache.gate.allows_any_thread
        )
        if kinds:  # Here, where no lock is held, rather than while the device is kept from other threads.
            cache.gate.drain()
        if is_urgent:
            cache.queue.run_for_ending_owner()


def _holders_of(cache: Cache, owner: Owner, owns_its_memory: bool) -> list[Record]:
    """The regions are asked first, which spares the ledger."""
    extent = cache.range_of(owner)
    if not (extent and any(region.is_held for region in look(cache, cache.regions(*extent)))):
        return []
    holders: Any = zip(cache.holders(*extent), cache.holder_handles(*extent), strict=False)
    return [
        record
        for record, handle in holders
        if owns_its_memory or (handle is not None and handle._has_owner(owner))
    ]


def is_held(owner: Owner, owns_its_memory: bool) -> bool:
    """Whether a registration needs this storage to stay where it is. One that was released is given time to end.

    A storage over another's memory, such as a heap's, is needed only by the registrations that were made through it.
    """
    started = time.monotonic()
    for cache in caches().open[:]:
        while holders := _holders_of(cache, owner, owns_its_memory):
            is_late = time.monotonic() - started > cache.context.settings.finalize_timeout
            if is_late or not all(record.state & AWAITED for record in holders):
                return True
            if cache.waits.poll():
                time.sleep(_POLL_SECONDS)
    return False
