"""What stands behind a `Runtime`: the components that it has loaded, their pools, and the steps of finalizing."""

from _thread import get_ident
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace

import btl
from btl._spi import did_you_mean
from leakcheck import Report
from leakcheck._spi import Findings, Opaque, counted, format_size, this_process
from mpool._api.forking import unpin_before_each_fork
from mpool._api.pins import forget_pins
from mpool._api.pool import Pool
from mpool._api.pool_state import PoolState
from mpool._api.stats import FIGURES, LARGEST_FREE, combined
from mpool._api.supervisor import Progress
from mpool._api.teardown import LoadedComponent
from mpool._base.caller import warn
from mpool._base.errors import MpoolError, UnknownNameError
from mpool._base.interrupts import RLock
from mpool._cache.cache import Cache
from mpool._cache.idle_budget import IdleBudget
from mpool._cache.reaper import reaper
from mpool._freshness import monitors
from mpool._freshness.userfaultfd import userfaultfd_monitor
from mpool._heap.allocator import RUNTIME_NAME, Allocator
from mpool._heap.arena import Arena
from mpool._heap.backing import Backing
from mpool._native.loader import native
from mpool._state import operations
from mpool._state.context import Context
from mpool._state.fork import PerProcess
from mpool._state.log import log, quiet_handlers
from mpool._state.tables import process_tables
from mpool._state.waits import await_transfers
from mpool._transport.failures import describe
from mpool._transport.gate import DeviceGate, gates
from mpool._transport.selection import Plan


def unknown_name(what: str, name: object, known: list[str]) -> UnknownNameError:
    listed = f"There are: {', '.join(known)}." if known else "There are none."
    return UnknownNameError(f"there is no {what} named {name!r}.{did_you_mean(str(name), known)} {listed}")


