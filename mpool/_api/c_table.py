"""Python's part of mpool.h: each pool's table, and the two calls that the kernels make back."""

import contextlib
import ctypes
import errno

from btl._spi import when_dropped
from mpool._base.alignment import align_down, align_up
from mpool._base.errors import FinalizedError, MpoolError, RegistrationError, TransportGoneError
from mpool._base.request import checked_access
from mpool._cache.cache import Cache, caches
from mpool._cache.miss import plan
from mpool._cache.region_kinds import prepare_for_c
from mpool._native.cpython import immortal
from mpool._native.layout import CACHE_LINE, HIT_COUNTERS, CacheTable, HitCounter, Request
from mpool._native.loader import symbol_address

_spare_counters: list[int] = []


def _open_cache(address: int) -> Cache | None:
    return next((cache for cache in caches().open[:] if cache.address == address), None)


def serve_miss(_: None, address: int) -> None:
    """C cannot take an exception, so it gets an errno. One that is no failure of the request, such as Ctrl-C, is also
    passed on to the kernel that called, which raises it once the main thread is back in Python."""
    request, failure = Request.from_address(address), errno.EINTR
    try:
        if (cache := _open_cache(request.cache)) is None:
            raise TransportGoneError
        checked_access(cache.name, cache.access, request.access, False)
        is_host = cache.to_index(request.start, request.nbytes, "host") == request.start
        if not is_host or request.end - align_down(request.start, cache.alignment) > cache.cap:
            raise RegistrationError("several segments", status=errno.E2BIG)
        try:
            plan(cache, request, [], most_holds=1)
        finally:
            cache.queue.catch_up()
    except Exception as error:
        failure = _errno_of(error)
        if not isinstance(error, MpoolError | ValueError | Warning):
            raise
    finally:
        request.failure = failure


def _errno_of(error: BaseException) -> int:
    if isinstance(error, TransportGoneError | FinalizedError):
        return errno.ENODEV
    if isinstance(error, RegistrationError) and abs(error.status or 0) in errno.errorcode:
        return abs(error.status or 0)
    return errno.EIO


def catch_up(_: None, address: int) -> None:
    if cache := _open_cache(address):
        with contextlib.suppress(MpoolError, Warning):
            cache.queue.catch_up(patient=(revokes := cache.context.settings.cache == "off"))
            cache.queue.await_others(None if revokes else 0)


def _lend_counters(cache: Cache) -> int:
    """They are reused and never freed, since a hit takes no lock, and one may be about to count itself."""
    nbytes = ctypes.sizeof(HitCounter) * HIT_COUNTERS
    try:
        address = _spare_counters.pop()
    except IndexError:
        immortal(memory := ctypes.create_string_buffer(nbytes + CACHE_LINE))
        address = align_up(ctypes.addressof(memory), CACHE_LINE)
    ctypes.memset(address, 0, nbytes)
    when_dropped(cache, _spare_counters.append, address)
    return address


def table_of(cache: Cache) -> int:
    if cache.c_table is None:
        functions = (symbol_address(f"c_{name}") for name in ("acquire", "release", "invalidate"))
        table = CacheTable(ctypes.sizeof(CacheTable), cache.address, *functions)
        site = 0 if cache.tables.inherited else cache.tables.ledger.named_site("mpool_cache.acquire")
        immortal((table, cache.table, cache.budget.table, cache.gate.table))
        counters = _lend_counters(cache)
        if cache.c_table is None:
            cache.table.hit_counters, cache.table.ticket_site, cache.c_table = counters, site, table
    if cache.gate.native and cache.table.open:
        prepare_for_c(cache)
    return ctypes.addressof(cache.c_table)
