"""Registering a chunk again after it has lost pages.

The old regions are still right for the blocks that lost none, and transfers may be using their keys. So each block that
was there keeps the old regions until it goes, or until it asks for its key after a loss of its own. A device that
forbids overlap cannot have both, so there the chunk waits for its intact blocks to go.
"""

import contextlib
import errno
import time
from _thread import get_ident
from functools import partial
from typing import Any

from leakcheck._spi import GENERATION_SHIFT
from mpool._base.errors import RegistrationError
from mpool._cache.cache import Cache
from mpool._cache.deregister_queue import report_each_unmapped
from mpool._cache.index import region_of
from mpool._heap.chunk import Chunk, FormerHolds
from mpool._native import layout
from mpool._native.handles import Handle
from mpool._native.layout import AUTOMATIC_BLOCK, DAMAGED, INDEX_BITS, INDEX_MASK, QUARANTINED, STALE
from mpool._native.loader import native

_PAUSE_SECONDS = 0.0005


def report_losses(chunk: Chunk[Any]) -> None:
    """Records an error for each block that was live when its pages went."""
    arena, found = chunk.arena, list[int]()
    if chunk.table.has_marks and arena.table.open:
        native.take_losses(chunk.address, found)
    report_each_unmapped(
        arena.context, found, lambda nbytes: f"a block of {nbytes:,} bytes from {arena.name}"
    )


def _tickets_of_blocks(chunk: Chunk[Any], without: int) -> set[int]:
    """Of the blocks whose keys may be in use, freed ones too. An array has no key but that of a registration."""
    found: list[int] = []
    native.list_blocks(chunk.arena.address, chunk.address, False, found)
    states = {index: chunk.arena.tables.records.record(index).state for index in found}
    return {
        (state >> GENERATION_SHIFT) << INDEX_BITS | index
        for index, state in states.items()
        if not state & (AUTOMATIC_BLOCK | QUARANTINED | without)
    }


def release_unused(chunk: Chunk[Any]) -> None:
    """Gives up the former regions whose blocks have all gone."""
    for former in chunk.former[:]:
        if former.cache.table.open and not former.tickets & _tickets_of_blocks(chunk, 0):
            native.release_holds(former.cache.address, former.holds, chunk.mapping, layout.UNDO)
            with contextlib.suppress(ValueError):
                chunk.former.remove(former)
            former.cache.queue.catch_up()


def _is_fresh(chunk: Chunk[Any], cache: Cache) -> bool:
    if not cache.table.open:
        return True
    regions = [cache.tables.region(region_of(hold)) for hold in chunk.holds[cache][:]]
    return (
        bool(regions)
        and regions[-1].end >= chunk.end
        and not [each for each in regions if each.state & STALE]
    )


def _replace(chunk: Chunk[Any], cache: Cache, holds: list[int]) -> None:
    thread = get_ident()
    try:
        if chunk.renewers.setdefault(cache, thread) != thread or _is_fresh(chunk, cache):
            return
        tickets = _tickets_of_blocks(chunk, 0 if cache.overlap else DAMAGED)
        if tickets and not cache.overlap:
            raise RegistrationError(
                f"pages of this memory were discarded or invalidated. {cache.name} forbids overlap, so it cannot "
                "register them again until the other blocks of their chunk are freed.",
                status=errno.EBUSY,
            )
        tickets = tickets.difference(*[each.tickets for each in chunk.former[:] if each.cache is cache])
        former = FormerHolds(cache, chunk.holds[cache], tickets - chunk.leaving)
        # With no call in between, so that neither Ctrl-C nor another thread finds the holds in both places or none.
        chunk.former += [former]
        chunk.holds[cache], chunk.table.key = holds, 0
        release_unused(chunk)
        chunk.hold_with(cache, holds)
    finally:
        if cache in chunk.renewers and chunk.renewers[cache] == thread:
            del chunk.renewers[cache]


def renew(chunk: Chunk[Any], caches: tuple[Cache, ...]) -> bool:
    """Registers a stale chunk again with these pools. Returns whether it is fresh in all of its pools now."""
    losses = chunk.table.losses
    report_losses(chunk)
    for cache in caches:
        if not _is_fresh(chunk, cache) and chunk.renewers.get(cache) != get_ident():
            holds: list[int] = []
            try:
                cache.operate(holds, _replace, chunk, cache, holds)
            finally:
                cache.queue.catch_up()
    if not chunk.table.added:  # Another thread has given the chunk back meanwhile.
        chunk.deregister()
    elif all(map(partial(_is_fresh, chunk), chunk.holds)):
        native.end_staleness(chunk.address, losses)
    return not chunk.table.is_stale


def _move_to_new_regions(chunk: Chunk[Any], ticket: int) -> None:
    record = chunk.arena.tables.records.record(ticket & INDEX_MASK)
    deadline = time.monotonic() + chunk.arena.context.settings.finalize_timeout
    try:
        chunk.leaving.add(ticket)
        for former in chunk.former[:]:
            former.tickets.discard(ticket)
        # Another thread may be renewing the chunk, or may still be taking its pages away.
        while chunk.table.is_stale and not renew(chunk, chunk.arena.caches):
            if time.monotonic() > deadline or get_ident() in list(chunk.renewers.values()):
                raise RegistrationError("the pages of this block are being replaced", status=errno.ESTALE)
            time.sleep(_PAUSE_SECONDS)
        for former in chunk.former[:]:
            former.tickets.discard(ticket)
        if record.state >> GENERATION_SHIFT == ticket >> INDEX_BITS and not chunk.table.is_stale:
            record.state &= ~DAMAGED
    finally:
        chunk.leaving -= {ticket}


def holds_for(chunk: Chunk[Any], cache: Cache, block: Handle) -> list[int]:
    """The holds of the regions that have the block's present pages."""
    ticket = block._ticket
    if not (chunk.table.losses and chunk.arena.table.open):
        return chunk.holds[cache]
    report_losses(chunk)
    if cache.tables.records.record(ticket & INDEX_MASK).state & DAMAGED:
        _move_to_new_regions(chunk, ticket)
    release_unused(chunk)
    newest = chunk.holds[cache]
    kept = [former.holds for former in chunk.former[:] if former.cache is cache and ticket in former.tickets]
    return kept[0] if kept else newest
