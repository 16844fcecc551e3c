"""Giving up idle regions before a fork.

Linux cannot share a pinned page between two processes, so `fork` copies each at once. For a large tensor that only the
cache still pins, that costs far more than the miss which follows.
"""

import functools
import os
from _thread import get_ident
from collections.abc import Callable

from mpool._api.supervisor import Supervised
from mpool._cache.cache import Cache, caches
from mpool._cache.neighbours import look
from mpool._native.layout import FORKING, HOST_LIMIT
from mpool._native.loader import native
from mpool._state import operations

_PATIENCE_SECONDS = 1.0

# Python drops what a fork handler raises, such as a Ctrl-C. So it is kept here, by thread, for the parent to raise.
_interrupts: dict[int, BaseException] = {}


def _before_fork() -> None:
    try:
        _unpin_idle_regions()
    except BaseException as error:
        _interrupts[get_ident()] = error


def _raise_interrupt(*unused: object) -> None:
    if error := _interrupts.pop(get_ident(), None):
        raise error


def _unpin_idle_regions() -> None:
    # mlock, whose regions are kept only for their owners, pins nothing: its pages are shared as any others are.
    pinning = [cache for cache in caches().open[:] if cache.keeps_idle and cache.table.lru.head]
    if not pinning or operations.includes_this_thread():
        return
    # The thread that forks may hold a lock of the transport's, which another fork handler has taken. So another thread
    # makes the calls, and is waited for only so long. A device that allows no other thread keeps its regions.
    for cache in pinning:
        if cache.gate.allows_any_thread:
            Supervised(functools.partial(_unpin, cache), operations.own_threads).finish(_PATIENCE_SECONDS)


def _unpin(cache: Cache, step: Callable[[], None]) -> None:
    if not cache.gate.is_capturing():
        for region in look(cache, cache.regions(0, HOST_LIMIT)):
            step()
            if native.retire_region(cache.address, region.slot, region.serial, True, FORKING):
                cache.queue.run()


@functools.cache
def unpin_before_each_fork() -> None:
    raise_later = functools.partial(native.call_to_the_end, _raise_interrupt, None)
    os.register_at_fork(before=_before_fork, after_in_parent=raise_later, after_in_child=_interrupts.clear)
