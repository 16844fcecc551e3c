"""A device's registration cache and allocator."""

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

import btl
from btl._spi import parse_memory
from leakcheck._spi import Opaque
from mpool._api import c_table, pins
from mpool._api.allocating import Allocating
from mpool._api.asked import Asked, Keywords, ask_for_object, ask_for_range
from mpool._api.batch import Batch
from mpool._api.batch_ranges import of_addresses, of_objects
from mpool._api.heap import Heap, open_heap
from mpool._api.pool_state import PoolState
from mpool._api.registration import Registration, complete
from mpool._api.stats import Stats
from mpool._base.request import checked_range
from mpool._base.settings import CacheMode
from mpool._cache.cache import Cache
from mpool._cache.segments import Segment
from mpool._freshness import owners
from mpool._freshness.userfaultfd import userfaultfd_monitor
from mpool._heap.allocator import Allocator
from mpool._native.layout import EVERYTHING, FLUSHED
from mpool._native.loader import native
from mpool._state.waits import poller

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    class AnyDevice(btl.Device):
        """A device of any transport. Its traits keep their types, and its own services, such as `pack`, are allowed."""

        def __getattr__(self, name: str) -> Any: ...
else:
    AnyDevice = btl.Device


class Pool(Allocating, Opaque):
    """Named `component:device`. It outlives its transport safely: once detached, it calls nothing."""

    _cache: Cache
    _state: PoolState

    def __init__(self, state: PoolState) -> None:
        self._state, self._cache, self._cache_table = state, state.cache, state.cache.address
        self._allocator = state.allocator
        self._allocator.frontend = self

    @property
    def name(self) -> str:
        return self._cache.name

    @property
    def state(self) -> str:
        """owned (it has a module), orphaned (none, but fully usable), detached (its component is gone) or closed."""
        return self._state.state

    @property
    def device(self) -> AnyDevice:
        """For its traits and its own services. Only the pool may call its register and deregister."""
        return cast(AnyDevice, self._cache.gate.device)

    @property
    def c_api(self) -> int:
        """The address of this pool's `mpool_cache` (see mpool.h). It stays valid as long as the process lives."""
        return c_table.table_of(self._cache)

    def _usable(self) -> Cache:
        if not self._cache.table.open:
            raise self._cache.refusal()
        return self._cache

    def register(
        self,
        obj: object,
        *,
        access: btl.Access | None = None,
        cache: CacheMode | None = None,
        permanent: bool = False,
        whole: bool = False,
        granule: int | None = None,
        label: str | None = None,
    ) -> Registration:
        """Registers a buffer, numpy array, torch tensor, Block or DLPack object, and keeps it alive until release.

        access: by default, what both the buffer and the device allow.
        cache: "auto", "owner", "held", "manual" or "off"; by default, the runtime's setting.
        permanent: it is meant to last until finalize, and is no leak.
        whole: cover the view's entire base or storage. The view may then be strided.
        granule: split into segments only on multiples of this, counted from the start.
        label: a short string that reports and the inventory show.
        """
        keywords = Keywords(access, cache, permanent, granule, label)
        return self._register(ask_for_object(self._usable(), obj, whole, keywords), is_raw=False)

    def register_range(
        self,
        address: int,
        nbytes: int,
        *,
        memory: str = "host",
        owner: object = None,
        access: btl.Access | None = None,
        cache: CacheMode | None = None,
        permanent: bool = False,
        granule: int | None = None,
        label: str | None = None,
    ) -> Registration:
        """Registers raw memory, "host" or "cuda:N", which is never dereferenced.

        `owner` is kept alive. If it is an array or a tensor that contains the range, cache="owner" can keep the region.
        """
        keywords = Keywords(access, cache, permanent, granule, label)
        return self._register(
            ask_for_range(self._usable(), address, nbytes, memory, owner, keywords), is_raw=True
        )

    def _register(self, asked: Asked, *, is_raw: bool) -> Registration:
        site = self._cache.context.sites.of(sys._getframe(2), self._cache.table.num_callers)
        return complete(Registration.__new__(Registration), self._cache, asked, site, is_raw=is_raw)

    def pin(self, obj: object, *, label: str | None = None) -> Registration:
        """Registers an object's whole allocation for as long as that lives, without keeping it alive.

        The result needs no release, is no leak, and is never evicted. Calling it again is a lookup, and gives a new key
        if the memory has changed. label: a short string that the inventory shows.
        """
        return pins.pin(self._usable(), obj, label)

    def unpin(self, obj: object) -> None:
        """Ends the pin of an object's allocation, if it has one."""
        if self._cache.table.open:
            pins.unpin(self._cache, obj)
            self._cache.queue.catch_up(patient=True)

    def register_many(
        self,
        addresses: "ArrayLike | Iterable[object]",
        sizes: "ArrayLike | None" = None,
        *,
        memory: str = "host",
        owner: object = None,
        access: btl.Access | None = None,
        cache: CacheMode | None = None,
        permanent: bool = False,
        granule: int | None = None,
        whole: bool = False,
        label: str | None = None,
    ) -> Batch:
        """Registers a list of objects, or raw ranges as addresses and sizes, all or nothing.

        `sizes` may be one size for all. `memory` and `owner` are for raw ranges, and `whole` is for objects.
        """
        native.count_call()
        own, keywords = self._usable(), Keywords(access, cache, permanent, granule, label)
        if sizes is None and (memory != "host" or owner is not None):
            raise TypeError("memory= and owner= are for raw ranges, so they need sizes")
        if sizes is not None and whole:
            raise TypeError("whole=True is for objects, and raw ranges have no base")
        options = keywords.checked(own, False, parse_memory(memory))
        ranges = (
            of_objects(own, addresses, whole, keywords, options)
            if sizes is None
            else of_addresses(own, addresses, sizes, owner, options)
        )
        return Batch(own, ranges, options, own.context.sites.of(sys._getframe(1), own.table.num_callers))

    def invalidate(self, address: int, nbytes: int, *, memory: str = "host") -> None:
        """No region that touches the range is hit again. Idle ones go now, held ones at their last release."""
        address, nbytes = checked_range(address, nbytes)
        if self._cache.table.open:
            start = self._cache.to_index(address, nbytes, parse_memory(memory))
            native.invalidate(self._cache.address, start, start + nbytes)
            self._catch_up("invalidate", address, nbytes)

    def flush(self) -> None:
        """Deregisters everything idle or stale, spare chunks too, and ends the watches that nothing needs then."""
        if self._cache.table.open:
            poller().poll()
            for allocator in self._state.allocators():
                allocator.trim()
            native.sync_unmap_events()
            self._cache.evict(EVERYTHING, FLUSHED)
            self._catch_up("flush")
            userfaultfd_monitor().end_needless_watches()

    def progress(self) -> None:
        """Does the work that waits for a call from the program, such as deregistering freed memory."""
        if self._cache.table.open:
            native.choose_route(self._cache.address)
            native.sync_unmap_events()
            if self._cache.table.needs_owners:
                owners.sweep()
            poller().poll()
            for arena in self._state.arenas():
                arena.take_back_finished()
                arena.do_deferred_work()
            self._catch_up("progress")

    def _catch_up(self, action: str, *numbers: int) -> None:
        self._cache.queue.catch_up(patient=True)
        self._cache.queue.await_others(self._cache.context.settings.finalize_timeout)
        if self._cache.context.observer:
            self._cache.context.observer.did(action, self.name, *numbers)

    def on_deregister(self, callback: Callable[[Segment], object]) -> None:
        """Calls `callback(segment)` just before each deregister, on the thread that makes it."""
        if not callable(callback):
            raise TypeError(f"on_deregister needs a function, not {callback!r}")
        self._usable().queue.callbacks.append(callback)
        native.choose_route(self._cache.address)

    def heap(
        self, obj: object, *, permanent: bool = False, label: str | None = None, align_offsets: bool = False
    ) -> Heap:
        """A heap over anything that `register` takes, or over a Registration, which stays the caller's to release.

        permanent: it is meant to last until finalize, and is no leak. Its blocks still can be.
        align_offsets: a block's `alignment` is that of its offset, and not of its address.
        """
        context, state = self._usable().context, self._state
        return open_heap(context, state.backing, [state], None, obj, (permanent, label, align_offsets))

    def _freeable(self) -> tuple[str, list[Allocator]]:
        return self.name, self._state.allocators()

    def reserve(self, nbytes: int) -> None:
        """Maps and registers memory for `alloc` now, until this much is reserved, and keeps it."""
        self._allocator.reserve(nbytes)
        self._catch_up("reserve", nbytes)

    def stats(self) -> Stats:
        """The figures of the cache, and of the blocks from this pool's `alloc`."""
        return Stats({**self._state.figures(), **self._allocator.figures()})

    def __repr__(self) -> str:
        return f"<mpool.Pool {self.name}, {self.state}>"