class RuntimeState(Opaque):
    def __init__(self, settings: SimpleNamespace, on_report: Callable[[Report], object] | None) -> None:
        self.backing = Backing(settings)
        monitors.require_chosen_monitor(settings.monitor)
        self.context = context = Context(settings)
        self.report: Report | None = None  # Once it has finalized.
        self.pools: dict[str, Pool] = {}
        self.every_pool: list[PoolState] = []  # With those that a reload replaced, while their blocks live.
        self._past_figures: dict[str, Counter[str]] = {}  # Of the replaced pools that have gone.
        self.allocator = Allocator(context, self.backing, RUNTIME_NAME, self._usable_caches)
        self.heaps: list[Allocator] = []  # Those of `Runtime.heap`.
        self.idle_budget = IdleBudget(context)
        self._on_report = on_report
        self._components: list[LoadedComponent] = []
        self._progress = Progress(settings.finalize_timeout)
        self._finalizing = RLock()
        self._finalizer = 0  # The thread that holds that lock.

    def _make_pool(self, gate: DeviceGate) -> PoolState:
        return PoolState(Cache(self.context, gate, self.idle_budget), self.backing)

    def unload(self, name: str, occasion: str) -> bool:
        """Returns False if the component was unloaded already."""
        loaded = next((each for each in self._components[:] if each.gate.name == name), None)
        if loaded is None:
            if not any(pool.cache.gate.component.name == name for pool in self.every_pool):
                raise unknown_name("component", name, [each.gate.name for each in self._components])
            return False
        if loaded.is_called_from_here():
            raise MpoolError(f"{name} cannot be unloaded from inside a call into it")
        await_transfers(self.context, (waits for pool in loaded.pools for waits in pool.waits()), occasion)
        self._detach(loaded, occasion)
        return True

    def check_open(self) -> None:
        if refusal := self.context.refusal("the runtime"):
            raise refusal

    def attach(self, component: btl.Component, plan: Plan) -> bool:
        """Returns whether the component got any pool."""
        context = self.context
        self.check_open()
        gate = gates().of(component)
        loaded = LoadedComponent(context, gate, self._progress)
        try:
            self._components.append(loaded)
            if sum(each.gate.name == gate.name and not each.has_left for each in self._components[:]) > 1:
                raise ValueError(f"this runtime has a transport named {gate.name!r} already")
            loaded.enter(lambda device: plan.accepts(component, device), self._make_pool)
            self.check_open()
        except BaseException:
            self._detach(loaded, "when start-up failed")
            raise
        self._forget_replaced({pool.name for pool in loaded.pools})
        self.every_pool += loaded.pools
        self.pools.update({pool.name: Pool(pool) for pool in loaded.pools})
        self.allocator.retire()
        log().info(
            f"{gate.name} is loaded, with {', '.join(pool.name for pool in loaded.pools) or 'no pool'}"
        )
        context.did("load", gate.name)
        if not any(pool.ports for pool in loaded.pools):
            self._detach(loaded, "at start-up")
            if loaded.pools or not gate.devices:
                warn(f"{gate.name} has no active port, so it was unloaded; memory is not registered with it")
        return bool(loaded.pools)

    def _forget_replaced(self, names: set[str]) -> None:
        for pool in self.every_pool[:]:
            if pool.name in names and pool.is_empty():
                self._past_figures.setdefault(pool.name, Counter()).update(pool.all_figures())
                self.every_pool.remove(pool)

    def _detach(self, loaded: LoadedComponent, occasion: str) -> None:
        self.allocator.stop_fast_path()
        loaded.leave(occasion)
        if loaded.has_left and loaded in self._components:
            self._components.remove(loaded)
        if loaded.pools and not self.context.is_finalized:
            for allocator in (self.allocator, *(pool.allocator for pool in loaded.pools)):
                allocator.retire()

    def _usable_caches(self) -> tuple[Cache, ...]:
        self.check_open()
        return tuple(
            pool.cache
            for pool in self.every_pool[:]
            if pool.cache.table.open and "host" in pool.cache.gate.device.memory
        )

    def allocators(self) -> list[Allocator]:
        of_pools = [allocator for pool in self.every_pool[:] for allocator in pool.allocators()]
        return [*self.heaps, *of_pools, self.allocator]

    def _arenas(self) -> list[Arena]:
        return [arena for allocator in self.allocators() for arena in allocator.arenas[:]]

    def figures(self) -> dict[str, int]:
        parts = self.figures_by_pool().values()
        sums = {name: sum(figures[name] for figures in parts) for name in FIGURES}
        return sums | {LARGEST_FREE: self.allocator.figures()[LARGEST_FREE]}

    def figures_by_pool(self) -> dict[str, Counter[str]]:
        """The runtime's own heaps go under "runtime", which is no pool's name since it has no colon."""
        by_pool = {"runtime": combined(each.figures() for each in (*self.heaps, self.allocator))}
        for pool in self.every_pool[:]:
            earlier = by_pool.get(pool.name) or self._past_figures.get(pool.name, Counter())
            by_pool[pool.name] = combined([earlier, pool.all_figures()])
        return by_pool

    def check_blocks(self, since: int = 0) -> int:
        return sum(arena.check_blocks(since) for arena in self._arenas())

    def finalize(self, *, exiting: bool = False) -> Report:
        context = self.context
        if context.tables.inherited and self.report is None:
            self.report = Report(Findings(this_process()))
        if self.report is not None:
            return self.report

        def finalize() -> None:
            try:
                self._finalizer = get_ident()
                if self.report is None:
                    self._tear_down(exiting)
            finally:
                self._finalizer = 0

        if self._finalizer == get_ident():
            pass  # A callback of this very teardown.
        elif operations.includes_this_thread() or any(
            each.runs_on_this_thread() for each in self._components[:]
        ):
            # From a signal handler, a finalizer or a transport: what we interrupted has to end first.
            self._refuse_new_work()
            operations.deferred[self] = self.finalize
        else:
            self._progress.run_locked(self._finalizing, finalize)
        return self.report or Report(context.scope.findings())

    def _refuse_new_work(self) -> None:
        context = self.context
        if context.observer and not context.is_finalized:
            self._attempt("Recording", context.observer.finalizing)
        context.is_finalized = True
        for allocator in (*self.heaps, self.allocator):
            allocator.stop_fast_path()
        native.sync_unmap_events()
        for loaded in self._components[:]:
            loaded.refuse_new_work()

    def _tear_down(self, exiting: bool) -> None:
        context = self.context
        occasion = "at exit" if exiting else "at finalize"
        self._progress.note()
        self._refuse_new_work()
        arenas = self._arenas()
        every_waits = [arena.waits for arena in arenas] + [pool.cache.waits for pool in self.every_pool]
        self._attempt("Waiting for transfers", await_transfers, context, every_waits, occasion)
        self._attempt("Stopping the monitor", userfaultfd_monitor().dismiss, context)
        self._attempt("Stopping the reaper", reaper().dismiss, context, context.settings.finalize_timeout)
        for loaded in self._components[::-1]:
            self._attempt(f"Unloading {loaded.gate.name}", loaded.leave, occasion, exiting)
        self._attempt("Checking blocks", self.look_for_errors)
        arenas = self._arenas()
        if sizes := [
            wait.nbytes for arena in arenas for wait in arena.waits.all.values() if not wait.is_over
        ]:
            nbytes = format_size(sum(sizes))
            context.scope.note(f"{counted(len(sizes), 'block')} ({nbytes}) set aside, and never returned")
        self._attempt("Judging leaks", context.scope.judge)
        for arena in arenas:
            arena.close()
        for pool in self.every_pool:
            pool.cache.waits.close()
        handles: list[object] = []
        for owner in {
            pool.cache.table.ledger_owner for pool in self.every_pool if pool.cache.table.total_bytes
        }:
            native.forget_registrations(owner, handles)
        forget_pins(handles)
        if context.observer:
            self._attempt("Recording", context.observer.finalized)
        self.report = report = context.scope.close()
        open_runtimes().forget(self)
        operations.deferred.pop(self, None)
        if self._on_report and not report.ok:
            self._on_report(report)

    def _attempt(self, title: str, step: Callable[..., object], *arguments: object) -> None:
        try:
            step(*arguments)
        except Exception as error:
            self.context.scope.failure(f"{title} failed ({describe(error)})")

    def look_for_errors(self, since: int = 0) -> None:
        native.sync_unmap_events()
        for pool in self.every_pool[:]:
            pool.cache.bring_ledger_up_to_date()
        self.check_blocks(since)

    def disown(self) -> None:
        """In a forked child, where the parent's heaps stay readable and give no new block."""
        self.context.observer = None
        for allocator in self.allocators():
            allocator.stop_fast_path()
            for arena in allocator.arenas:
                arena.disown()


class _OpenRuntimes(Opaque):
    """They are finalized at exit, and brought up to date before the leak checker looks at a running program."""

    def __init__(self) -> None:
        self.states: list[RuntimeState] = []
        ledger = process_tables().ledger
        ledger.at_exit(self._finalize_all)
        ledger.on_snapshot(self._look_for_errors)
        unpin_before_each_fork()

    def forget(self, state: RuntimeState) -> None:
        if state in self.states:
            self.states.remove(state)

    def _look_for_errors(self, since: int) -> None:
        for state in list(self.states):
            state.look_for_errors(since)

    def _finalize_all(self) -> None:
        for state in reversed(list(self.states)):
            try:
                with quiet_handlers():
                    state.finalize(exiting=True)
            except KeyboardInterrupt:
                return  # The user wants out now, and Linux unpins what is left.

    def disown(self) -> None:
        for state in self.states:
            state.disown()


open_runtimes = PerProcess(_OpenRuntimes, _OpenRuntimes.disown)
