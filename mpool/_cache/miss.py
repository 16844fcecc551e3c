"""Planning a request that is no hit and no ordinary miss. The kernels take each step of the plan."""

import ctypes
import errno
from collections.abc import Iterable

from mpool._base.alignment import PAGE, aligned_range
from mpool._base.errors import RegistrationError
from mpool._base.request import Options
from mpool._cache import device_memory, segments
from mpool._cache.cache import Cache
from mpool._cache.index import HIT_KINDS, KEEPING_MODES, MODE_NUMBERS, kind_mask, region_of
from mpool._cache.neighbours import look
from mpool._cache.no_overlap import hold_without_overlap
from mpool._cache.overlap import hold_among
from mpool._cache.region_kinds import kind_for
from mpool._cache.registering import Wanted, address_of, after_refusal, register
from mpool._freshness.owners import RAW, is_known
from mpool._native import layout
from mpool._native.handles import Owner
from mpool._native.layout import Request
from mpool._native.loader import native

# The kinds of region that one of each kind may be merged with, where that is more than its own.
_KINDRED = dict.fromkeys(
    (layout.SHARED, layout.OWNED), kind_mask(layout.SHARED, layout.OWNED)
) | dict.fromkeys((layout.WATCHED, layout.HOOKED), kind_mask(layout.WATCHED, layout.HOOKED))


def plan(
    cache: Cache,
    request: Request,
    holds: list[int],
    most_holds: int = layout.EVERYTHING,
    *,
    is_pin: bool = False,
) -> None:
    """Gives the request its record. With several segments, their holds stay in the list."""
    start, end, owner = request.start, request.end, ctypes.cast(request.owner, ctypes.py_object).value
    if cache.by_address and is_known(owner) and (owned := cache.range_of(owner)):
        start, end = min(start, owned[0]), max(end, owned[1])

    def work() -> None:
        after_refusal(cache, request, *aligned_range(start, end, cache.alignment))
        options = cache.options_of(request)
        hold(cache, holds, start, end, options._replace(is_pin=True) if is_pin else options, owner)
        if len(holds) > most_holds:
            raise RegistrationError("several segments", status=errno.E2BIG)
        record(cache, request, holds)

    cache.operate(holds, work)


def record(cache: Cache, request: Request, holds: list[int]) -> None:
    while cache.table.open and not native.record_planned(cache.address, address_of(request), holds):
        cache.tables.grow_records()
    if not request.ticket:
        raise cache.refusal()


def hold(cache: Cache, holds: list[int], start: int, end: int, options: Options, owner: Owner = RAW) -> None:
    """Adds holds that cover a range to the list, in order of address. Call it inside `Cache.operate`."""
    if cache.tables.header.stale_chunks and options.cache != "chunk":
        for heap in cache.heaps[:]:
            heap.renew_chunks((cache,), start, end)
    kinds_to_hit = native.pin_kinds if options.is_pin else native.hit_kinds
    kinds = kinds_to_hit(cache.address, MODE_NUMBERS[options.cache], start)
    registered, first = False, len(holds)
    if end - start + 2 * cache.alignment <= cache.cap:
        pieces: Iterable[tuple[int, int]] = ((start, end),)
    else:
        pieces = segments.split(cache, start, end, options.granule)
    for low, high in pieces:
        if not (kinds and native.hold_hit(cache.address, low, high, options.access, kinds, owner, holds)):
            registered |= _miss(cache, holds, low, high, options, owner, start)
    if registered and cache.alignment > PAGE:
        native.limit_cover(cache.address, holds, start, end)
    if options.cache != "chunk":
        cache.misses += registered
        cache.hits += not registered
        if registered and options.cache in KEEPING_MODES:
            made = look(cache, [region_of(each) for each in holds[first:] if each & layout.FRESH])
            cache.uncacheable += any(region.kind == layout.SHARED for region in made)


def _miss(
    cache: Cache, holds: list[int], start: int, end: int, options: Options, owner: Owner, origin: int
) -> bool:
    """Holds one piece of a request that starts at `origin`. Returns whether anything had to be registered."""
    low, high = aligned_range(start, end, cache.alignment)
    allocations = None
    if start >= layout.HOST_LIMIT and HIT_KINDS[options.cache]:
        allocations = device_memory.allocations_under(cache, start, end)
    if allocations and device_memory.hold_if_unchanged(cache, holds, start, end, options, owner, allocations):
        return False
    kind, stamp = kind_for(cache, low, high, options, owner, bool(allocations))
    if kind == layout.OWNED and start >= layout.HOST_LIMIT and cache.allocations and not allocations:
        kind = layout.SHARED  # CUDA no longer vouches for this memory, so nothing would hit the region.
    wanted, first, registered = Wanted(options.access, kind, owner, options.refusals), len(holds), True
    if cache.table.has_work or cache.tables.header.monitor_errno:
        cache.queue.run(None)
    neighbours: list[int] = []
    if cache.overlap and kind not in (layout.PRIVATE, layout.CHUNK):
        native.list_regions(cache.address, low, high, _KINDRED.get(kind, 1 << kind), neighbours)
    if not cache.overlap:
        registered = hold_without_overlap(cache, holds, start, end, options, wanted, origin)
    elif neighbours:
        registered = hold_among(cache, holds, start, end, wanted, neighbours, is_pin=options.is_pin)
    else:
        register(cache, holds, low, high, wanted)
    for new in holds[first:]:
        if stamp and new & layout.FRESH:
            native.stamp_region(cache.address, region_of(new), stamp, ctypes.addressof(stamp))
    if allocations:
        device_memory.record_allocations(cache, holds[first:], allocations)
    return registered
