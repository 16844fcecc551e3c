"""Eviction: making room for a new region, under a limit of ours or of the device's.

Idle regions go first, in the order that the kernel `queue_oldest` gives, and then the spare chunks of heaps. Held
regions never go. The rule for `max_idle_bytes` is in `idle_budget`.
"""

from leakcheck._spi import counted
from mpool._cache.cache import Cache
from mpool._cache.limit_errors import limit_error, over_limit
from mpool._native.layout import DEVICE_FULL, EVERYTHING, NO_ROOM, POOL_FULL
from mpool._state.waits import poller

# Another pool's device may be busy, with a thread that is waiting for ours.
_OTHER_DEVICE_SECONDS = 0.2
# A request that cannot fit beside what is held must fail, however busy other threads are.
_MOST_LOST_RACES = 100


def device_regions(cache: Cache) -> int:
    return sum(sharer.table.regions for sharer in cache.sharers)


def _give_back(cache: Cache, other: Cache, wanted: int, reason: int = DEVICE_FULL) -> int:
    """Deregisters what is stale in `other`, or else about `wanted` idle bytes. Returns how many went."""
    before, timeout = other.table.nbytes, None if other is cache else _OTHER_DEVICE_SECONDS
    other.queue.run(timeout)
    other.queue.await_others(_OTHER_DEVICE_SECONDS)
    if other.table.nbytes < before:
        return before - other.table.nbytes
    freed = other.evict(wanted, reason)
    other.queue.run(timeout)
    return freed


def _give_back_chunks(cache: Cache, caches: list[Cache]) -> bool:
    """Ends the waits that are over, or else asks these caches' heaps for their empty chunks. Returns whether any
    memory was let go."""
    heaps = {heap for other in caches for heap in other.heaps[:]}
    if not poller().poll(is_at_limit=True) and not sum(heap.give_back_spare() for heap in heaps):
        return False
    for other in caches:
        _give_back(cache, other, 0)
    return True


def make_room(cache: Cache, nbytes: int, why: int, registered_before: int, lost_races: int) -> bool:
    """A kernel found no room, and nothing to evict. Returns whether this made some, or raises if none can come."""
    table = cache.table
    can_fit = nbytes <= table.max_bytes and table.max_regions > 0
    if can_fit and (_give_back(cache, cache, 1, POOL_FULL) or _give_back_chunks(cache, [cache])):
        return True
    # Other threads may have emptied the cache and filled it again, or left stale regions, since the kernel looked.
    has_changed = table.total_bytes != registered_before or table.pending_deregister.head or table.calls > 1
    has_room = (
        why == NO_ROOM and table.regions < table.max_regions and nbytes <= table.max_bytes - table.nbytes
    )
    if not (can_fit and (has_changed or has_room)) or lost_races >= _MOST_LOST_RACES:
        raise over_limit(cache, nbytes, why)
    return False


def keep_to_device_count(cache: Cache, nbytes: int) -> bool:
    """For a region that is reserved, on a device that several runtimes use."""
    while device_regions(cache) > (most := cache.gate.device.max_regions or EVERYTHING):
        sharers = sorted(
            (other for other in cache.sharers if other.table.open), key=lambda other: other is not cache
        )
        if not (any(_give_back(cache, other, 1) for other in sharers) or _give_back_chunks(cache, sharers)):
            raise limit_error(cache, nbytes, f"the device allows {counted(most, 'region')}", "")
    return True


def relieve(cache: Cache, wanted: int) -> bool:
    """A device is exhausted, perhaps of something that all pools share. Returns whether a retry may succeed."""
    caches = sorted(cache.peers, key=lambda other: (other is not cache, other.gate is not cache.gate))
    return any(_give_back(cache, other, wanted) for other in caches) or _give_back_chunks(cache, caches)
