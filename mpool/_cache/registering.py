"""Asking the device for one new region."""

from typing import Any, NamedTuple

import btl
from leakcheck._spi import format_size
from mpool._base.alignment import aligned_range
from mpool._base.errors import LimitError, RegistrationError
from mpool._cache import eviction
from mpool._cache.cache import Cache
from mpool._cache.index import region_of
from mpool._cache.limit_errors import exhausted
from mpool._native.handles import Owner
from mpool._native.layout import MissRequest
from mpool._native.loader import native
from mpool._state.log import DEBUG
from mpool._transport.failures import describe, is_exhaustion, may_be_exhaustion, status_of

_DOUBTFUL_RETRIES = 3


class Wanted(NamedTuple):
    """What a new region is to be, apart from its range."""

    access: int
    kind: int
    owner: Owner


def register(cache: Cache, holds: list[int], start: int, end: int, wanted: Wanted) -> None:
    """Makes a region and holds it, evicting whatever that takes."""

    def reserve() -> int:
        return native.reserve_region(cache.address, start, end, *wanted, holds)

    index = reserve()
    if index <= 0 or len(cache.sharers) > 1:
        eviction.make_room(cache, end - start, index, reserve)
    if not cache.table.open:
        raise cache.refusal()
    request, attempts = cache.request(start, end, wanted.access), 0
    while True:
        try:
            return call_register(cache, holds, request)
        except Exception as error:
            _relieve_or_raise(cache, request, error, attempts)
            attempts += 1


def _relieve_or_raise(cache: Cache, request: btl.Request, error: Exception, attempts: int) -> None:
    """While the device is exhausted, each attempt evicts twice as much, until nothing is left to evict."""
    if cache.table.open and may_be_exhaustion(error) and attempts < _DOUBTFUL_RETRIES:
        # The failure may be real, so each try costs at most about a third of what is registered.
        others = sum(peer.table.nbytes for peer in cache.peers) - request.nbytes
        if eviction.relieve(cache, min(request.nbytes, others // 3 + 1)) and cache.table.open:
            return
    if cache.table.open and not is_exhaustion(error):
        what = f"{cache.name} could not register {format_size(request.nbytes)} at {request.address:#x}"
        raise RegistrationError(f"{what}: {describe(error)}", status=status_of(error)) from error
    is_relieved = cache.table.open and eviction.relieve(cache, request.nbytes << attempts)
    if not cache.table.open:
        raise cache.refusal() from None
    if not is_relieved:
        raise exhausted(cache, request.nbytes, error) from error


def after_failed_register(cache: Cache, address: int) -> None:
    """The device refused a kernel, whose `MissRequest` is at this address. It returns if the request should go on."""
    miss = MissRequest.from_address(address)
    request = cache.request(*aligned_range(miss.start, miss.end, cache.alignment), miss.access)
    if cache.gate.native:
        error = cache.gate.native.register_error(request, miss.failure)
        try:
            cache.operate([], _relieve_or_raise, cache, request, error, 0)
        except LimitError:
            pass  # Another thread may have made room since the refusal, so only a second refusal is final.
        finally:
            cache.queue.catch_up()


def call_register(cache: Cache, holds: list[int], request: btl.Request) -> None:
    """Asks the device once for the region that was reserved last, and publishes its key."""
    keys: list[Any] = []
    meter = cache.meter
    charged = meter.before(request.address, request.nbytes) if meter else None
    try:
        cache.gate.call("register", (request,), keys)
    finally:
        is_open = keys and native.publish_last(cache.address, holds, keys[0])
    if not is_open:
        raise cache.refusal()
    if meter and charged is not None and (extra := meter.surcharge(request.address, request.nbytes, charged)):
        cache.budget.table.has_surcharges = 1
        cache.tables.note(region_of(holds[-1])).surcharge = extra  # It is held, so it is not counted yet.
    if cache.log.wants(DEBUG):
        cache.log.note(
            DEBUG, f"{cache.name} registered {format_size(request.nbytes)} at {request.address:#x}"
        )
