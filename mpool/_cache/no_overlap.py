"""A miss on a device that forbids overlap: idle regions in the way go, and held ones become segments."""

import errno
import time
from _thread import get_ident

from btl._spi import items_of
from leakcheck._spi import format_size
from mpool._base.alignment import aligned_range
from mpool._base.errors import RegistrationError
from mpool._base.request import Options
from mpool._cache.cache import Cache
from mpool._cache.index import region_of
from mpool._cache.neighbours import Seen, is_kept_mapped, look
from mpool._cache.registering import Wanted, register
from mpool._freshness.owners import keeper_of_memory
from mpool._native import layout
from mpool._native.layout import CHUNK, HOOKED, MANUAL, PRIVATE, RAW, SLOWEST_REGISTER, STALE, WATCHED
from mpool._native.loader import native
from mpool._state.waits import poller

_PAUSE_SECONDS = 0.00005


def _conflict(
    cache: Cache, region: Seen, start: int, end: int, options: Options, is_synced: bool
) -> str | None:
    """Why a held region can be neither used nor removed."""
    if region.phase != layout.LIVE:
        return "is being registered, or could not be deregistered"
    if not region.is_valid:
        records = cache.holders(region.start, region.end)
        all_lost_bytes = all(record.state & layout.DAMAGED for record in records)
        if region.state & STALE and all_lost_bytes and len(records) >= region.hold_count:
            return None
        return "is stale, but held by a registration whose own bytes are intact"
    if region.kind == PRIVATE or options.cache in ("off", "chunk"):
        return "is held, and a registration with cache='off' shares no region"
    if not region.allows(options.access):
        return "is held with less access than was requested"
    if cache.by_address and not (region.start <= start and end <= region.end):
        return "is held and covers only a part of the allocation, which this device cannot use in two parts"
    is_watched = region.kind == CHUNK or (
        is_synced if region.kind == WATCHED else region.kind == HOOKED and native.check_hooks()
    )
    is_trusted = is_watched or (region.kind == MANUAL and options.cache == "manual")
    if not (
        is_trusted or cache.tables.region(region.slot).covering or is_kept_mapped(cache, region, start, end)
    ):
        return "is unwatched and only partly held, so the rest of it may be stale"
    return None


def _borrow(cache: Cache, region: Seen) -> None:
    """A request now holds a region that was made for another object, usually because they share a page.

    If that object were freed, the region would stay in the way of whatever is allocated there next, and it could be
    neither trusted nor removed. So its memory is kept until the region goes, which is at its last release.
    """
    if native.noted_objects(region.slot)[1] is None:
        loan = list(map(keeper_of_memory, cache.holder_handles(region.start, region.end)))
        native.lend_region(cache.address, region.slot, loan)


def _thread_at_work_on(cache: Cache, region: Seen) -> int:
    """On a concurrent device, another thread that is calling it for this region, or has yet to record its hold."""
    note, this_thread = cache.tables.note(region.slot), get_ident()
    if region.phase == layout.REGISTERING or (region.phase == layout.DEREGISTERING and not note.failure):
        return 0 if note.thread == this_thread else note.thread
    plans = items_of(cache.plans)
    return next(
        (
            thread
            for thread, holds in plans
            if thread != this_thread and region.slot in map(region_of, holds[:])
        ),
        0,
    )


def _look_once_settled(cache: Cache, low: int, high: int) -> list[Seen]:
    began = time.monotonic()
    while True:
        cache.queue.run(None)
        if not cache.table.open:
            raise cache.refusal()
        seen = look(cache, cache.regions(low, high))
        busy = [(region, _thread_at_work_on(cache, region)) for region in seen if cache.gate.is_concurrent]
        if not (busy := [each for each in busy if each[1]]):
            return seen
        # As for a call lock, that thread may be waiting for a lock of the transport's that this one has.
        longest = cache.context.settings.finalize_timeout * (
            1 if busy[0][0].phase == layout.DEREGISTERING else SLOWEST_REGISTER
        )
        if time.monotonic() - began > longest and not cache.gate.fences:
            raise cache.gate.stall_error(busy[0][1])
        time.sleep(_PAUSE_SECONDS)


def _clear_the_way(cache: Cache, start: int, end: int, options: Options) -> list[Seen]:
    """Deregisters the idle and stale regions that touch a range, and returns the held ones."""
    low, high = aligned_range(start, end, cache.alignment)
    has_polled = False
    while True:
        is_synced = options.cache != "owner" and bool(native.sync_unmap_events())
        seen = _look_once_settled(cache, low, high)
        if any(region.is_held for region in seen) and not has_polled:
            has_polled = True  # It may be held only for a transfer that has finished, or by a closed heap.
            if poller().poll(is_at_limit=True):
                continue
        for region in seen:
            is_busy = region.is_held or region.phase == layout.DEREGISTERING or cache.gate.is_calling()
            if is_busy and (reason := _conflict(cache, region, start, end, options, is_synced)):
                if look(cache, [region.slot]) != [region]:
                    break  # Another thread has changed it, so the reason may not hold.
                where = f"{format_size(region.end - region.start)} at {cache.from_index(region.start)[0]:#x}"
                raise RegistrationError(
                    f"{cache.name} forbids overlap, and a region in the way ({where}) {reason}. Release it first.",
                    status=errno.EBUSY,
                )
        else:
            in_the_way = [region for region in seen if not (region.is_held and region.is_valid)]
            if not in_the_way:
                return seen
            for region in in_the_way:
                if region.is_held:
                    cache.gate.refuse_nested_call()
                    cache.queue.deregister_now(region.slot, region.serial)
                else:
                    native.retire_region(cache.address, region.slot, region.serial, True, layout.REPLACED)


def hold_without_overlap(
    cache: Cache, holds: list[int], start: int, end: int, options: Options, wanted: Wanted, origin: int
) -> bool:
    """Uses the held regions in the range and registers the gaps. Returns whether there were any."""
    position, high = aligned_range(start, end, cache.alignment)
    registered = False
    while position < high:
        held = _clear_the_way(cache, max(position, start), end, options)
        for cut in (bound for region in held for bound in (region.start, region.end) if start < bound < end):
            if options.granule and (cut - origin) % options.granule:
                raise RegistrationError(
                    f"{cache.name} forbids overlap, and a held region would split the range at "
                    f"{cache.from_index(cut)[0]:#x}, which is no multiple of the granule ({options.granule})",
                    status=errno.EBUSY,
                )
        for region in held:
            if region.start > position:
                if not register(cache, holds, position, region.start, wanted):
                    break
                position, registered = region.start, True
            if not native.hold_region(cache.address, region.slot, region.serial, start, end, holds):
                break  # Released or invalidated since we looked.
            if region.owner != RAW and wanted.owner._number not in (RAW, region.owner):
                _borrow(cache, region)
            position = region.end
        else:
            if position < high and register(cache, holds, position, high, wanted):
                return True
    return registered
