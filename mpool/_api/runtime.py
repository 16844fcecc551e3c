"""The runtime: the components in use, their pools, and the way out."""

import os
import sys
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, Unpack

import btl
from btl._spi import Selection
from leakcheck import Report, _spi
from leakcheck._spi import Opaque, current_ledger
from mpool._api import compiled_methods
from mpool._api.allocating import Allocating
from mpool._api.heap import Heap, open_heap
from mpool._api.inventory import Inventory, rows_of
from mpool._api.pool import Pool
from mpool._api.runtime_state import RuntimeState, open_runtimes, unknown_name
from mpool._api.stats import Stats
from mpool._base.errors import TransportGoneError
from mpool._base.settings import Settings, read_settings
from mpool._heap.allocator import Allocator
from mpool._state.context import Observer
from mpool._state.tables import process_tables
from mpool._state.waits import poller
from mpool._transport.selection import Plan

if TYPE_CHECKING:
    from btl import Hints

# Each gives an observer for a new runtime, or None. The package's top adds the recorder's, which lives in a higher
# layer.
observer_sources: list[Callable[[RuntimeState], Observer | None]] = []


def print_report(report: Report) -> None:
    """To standard error. Under the leakcheck command it stays silent, since the command reports."""
    if not current_ledger().under_command:
        _spi.print_report(report)


class Runtime(Allocating, Opaque):
    """Opens transports, and gives each of their devices a pool. A `with` finalizes it at its end.

    - `transports` is `"a,b"`, `"^a,b"` for all but those, or a list of names and components. The default is `uring`,
      or else `mlock`.
    - `report` is called at `finalize` with a report that is not clean. By default it is printed, and `None` is silent.
    - `hints` are what a device must offer to get a pool, as for `btl.query`.
    - `settings` are those that `mpool info` lists. Each can also be set as `MPOOL_<NAME>` in the environment.

    Its own blocks are registered with every usable pool.
    """

    _state: RuntimeState

    def __init__(
        self,
        transports: Selection | None = None,
        *,
        report: Callable[[Report], object] | None = print_report,
        hints: "Hints | Mapping[str, Any] | None" = None,
        **settings: Unpack[Settings],
    ) -> None:
        if report is not None and not callable(report):
            raise TypeError(f"report must be a function or None, not {report!r}")
        chosen = read_settings(settings)
        plan = Plan(transports, hints)
        process_tables()  # The first runtime loads the kernels.
        compiled_methods.install()
        self._hints = plan.hints
        self._state = state = RuntimeState(chosen, report)
        self._context, self._allocator = state.context, state.allocator
        self._allocator.frontend = self
        try:
            open_runtimes().states.append(state)
            for source in observer_sources:
                state.context.observer = state.context.observer or source(state)
            plan.open_each(state.attach)
            if chosen.pool_reserve_bytes:
                self._allocator.reserve(chosen.pool_reserve_bytes)
        except BaseException:
            self.finalize()
            raise

    @property
    def pools(self) -> Mapping[str, Pool]:
        """All pools by name, detached ones too."""
        return MappingProxyType(self._state.pools)

    def pool(self, name: str | None = None) -> Pool:
        """Returns the named pool, or else the first that is owned, or else the first that is orphaned.

        Raises `UnknownNameError` for a wrong name, and `TransportGoneError` if no name is given and none is usable.
        """
        if name is not None:
            if name not in self._state.pools:
                raise unknown_name("pool", name, list(self._state.pools))
            return self._state.pools[name]
        self._state.check_open()
        for state in ("owned", "orphaned"):
            for pool in list(self._state.pools.values()):
                if pool.state == state:
                    return pool
        raise TransportGoneError(
            "this runtime has no usable pool: no transport with an active port is loaded"
        )

    def heap(
        self, obj: object, *, permanent: bool = False, label: str | None = None, align_offsets: bool = False
    ) -> Heap:
        """As `Pool.heap`, but registered with every usable pool that takes this kind of memory, which may be none."""
        state, options = self._state, (permanent, label, align_offsets)
        state.check_open()
        return open_heap(self._context, state.backing, state.every_pool[:], state.heaps, obj, options)

    def _freeable(self) -> tuple[str, list[Allocator]]:
        return "this runtime", self._state.allocators()

    def reserve(self, nbytes: int) -> None:
        """Maps and registers memory for `alloc` now, until this much is reserved, and keeps it."""
        self._allocator.reserve(nbytes)
        self._context.did("reserve", "", nbytes)

    def trim(self) -> None:
        """Gives back the spare chunks of the runtime and of its pools, and empties their quarantines."""
        poller().poll()
        for allocator in self._state.allocators():
            allocator.trim()
        self._context.did("trim", "")

    def check_blocks(self) -> int:
        """In checking mode, looks now for overruns and writes after free. Returns how many it recorded."""
        return self._state.check_blocks()

    def stats(self) -> Stats:
        """Returns the sums over all pools, and over their heaps and the runtime's. A peak is the sum of their peaks.

        `largest_free_bytes` is for the runtime's own `alloc`.
        """
        return Stats(self._state.figures())

    def inventory(self) -> Inventory:
        """Returns everything that is pinned now. The rows' bytes add up to `stats().registered_bytes`."""
        rows = [row for pool in self._state.every_pool[:] for row in rows_of(pool.cache, pool.arenas())]
        return Inventory(sorted(rows, key=lambda row: -row.nbytes))

    def load(self, component: btl.Component | str | os.PathLike[str]) -> None:
        """Opens one more transport. Blocks that exist already are not registered with it."""
        self._state.check_open()
        Plan([component], self._hints).open_each(self._state.attach)

    def unload(self, name: str) -> None:
        """Deregisters all that this runtime has with a component, and closes it if no other runtime uses it."""
        self._state.check_open()
        caller = self._context.sites.describe(self._context.sites.of(sys._getframe(1), 1))
        if self._state.unload(name, f"at unload ({caller})"):
            self._context.did("unload", name)

    def close_module(self, name: str) -> None:
        """Closes the module `component:device:port`. A pool that loses its last one is orphaned, and still usable."""
        self._state.check_open()
        modules = {
            f"{pool.name}:{port}": (pool, port)
            for pool in self._state.every_pool[:]
            for port in sorted(pool.ports)
            if pool.cache.table.open
        }
        if name not in modules:
            raise unknown_name("open module", name, list(modules))
        pool, port = modules[name]
        pool.ports.discard(port)
        self._context.did("close-module", name)

    def finalize(self) -> Report:
        """Unloads every transport, and reports what is left as leaks. Any thread may call it, any number of times."""
        return self._state.finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize()

    def __repr__(self) -> str:
        pools = ", ".join(f"{pool.name} ({pool.state})" for pool in self._state.pools.values())
        return f"<mpool.Runtime with {pools or 'no pool'}>"
