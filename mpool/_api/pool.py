"""A device's registration cache and allocator."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import btl
from btl._spi import parse_memory
from leakcheck._spi import PERMANENT, Opaque
from mpool._api import c_table
from mpool._api.batch import Batch, checked_ranges
from mpool._api.block import Block
from mpool._api.pool_state import PoolState
from mpool._api.registration import Range, Registration, complete
from mpool._api.stats import Stats
from mpool._base.request import Options, checked_access, checked_granule, checked_mode, checked_range
from mpool._cache.cache import Cache
from mpool._cache.segments import Segment
from mpool._freshness import buffers
from mpool._heap import freeing
from mpool._heap.lease import Lease
from mpool._native.handles import Frontend
from mpool._native.loader import native

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Pool(Frontend, Opaque):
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
    def device(self) -> btl.Device:
        """For its traits and its own services. Only the pool may call its register and deregister."""
        return self._cache.gate.device

    @property
    def c_api(self) -> int:
        """The address of this pool's `mpool_cache` (see mpool.h). It stays valid as long as the process lives."""
        return c_table.table_of(self._cache)

    def _usable(self) -> Cache:
        if not self._cache.table.open:
            raise self._cache.refusal()
        return self._cache

    def _options(
        self, access: Any, readonly: bool, cache: Any, permanent: bool, granule: Any, memory: str
    ) -> Options:
        if (
            access is None
            and cache is None
            and granule is None
            and memory == "host"
            and not (readonly or permanent)
        ):
            return self._cache.defaults
        return Options(
            checked_access(self.name, self._cache.access, access, readonly),
            checked_mode(cache, self._cache.defaults.cache),
            bool(permanent),
            checked_granule(granule),
            memory,
        )

    def register(
        self,
        obj: object,
        *,
        access: btl.Access | None = None,
        cache: str | None = None,
        permanent: bool = False,
        whole: bool = False,
        granule: int | None = None,
    ) -> Registration:
        """Registers a contiguous buffer, numpy array, torch tensor or Block, and keeps it alive until release.

        access: by default, what both the buffer and the device allow.
        cache: "auto", "held", "manual" or "off"; by default, the runtime's setting.
        permanent: it is meant to last until finalize, and is no leak.
        whole: cover the view's entire base or storage.
        granule: split into segments only on multiples of this, counted from the start.
        """
        self._usable()
        if isinstance(obj, Block):
            obj = Lease.of(obj)
        view = buffers.describe(obj)
        if not view.nbytes:
            raise ValueError(f"cannot register an empty {type(obj).__name__}")
        base = buffers.describe_base(obj, view) if whole else view
        options = self._options(
            access, view.readonly or base.readonly, cache, permanent, granule, view.memory
        )
        return self._register(
            (view.address, view.nbytes), (base.address, base.nbytes), base.kept, options, False
        )

    def register_range(
        self,
        address: int,
        nbytes: int,
        *,
        memory: str = "host",
        owner: object = None,
        access: btl.Access | None = None,
        cache: str | None = None,
        permanent: bool = False,
        granule: int | None = None,
    ) -> Registration:
        """Registers raw memory, "host" or "cuda:N", which is never dereferenced. `owner` is kept alive."""
        self._usable()
        address, nbytes = checked_range(address, nbytes)
        options = self._options(access, False, cache, permanent, granule, parse_memory(memory))
        return self._register((address, nbytes), (address, nbytes), owner, options, True)

    def _register(
        self, asked: Range, cover: Range, kept: object, options: Options, is_raw: bool
    ) -> Registration:
        cache = self._cache
        start = cache.to_index(*cover, options.memory)
        registration = Registration.__new__(Registration)
        registration._address, registration._nbytes = start + asked[0] - cover[0], asked[1]
        registration._parent = cache
        registration._site = cache.context.sites.of(sys._getframe(2), cache.table.num_callers)
        registration._flags = PERMANENT if options.permanent else 0
        if is_raw:
            registration._flags |= native.raw_flags(start, start + cover[1])
        registration._revokes = options.cache == "off"
        registration._kept = kept
        complete(registration, options, (start, cover[1]))
        if cache.context.observer:
            cache.context.observer.registered(self.name, registration, registration._site, [cover], options)
        return registration

    def register_many(
        self,
        addresses: "ArrayLike",
        sizes: "ArrayLike",
        *,
        memory: str = "host",
        owner: object = None,
        access: btl.Access | None = None,
        cache: str | None = None,
        permanent: bool = False,
        granule: int | None = None,
    ) -> Batch:
        """Registers raw ranges, all or nothing, with one wait for unmap events. `sizes` may be one size for all."""
        own = self._usable()
        options = self._options(access, False, cache, permanent, granule, parse_memory(memory))
        rows = checked_ranges(own, addresses, sizes, options.memory)
        return Batch(own, rows, owner, options, own.context.sites.of(sys._getframe(1), own.table.num_callers))

    def invalidate(self, address: int, nbytes: int, *, memory: str = "host") -> None:
        """No region that touches the range is hit again. Idle ones go now, held ones at their last release."""
        address, nbytes = checked_range(address, nbytes)
        if self._cache.table.open:
            start = self._cache.to_index(address, nbytes, parse_memory(memory))
            native.invalidate(self._cache.address, start, start + nbytes)
            self._catch_up("invalidate", address, nbytes)

    def flush(self) -> None:
        """Deregisters everything idle or stale, spare chunks too."""
        if self._cache.table.open:
            self._allocator.trim()
            native.sync_unmap_events()
            while native.evict_one(self._cache.address, False):
                pass
            self._catch_up("flush")

    def progress(self) -> None:
        """Does the work that waits for a call from the program, such as deregistering freed memory."""
        if self._cache.table.open:
            native.sync_unmap_events()
            for arena in self._allocator.arenas[:]:
                arena.end_waits()
                arena.do_deferred_work()
            self._catch_up("progress")

    def _catch_up(self, action: str, *numbers: int) -> None:
        self._cache.queue.catch_up(patient=True)
        if self._cache.context.observer:
            self._cache.context.observer.did(action, self.name, *numbers)

    def on_deregister(self, callback: Callable[[Segment], object]) -> None:
        """Calls `callback(segment)` just before each deregister, on the thread that makes it."""
        if not callable(callback):
            raise TypeError(f"on_deregister needs a function, not {callback!r}")
        self._usable().queue.callbacks.append(callback)

    def alloc(
        self, nbytes: int, *, alignment: int = 64, permanent: bool = False, timeout: float | None = None
    ) -> Block:
        """A block that is registered with this pool. At a limit, it waits up to `timeout` seconds for space."""
        block = Block.__new__(Block)
        self._allocator.alloc(block, nbytes, alignment, permanent, timeout, sys._getframe(1))
        if self._cache.context.observer:
            self._cache.context.observer.allocated(self.name, block, alignment, permanent)
        return block

    def free(self, block_or_address: Block | int) -> None:
        """Frees a block that came from this pool's `alloc`."""
        freeing.free(self._cache.context, self.name, [self._allocator], block_or_address, sys._getframe(1))

    def reserve(self, nbytes: int) -> None:
        """Maps and registers memory for `alloc` now, until this much is reserved, and keeps it."""
        self._allocator.reserve(nbytes)
        self._catch_up("reserve", nbytes)

    def stats(self) -> Stats:
        """The figures of the cache, and of the blocks from this pool's `alloc`."""
        blocks = self._allocator.figures()
        return Stats({**self._cache.figures(), **blocks})

    def __repr__(self) -> str:
        return f"<mpool.Pool {self.name}, {self.state}>"
