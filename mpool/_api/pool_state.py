"""What stands behind a `Pool`: its cache, its allocator, and the modules that own it."""

import errno
from collections import Counter

from leakcheck._spi import Opaque
from mpool._api.inventory import bytes_by_state
from mpool._api.stats import combined
from mpool._base.errors import RegistrationError
from mpool._cache.cache import Cache
from mpool._heap.allocator import Allocator
from mpool._heap.arena import Arena
from mpool._heap.backing import Backing
from mpool._state.waits import Waits


class PoolState(Opaque):
    def __init__(self, cache: Cache, backing: Backing) -> None:
        self.cache = cache
        self.name = cache.name
        self.ports = set(range(1, cache.gate.device.active_ports + 1))  # One for each open module.
        self.allocator = Allocator(cache.context, backing, cache.name, self._caches_for_blocks)
        self.backing = backing
        self.heaps: list[Allocator] = []  # Over the caller's own memory, the runtime's too.

    def allocators(self) -> list[Allocator]:
        own = [heap for heap in self.heaps[:] if not heap.is_runtimes]
        return [*own, self.allocator]

    def arenas(self) -> list[Arena]:
        """All that have chunks in this pool, the runtime's too."""
        borrowed = [arena for heap in self.heaps[:] for arena in heap.arenas[:] if arena.table.open]
        return [*borrowed, *(heap for heap in self.cache.heaps[:] if isinstance(heap, Arena))]

    def figures(self) -> dict[str, int]:
        return {**self.cache.figures(), **bytes_by_state(self.cache, self.arenas())}

    def all_figures(self) -> Counter[str]:
        """With those of its heaps."""
        return combined([self.figures(), *(allocator.figures() for allocator in self.allocators())])

    def waits(self) -> list[Waits]:
        return [self.cache.waits, *(arena.waits for arena in self.arenas())]

    def is_empty(self) -> bool:
        """Whether it is detached, and has nothing left for finalize to judge."""
        cache = self.cache
        has_blocks = any(allocator.arenas for allocator in self.allocators())
        return not (
            cache.table.open or cache.table.regions or has_blocks or cache.waits.all or cache.holders()
        )

    @property
    def state(self) -> str:
        if self.cache.table.open:
            return "owned" if self.ports else "orphaned"
        return "closed" if self.cache.context.is_finalized else "detached"

    def _caches_for_blocks(self) -> tuple[Cache]:
        if not self.cache.table.open:
            raise self.cache.refusal()
        if "host" not in self.cache.gate.device.memory:
            raise RegistrationError(
                f"{self.name} cannot register host memory, so it has no blocks", status=errno.ENOTSUP
            )
        return (self.cache,)
