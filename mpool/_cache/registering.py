"""Planning one new region: what gives way at a limit, and what a refusal means. A kernel makes the region."""

import ctypes
import os
from collections.abc import Callable
from typing import NamedTuple

from leakcheck._spi import format_size
from mpool._base.errors import LimitError, RegistrationError
from mpool._cache import eviction
from mpool._cache.cache import Cache
from mpool._cache.index import region_of
from mpool._cache.limit_errors import exhausted
from mpool._cache.memlock import charged_bytes
from mpool._native.functions import RequestAddress
from mpool._native.handles import Owner
from mpool._native.layout import RAISED, TRY_AGAIN, Request
from mpool._native.loader import native
from mpool._transport.failures import describe, is_exhaustion, may_be_exhaustion, status_of

_DOUBTFUL_RETRIES = 3


class Wanted(NamedTuple):
    """What a new region is to be, apart from its range."""

    access: int
    kind: int
    owner: Owner
    refusals: int = 0


def address_of(request: Request) -> RequestAddress:
    return RequestAddress(ctypes.addressof(request))


def _refusal_of(cache: Cache, request: Request, start: int, end: int) -> Exception | None:
    """What the device said, if it was asked."""
    if request.failure == RAISED:
        error: Exception = native.take_error_of(address_of(request))
        return error
    if request.failure and cache.gate.native:
        return cache.gate.native.register_error(cache.request(start, end, request.access), request.failure)
    return OSError(request.failure, os.strerror(request.failure)) if request.failure else None


def try_to_register(
    cache: Cache,
    holds: list[int],
    start: int,
    end: int,
    wanted: Wanted,
    check: Callable[[int], bool] | None,
    *,
    may_evict: bool,
) -> int | Exception:
    """Asks once. Returns a hold, why there is none, or the device's error.

    `check` gets the region's slot once that is reserved, and says whether the device is to be called.
    """
    meter, charged = cache.meter, list[int | None]()
    needs_meter = meter is not None and not meter.is_known(start, end - start)

    def check_and_measure(_: Cache, index: int) -> bool:
        is_fit = check is None or check(index)
        charged.append(charged_bytes() if needs_meter else None)
        return is_fit

    request = Request(start=start, end=end, access=wanted.access, owner=id(wanted.owner))
    before_call = check_and_measure if check or needs_meter else None
    hold = native.register_planned(
        cache.address, address_of(request), wanted.kind, may_evict, before_call, holds
    )
    if (
        hold > 0
        and meter
        and charged
        and charged[0] is not None
        and (extra := meter.surcharge(start, end - start, charged[0]))
    ):
        cache.budget.table.has_surcharges = 1
        cache.tables.note(region_of(hold)).surcharge = extra  # It is held, so it is not counted yet.
    return _refusal_of(cache, request, start, end) or hold


def register(cache: Cache, holds: list[int], start: int, end: int, wanted: Wanted) -> bool:
    """Makes a region and holds it, evicting whatever that takes. Returns False if another has come in its way."""
    check = (lambda _: eviction.keep_to_device_count(cache, end - start)) if cache.sharers[1:] else None
    refusals, lost_races = wanted.refusals, 0
    while True:
        registered_before, may_evict = cache.table.total_bytes, not cache.gate.is_capturing()
        outcome = try_to_register(cache, holds, start, end, wanted, check, may_evict=may_evict)
        if not cache.table.open:
            del outcome
            raise cache.refusal()
        if isinstance(outcome, Exception):
            try:
                _relieve_or_raise(cache, start, end, outcome, refusals)
            finally:
                # Its traceback leads to this frame. That cycle would keep the callers' arrays until a collection.
                del outcome
            refusals += 1
        elif outcome > 0:
            return True
        elif outcome != TRY_AGAIN:
            lost_races += not eviction.make_room(cache, end - start, outcome, registered_before, lost_races)
        else:
            cache.gate.refuse_nested_call()
            if not cache.overlap:
                return False


def _relieve_or_raise(cache: Cache, start: int, end: int, error: Exception, attempts: int) -> None:
    """While the device is exhausted, each attempt evicts twice as much, until nothing is left to evict."""
    address, nbytes = cache.from_index(start)[0], end - start
    if may_be_exhaustion(error) and attempts < _DOUBTFUL_RETRIES:
        # The failure may be real, so each try costs at most about a third of what is registered.
        others = sum(peer.table.nbytes for peer in cache.peers)
        if eviction.relieve(cache, min(nbytes, others // 3 + 1)) and cache.table.open:
            return
    if cache.table.open and not is_exhaustion(error):
        what = f"{cache.name} could not register {format_size(nbytes)} at {address:#x}"
        raise RegistrationError(f"{what}: {describe(error)}", status=status_of(error)) from error
    is_relieved = cache.table.open and eviction.relieve(cache, nbytes << attempts)
    if not cache.table.open:
        raise cache.refusal() from None
    if not is_relieved:
        raise exhausted(cache, nbytes, error) from error


def after_refusal(cache: Cache, request: Request, start: int, end: int) -> None:
    """The device may have refused this range as an ordinary miss. It returns if the request should go on."""
    if error := _refusal_of(cache, request, start, end):
        try:
            _relieve_or_raise(cache, start, end, error, 0)
        except LimitError:
            if not (cache.table.is_native or cache.table.calls > 1 or cache.table.lru.head):
                raise
            # Otherwise another thread may have made room since the refusal, so only a second refusal is final.
