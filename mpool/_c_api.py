"""Python's part of mpool.h: each pool's table, and the two calls that the kernels make back."""

import contextlib
import ctypes
import errno
import os
import weakref

from mpool._cache import Cache
from mpool._errors import FinalizedError, RegistrationError, TransportGoneError
from mpool._native.layout import CACHE_LINE, HIT_COUNTERS, CacheTable, HitCounter, MissRequest
from mpool._native.loader import immortal, native
from mpool._process import current
from mpool._request import Options, checked_access

_Callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_spare_counters: list[int] = []


def get_include() -> str:
    """The folder that holds mpool.h, which needs `btl.get_include()` too."""
    return os.path.dirname(os.path.abspath(__file__))


def _open_cache(address: int) -> Cache | None:
    return next((cache for cache in current().caches[:] if cache.address == address), None)


def _serve(cache: Cache, request: MissRequest, holds: list[int]) -> None:
    start, end = request.address, request.address + request.nbytes
    access = checked_access(cache.name, cache.access, request.access, False)
    if (
        cache.to_index(start, request.nbytes, "host") == start
        and (end - (start & -cache.alignment)) <= cache.cap
    ):
        cache.hold(holds, start, end, Options(access, cache.context.settings.cache, False, None, "host"))
    if len(holds) != 1:
        raise RegistrationError("several segments", status=errno.E2BIG)
    flags = native.raw_flags(start, end)
    while not native.record_c_miss(cache.address, ctypes.addressof(request), flags, holds):
        cache.process.grow_ledger()


def _miss(address: int) -> int:
    request = MissRequest.from_address(address)
    holds: list[int] = []
    if (cache := _open_cache(request.cache)) is None:
        request.result = -errno.ENODEV
        return 0
    try:
        try:
            cache.operate(holds, _serve, cache, request, holds)
        finally:
            cache.catch_up()
    except BaseException as error:  # C cannot take an exception.
        if request.result < 0:
            request.result = -_errno_of(error)
        if isinstance(error, KeyboardInterrupt):
            ctypes.pythonapi.PyErr_SetInterrupt()
    return 0


def _errno_of(error: BaseException) -> int:
    if isinstance(error, TransportGoneError | FinalizedError):
        return errno.ENODEV
    if isinstance(error, RegistrationError) and abs(error.status or 0) in errno.errorcode:
        return abs(error.status or 0)
    return errno.EINTR if isinstance(error, KeyboardInterrupt) else errno.EIO


def _catch_up(address: int) -> int:
    if cache := _open_cache(address):
        with contextlib.suppress(Exception):
            cache.catch_up(patient=cache.context.settings.cache == "off")
    return 0


def _lend_counters(cache: Cache) -> int:
    """They are reused and never freed, since a hit takes no lock, and one may be about to count itself."""
    nbytes = ctypes.sizeof(HitCounter) * HIT_COUNTERS
    try:
        address = _spare_counters.pop()
    except IndexError:
        immortal(memory := ctypes.create_string_buffer(nbytes + CACHE_LINE))
        address = ctypes.addressof(memory) + CACHE_LINE - 1 & -CACHE_LINE
    ctypes.memset(address, 0, nbytes)
    weakref.finalize(cache, _spare_counters.append, address).atexit = False
    return address


def table_of(cache: Cache) -> int:
    if cache.c_table is None:
        if not native.bindings.c_miss:
            callbacks = _Callback(_miss), _Callback(_catch_up)
            immortal(callbacks)
            native.bindings.c_catch_up, native.bindings.c_miss = (
                ctypes.cast(each, ctypes.c_void_p).value for each in reversed(callbacks)
            )
        functions = (native.address(f"mpool_c_{name}") for name in ("acquire", "release", "invalidate"))
        table = CacheTable(ctypes.sizeof(CacheTable), cache.address, *functions)
        site = 0 if cache.process.inherited else cache.process.ledger.named_site("mpool_cache.acquire")
        immortal((table, cache.table, cache.context.idle_budget))
        counters = _lend_counters(cache)
        if cache.c_table is None:
            cache.table.hit_counters, cache.table.ticket_site, cache.c_table = counters, site, table
    return ctypes.addressof(cache.c_table)
