"""A device's registration cache and allocator."""

import errno
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import btl
from leakcheck._spi import PERMANENT, Opaque
from mpool import _buffers, _c_api, _freeing
from mpool._allocator import Allocator
from mpool._batch import Batch, checked_ranges
from mpool._block import Block
from mpool._cache import HIT_KINDS, Cache
from mpool._errors import RegistrationError
from mpool._native.loader import native
from mpool._native.objects import Owner, accelerate
from mpool._process import BOUND
from mpool._registration import Registration, site_of
from mpool._request import (
    Options,
    checked_access,
    checked_granule,
    checked_memory,
    checked_mode,
    checked_range,
)
from mpool._segments import Segment
from mpool._stats import Stats

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Range = tuple[int, int]  # An address and a size.


class Pool(Owner, Opaque):
    """Named `component:device`. It outlives its transport safely: once detached, it calls nothing."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._cache_table = cache.address
        self._ports = set(range(1, cache.gate.device.active_ports + 1))
        self._allocator = Allocator(cache.context, cache.name, self, self._own_cache)
        self._defaults = Options(cache.access, cache.context.settings.cache, False, None, "host")

    @property
    def name(self) -> str:
        return self._cache.name

    @property
    def state(self) -> str:
        """owned (it has a module), orphaned (none, but fully usable), detached (its component is gone) or closed."""
        if self._cache.table.open:
            return "owned" if self._ports else "orphaned"
        return "closed" if self._cache.context.is_finalized else "detached"

    @property
    def device(self) -> btl.Device:
        """For its traits and its own services. Only the pool may call its register and deregister."""
        return self._cache.gate.device

    @property
    def c_api(self) -> int:
        """The address of this pool's `mpool_cache` (see mpool.h). It stays valid as long as the process lives."""
        return _c_api.table_of(self._cache)

    def _usable(self) -> Cache:
        if not self._cache.table.open:
            raise self._cache.refusal()
        return self._cache

    def _own_cache(self) -> tuple[Cache]:
        if "host" not in self._usable().gate.device.memory:
            raise RegistrationError(
                f"{self.name} cannot register host memory, so it has no blocks", status=errno.ENOTSUP
            )
        return (self._cache,)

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
            return self._defaults
        return Options(
            checked_access(self.name, self._cache.access, access, readonly),
            checked_mode(cache, self._defaults.cache),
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
        view = _buffers.describe(obj)
        if not view.nbytes:
            raise ValueError(f"cannot register an empty {type(obj).__name__}")
        base = _buffers.describe_base(obj, view) if whole else view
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
        options = self._options(access, False, cache, permanent, granule, checked_memory(memory))
        return self._register((address, nbytes), (address, nbytes), owner, options, True)

    def _register(
        self, asked: Range, cover: Range, kept: object, options: Options, is_raw: bool
    ) -> Registration:
        cache = self._cache
        start = cache.to_index(*cover, options.memory)
        registration = Registration.__new__(Registration)
        registration._address, registration._nbytes = start + asked[0] - cover[0], asked[1]
        registration._site = site_of(cache, sys._getframe(2))
        registration._flags = PERMANENT * options.permanent | (
            is_raw and native.raw_flags(start, start + cover[1])
        )
        registration._revokes = options.cache == "off"
        registration._kept = kept
        self._complete(registration, options, (start, cover[1]))
        if cache.context.observer:
            cache.context.observer.registered(self, registration, [cover], options)
        return registration

    def _complete(
        self, registration: Registration, options: Options | None = None, cover: Range | None = None
    ) -> Registration:
        """Gives it regions that cover it, or a wider range. The kernel gives no options: it met the defaults."""
        cache = self._cache
        holds: list[int] = []
        try:
            if not (options and cover and self._hit(registration, options, cover)):
                cache.operate(holds, self._hold, registration, holds, options, cover)
            if cache.table.pending or cache.process.queued:
                cache.catch_up()
            return registration
        except BaseException:
            native.end_registration(registration, 0)
            cache.catch_up(registration._kept)
            raise

    def _hit(self, registration: Registration, options: Options, cover: Range) -> bool:
        return bool(native.bind_hit(registration, self, *cover, options.access, HIT_KINDS[options.cache]))

    def _hold(
        self, registration: Registration, holds: list[int], options: Options | None, cover: Range | None
    ) -> None:
        cache = self._cache
        if options or not cache.hold_plainly(holds, registration):
            start, nbytes = cover or (registration._address, registration._nbytes)
            cache.hold(holds, start, start + nbytes, options or self._defaults)
        while not native.bind_registration(registration, self, cache.address, holds):
            cache.process.grow_ledger()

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
        """Registers raw ranges, all or nothing, with one kernel check. `sizes` may be one size for all."""
        own = self._usable()
        options = self._options(access, False, cache, permanent, granule, checked_memory(memory))
        rows = checked_ranges(own, addresses, sizes, options.memory)
        site = site_of(own, sys._getframe(1))
        batch = Batch(own, rows, owner, site)
        try:
            own.operate(batch._holds, batch._fill, options)
            if own.context.observer:
                ranges = [(own.from_index(start)[0], nbytes) for start, nbytes in rows[:2].T.tolist()]
                own.context.observer.registered(self, batch, ranges, options)
            if own.table.pending or own.process.queued:
                own.catch_up()
            return batch
        except BaseException:
            batch._let_go(site)
            raise

    def invalidate(self, address: int, nbytes: int, *, memory: str = "host") -> None:
        """No region that touches the range is hit again. Idle ones go now, held ones at their last release."""
        address, nbytes = checked_range(address, nbytes)
        if self._cache.table.open:
            start = self._cache.to_index(address, nbytes, checked_memory(memory))
            native.invalidate(self._cache.address, start, start + nbytes)
            self._catch_up("invalidate", address, nbytes)

    def flush(self) -> None:
        """Deregisters everything idle or stale, spare chunks too."""
        if self._cache.table.open:
            self._allocator.trim()
            native.settle()
            while native.evict_one(self._cache.address, False):
                pass
            self._catch_up("flush")

    def progress(self) -> None:
        """Does the work that waits for a call from the program, such as deregistering freed memory."""
        if self._cache.table.open:
            native.settle()
            for arena in self._allocator.arenas[:]:
                arena.end_waits()
                arena.tend()
            self._catch_up("progress")

    def _catch_up(self, action: str, *numbers: int) -> None:
        self._cache.catch_up(patient=True)
        if self._cache.context.observer:
            self._cache.context.observer.did(action, self.name, *numbers)

    def on_deregister(self, callback: Callable[[Segment], object]) -> None:
        """Calls `callback(segment)` just before each deregister, on the thread that makes it."""
        if not callable(callback):
            raise TypeError(f"on_deregister needs a function, not {callback!r}")
        self._usable().drain.callbacks.append(callback)

    def alloc(
        self, nbytes: int, *, alignment: int = 64, permanent: bool = False, timeout: float | None = None
    ) -> Block:
        """A block that is registered with this pool. At a limit, it waits up to `timeout` seconds for space."""
        block = self._allocator.alloc(nbytes, alignment, permanent, timeout, sys._getframe(1))
        if self._cache.context.observer:
            self._cache.context.observer.allocated(self, block, alignment, permanent)
        return block

    def free(self, block_or_address: Block | int) -> None:
        """Frees a block that came from this pool's `alloc`."""
        _freeing.free(self._cache.context, self.name, [self._allocator], block_or_address, sys._getframe(1))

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


BOUND.update(after_miss=Pool._complete)
accelerate(Pool, register="pool_register", register_range="pool_register_range", alloc="pool_alloc")
