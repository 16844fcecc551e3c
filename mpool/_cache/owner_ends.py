"""What a cache does when the object that some of its regions were made for ends."""

from mpool._cache.cache import caches
from mpool._cache.index import kind_mask
from mpool._cache.neighbours import look
from mpool._native.handles import Owner
from mpool._native.layout import OWNED
from mpool._native.loader import native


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
        if is_urgent:
            cache.queue.run_for_ending_owner()


def is_held(owner: Owner) -> bool:
    """Whether any registration has bytes of this owner. The regions are asked first, which spares the ledger."""
    return any(
        (extent := cache.range_of(owner))
        and any(region.is_held for region in look(cache, cache.regions(*extent)))
        and cache.holders(*extent)
        for cache in caches().open[:]
    )
