"""What the kernels ask of Python when an owner ends, and whether one may move."""

import ctypes
import threading
import time
from typing import Any

from leakcheck._spi import Record
from mpool._cache.cache import Cache, caches
from mpool._cache.neighbours import look
from mpool._native.handles import Owner
from mpool._native.layout import AWAITED, PINNED

_POLL_SECONDS = 0.001


def window_of(cache: Cache, owner: int) -> int:
    return cache.window_of(ctypes.cast(owner, ctypes.py_object).value)


def after_owner_end(cache: Cache, is_done: int) -> None:
    """It calls no other pool's device."""
    if is_done and cache.table.failed.head:
        cache.queue.run()
    elif not is_done:
        cache.queue.defer()
        if cache.gate.fences:
            cache.gate.fences.drain()


def owner_ended(cache: Cache, number: int) -> None:
    if cache.context.observer:
        cache.context.observer.owner_ended(number)


def _holders_of(cache: Cache, owner: Owner, owns_its_memory: bool) -> list[Record]:
    """The regions are asked first, which spares the ledger."""
    extent = cache.range_of(owner)
    if not (extent and any(region.is_held for region in look(cache, cache.regions(*extent)))):
        return []
    holders: Any = zip(cache.holders(*extent), cache.holder_handles(*extent), strict=False)
    return [
        record
        for record, handle in holders
        if not record.state & PINNED
        and (owns_its_memory or (handle is not None and handle._has_owner(owner)))
    ]


def is_held(owner: Owner, owns_its_memory: bool) -> bool:
    """Whether a registration needs this storage to stay where it is. One that was released is given time to end.

    A storage over another's memory, such as a heap's, is needed only by the registrations that were made through it.
    """
    # A multiprocessing queue moves a tensor on a thread of its own, where a refusal would lose the item.
    started, is_patient = time.monotonic(), threading.current_thread().name == "QueueFeederThread"
    for cache in caches().open[:]:
        while holders := _holders_of(cache, owner, owns_its_memory):
            is_late = time.monotonic() - started > cache.context.settings.finalize_timeout
            if is_late or not (is_patient or all(record.state & AWAITED for record in holders)):
                return True
            if cache.waits.poll() or is_patient:
                time.sleep(_POLL_SECONDS)
    return False
