"""Eviction: making room for a new region, under a limit of ours or of the device's.

Idle regions go first, in the order that the kernel `queue_oldest` gives, and then the spare chunks of heaps. Held
regions never go. The rule for `max_idle_bytes` is in `idle_budget`.
"""

from collections.abc import Callable

from leakcheck._spi import counted
from mpool._cache.cache import Cache
from mpool._cache.limit_errors import limit_error, over_limit
from mpool._native.layout import DEVICE_FULL, EVERYTHING, POOL_FULL
from mpool._state.waits import poller

# Another pool's device may be busy, with a thread that is waiting for ours.
_OTHER_DEVICE_SECONDS = 0.2
# A request that cannot fit beside what is held must fail, however busy other threads are.
_MOST_LOST_RACES = 100


def device_regions(cache: Cache) -> int:
    return sum(sharer.table.regions for sharer in cache.sharers)


def _give_back(cache: Cache, other: Cache, wanted: int, reason: int = DEVICE_FULL) -> int:
    """Deregisters what is stale in `other`, or else about `wanted` idle bytes. Returns how many went."""
    before = other.table.nbytes

    def empty_queue() -> None:
        if other is cache:
            other.queue.run()
        else:
            other.queue.run_alone(_OTHER_DEVICE_SECONDS)

    empty_queue()
    if other.table.nbytes < before:
        return before - other.table.nbytes
    freed = other.evict(wanted, reason)
    empty_queue()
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


def make_room(cache: Cache, nbytes: int, index: int, reserve: Callable[[], int]) -> None:
    """Evicts until the region is reserved and the device's count allows it. `index` is what `reserve` gave so far."""
    table, most = cache.table, cache.gate.device.max_regions or EVERYTHING
    if index <= 0:  # Stale regions go first, and the reaper may have made room since.
        cache.queue.run()
        index = reserve()
    lost_races = 0
    while index <= 0:
        if not cache.table.open:
            raise cache.refusal()
        registered_before = table.total_bytes
        can_fit = nbytes <= table.max_bytes and table.max_regions > 0
        made_room = can_fit and (_give_back(cache, cache, 1, POOL_FULL) or _give_back_chunks(cache, [cache]))
        index = reserve()
        if index <= 0 and not made_room:
            # Other threads may have emptied the cache and filled it again, or left stale regions, since we looked.
            has_changed = table.total_bytes != registered_before or table.pending_deregister.head
            lost_races += 1
            if not (can_fit and has_changed) or lost_races > _MOST_LOST_RACES:
                raise over_limit(cache, nbytes, index)
    while device_regions(cache) > most:
        sharers = sorted(
            (other for other in cache.sharers if other.table.open), key=lambda other: other is not cache
        )
        if not (any(_give_back(cache, other, 1) for other in sharers) or _give_back_chunks(cache, sharers)):
            raise limit_error(cache, nbytes, f"the device allows {counted(most, 'region')}", "")


def relieve(cache: Cache, wanted: int) -> bool:
    """A device is exhausted, perhaps of something that all pools share. Returns whether a retry may succeed."""
    caches = sorted(cache.peers, key=lambda other: (other is not cache, other.gate is not cache.gate))
    return any(_give_back(cache, other, wanted) for other in caches) or _give_back_chunks(cache, caches)
