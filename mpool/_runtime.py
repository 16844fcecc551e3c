"""The runtime: the components in use, their pools, and the way out."""

import os
import sys
from _thread import RLock, get_ident
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import btl
from btl._spi import Selection, did_you_mean
from leakcheck import Report
from leakcheck._spi import Findings, Opaque, this_process
from mpool import _freeing, _process
from mpool._allocator import Allocator
from mpool._block import Block
from mpool._cache import Cache
from mpool._context import Context
from mpool._errors import MpoolError, TransportGoneError, UnknownNameError
from mpool._gate import describe
from mpool._native.loader import native
from mpool._native.objects import Owner, accelerate
from mpool._pool import Pool
from mpool._selection import Plan
from mpool._settings import read_settings
from mpool._sizes import counted, format_size
from mpool._stats import Stats
from mpool._teardown import Attachment

if TYPE_CHECKING:
    from btl import Hints


def print_report(report: Report) -> None:
    """To standard error. Under the leakcheck command it stays silent, since the command reports."""
    if not _process.current().ledger.under_command:
        from leakcheck._spi import print_report

        print_report(report)


def _unknown(what: str, name: object, known: list[str]) -> UnknownNameError:
    listed = f"There are: {', '.join(known)}." if known else "There are none."
    return UnknownNameError(f"there is no {what} named {name!r}.{did_you_mean(str(name), known)} {listed}")


class Runtime(Owner, Opaque):
    """Opens transports and gives each of their devices a pool. A context manager that finalizes on exit.

    transports: "a,b", "^a,b" (all but), or a list of names and components. Default: uring, else mlock.
    report: called at finalize with a report that is not clean; None is silent.
    hints: what a device must offer to get a pool, as for `btl.query`.
    settings: see `mpool info`. Each can also be set as MPOOL_<NAME> in the environment.
    """

    def __init__(
        self,
        transports: Selection | None = None,
        *,
        report: Callable[[Report], object] | None = print_report,
        hints: "Hints | Mapping[str, Any] | None" = None,
        **settings: Any,
    ) -> None:
        if report is not None and not callable(report):
            raise TypeError(f"report must be a function or None, not {report!r}")
        chosen = read_settings(settings)
        plan = Plan(transports, hints)
        self._hints = plan.hints
        self._context = context = Context(_process.current(), chosen)
        self._on_report = report
        self._report: Report | None = None
        self._pools: dict[str, Pool] = {}
        self._every_pool: list[Pool] = []  # With those that a reload has replaced, whose blocks live on.
        self._attachments: list[Attachment] = []
        self._allocator = Allocator(context, "the runtime", self, self._usable_caches)
        self._finalizing = RLock()
        self._finalizer = 0
        try:
            context.process.runtimes.append(self)
            if os.environ.get("MPOOL_RECORD"):
                from mpool._scenario.recorder import observe

                context.observer = observe(self)
            plan.open_each(self._attach)
            if chosen.pool_reserve_bytes:
                self._allocator.reserve(chosen.pool_reserve_bytes)
        except BaseException:
            self.finalize()
            raise

    def _check_open(self) -> None:
        if refusal := self._context.refusal("the runtime"):
            raise refusal

    def _attach(self, component: btl.Component, plan: Plan) -> bool:
        """Returns whether the component got any pool."""
        context = self._context
        self._check_open()
        gate = context.process.gate_of(component)
        attachment = Attachment(context, gate)
        try:
            self._attachments.append(attachment)
            if sum(each.gate.name == gate.name and not each.has_left for each in self._attachments[:]) > 1:
                raise ValueError(f"this runtime has a transport named {gate.name!r} already")
            attachment.enter(lambda device: plan.accepts(component, device))
            self._check_open()
        except BaseException:
            self._detach(attachment, "when start-up failed")
            raise
        self._every_pool += attachment.pools
        self._pools.update({pool.name: pool for pool in attachment.pools})
        self._allocator.retire()
        if context.observer:
            context.observer.did("load", gate.name)
        if not any(pool._ports for pool in attachment.pools):
            self._detach(attachment, "at start-up")
            if attachment.pools or not gate.devices:
                _process.warn(
                    f"{gate.name} has no active port, so it was unloaded; memory is not registered with it"
                )
        return bool(attachment.pools)

    def _detach(self, attachment: Attachment, occasion: str) -> None:
        self._allocator.stop_fast_path()
        attachment.leave(occasion)
        if attachment.has_left and attachment in self._attachments:
            self._attachments.remove(attachment)
        if attachment.pools and not self._context.is_finalized:
            for allocator in (self._allocator, *(pool._allocator for pool in attachment.pools)):
                allocator.retire()

    def _usable_caches(self) -> tuple[Cache, ...]:
        self._check_open()
        return tuple(
            pool._cache
            for pool in list(self._pools.values())
            if pool._cache.table.open and "host" in pool.device.memory
        )

    def _allocators(self) -> list[Allocator]:
        return [self._allocator, *(pool._allocator for pool in self._every_pool[:])]

    @property
    def pools(self) -> Mapping[str, Pool]:
        """All pools by name, detached ones too."""
        return MappingProxyType(self._pools)

    def pool(self, name: str | None = None) -> Pool:
        """The named pool, or the best usable one: the first that is owned, else the first that is orphaned."""
        if name is not None:
            if name not in self._pools:
                raise _unknown("pool", name, list(self._pools))
            return self._pools[name]
        self._check_open()
        for state in ("owned", "orphaned"):
            for pool in list(self._pools.values()):
                if pool.state == state:
                    return pool
        raise TransportGoneError(
            "this runtime has no usable pool: no transport with an active port is loaded"
        )

    def alloc(
        self, nbytes: int, *, alignment: int = 64, permanent: bool = False, timeout: float | None = None
    ) -> Block:
        """A block that is registered with every usable pool. At a limit, it waits up to `timeout` seconds."""
        block = self._allocator.alloc(nbytes, alignment, permanent, timeout, sys._getframe(1))
        if self._context.observer:
            self._context.observer.allocated(None, block, alignment, permanent)
        return block

    def free(self, block_or_address: Block | int) -> None:
        """Frees any block of this runtime. A second, interior or foreign free raises and changes nothing."""
        _freeing.free(self._context, "this runtime", self._allocators(), block_or_address, sys._getframe(1))

    def reserve(self, nbytes: int) -> None:
        """Maps and registers memory for `alloc` now, until this much is reserved, and keeps it."""
        self._allocator.reserve(nbytes)
        if self._context.observer:
            self._context.observer.did("reserve", "", nbytes)

    def trim(self) -> None:
        """Gives back the spare chunks of the runtime and of its pools, and empties their quarantines."""
        for allocator in self._allocators():
            allocator.trim()
        if self._context.observer:
            self._context.observer.did("trim", "")

    def check_blocks(self) -> int:
        """In checking mode, looks now for overruns and writes after free. Returns how many it recorded."""
        return sum(arena.check_blocks() for allocator in self._allocators() for arena in allocator.arenas[:])

    def stats(self) -> Stats:
        """The sums over all pools, and over their heaps and the runtime's. A peak is the sum of their peaks."""
        totals: dict[str, int] = dict.fromkeys(Cache.FIGURES, 0)
        parts = [allocator.figures() for allocator in self._allocators()]
        for figures in [*(pool._cache.figures() for pool in self._every_pool[:]), *parts]:
            for name, value in figures.items():
                totals[name] = totals.get(name, 0) + value
        return Stats(totals)

    def load(self, component: btl.Component | str | os.PathLike[str]) -> None:
        """Opens one more transport. Blocks that exist already are not registered with it."""
        self._check_open()
        Plan([component], self._hints).open_each(self._attach)

    def unload(self, name: str) -> None:
        """Deregisters all that this runtime has with a component, and closes it if no other runtime uses it."""
        self._check_open()
        attachment = next((each for each in self._attachments[:] if each.gate.name == name), None)
        if attachment is None:
            if not any(pool._cache.gate.component.name == name for pool in self._every_pool):
                raise _unknown("component", name, [each.gate.name for each in self._attachments])
            return
        if get_ident() in attachment.workers() or any(gate.is_calling() for gate in attachment.gate.devices):
            raise MpoolError(f"{name} cannot be unloaded from inside a call into it")
        self._detach(attachment, f"at unload ({self._describe_caller()})")
        if self._context.observer:
            self._context.observer.did("unload", name)

    def _describe_caller(self) -> str:
        return self._context.process.describe_site(native.site_of(sys._getframe(2), 1))

    def close_module(self, name: str) -> None:
        """Closes the module `component:device:port`. A pool that loses its last one is orphaned, and still usable."""
        self._check_open()
        modules = {
            f"{pool.name}:{port}": (pool, port)
            for pool in list(self._pools.values())
            for port in sorted(pool._ports)
            if pool._cache.table.open
        }
        if name not in modules:
            raise _unknown("open module", name, list(modules))
        pool, port = modules[name]
        pool._ports.discard(port)
        if self._context.observer:
            self._context.observer.did("close-module", name)

    def finalize(self) -> Report:
        """Unloads every transport, and reports what is left as leaks. Any thread may call it, any number of times."""
        return self._finalize(exiting=False)

    def _finalize(self, *, exiting: bool) -> Report:
        context = self._context
        if context.process.inherited and self._report is None:
            self._report = Report(Findings(this_process()))
        if self._report is not None:
            return self._report

        def finalize() -> None:
            try:
                self._finalizer = get_ident()
                if self._report is None:
                    self._tear_down(exiting)
            finally:
                self._finalizer = 0

        if self._finalizer == get_ident():
            pass
        elif context.process.is_in_operation() or any(
            each.runs_on_this_thread() for each in self._attachments[:]
        ):
            # From a signal handler, a finalizer or a transport: what we interrupted has to end first.
            self._refuse_new_work()
            context.process.queued[self] = self.finalize
        else:
            context.run_in_teardown(self._finalizing, finalize)
        return self._report or Report(context.scope.findings())

    def _refuse_new_work(self) -> None:
        context = self._context
        if context.observer and not context.is_finalized:
            self._attempt("Recording", context.observer.finalizing)
        context.is_finalized = True
        self._allocator.stop_fast_path()
        native.settle()
        for attachment in self._attachments[:]:
            attachment.refuse_new_work()

    def _tear_down(self, exiting: bool) -> None:
        context = self._context
        context.note_progress()
        self._refuse_new_work()
        self._attempt(
            "Stopping the monitor",
            context.process.monitor.dismiss,
            context,
            context.settings.finalize_timeout,
        )
        for attachment in self._attachments[::-1]:
            self._attempt(
                f"Unloading {attachment.gate.name}",
                attachment.leave,
                "at exit" if exiting else "at finalize",
                exiting,
            )
        self._attempt("Checking blocks", self._look_for_errors)
        arenas = [arena for allocator in self._allocators() for arena in allocator.arenas[:]]
        if leases := [lease for arena in arenas for lease in arena.set_aside_blocks.values()]:
            nbytes = format_size(sum(lease._owner._nbytes for lease in leases))
            context.scope.note(f"{counted(len(leases), 'block')} ({nbytes}) set aside, and never returned")
        self._attempt("Judging leaks", context.scope.judge)
        for arena in arenas:
            arena.close()
        handles: list[object] = []
        for owner in {pool._cache.table.owner for pool in self._every_pool if pool._cache.table.total_bytes}:
            native.forget_registrations(owner, handles)
        if context.observer:
            self._attempt("Recording", context.observer.finalized)
        self._report = report = context.scope.close()
        context.process.forget(self)
        if self._on_report and not report.ok:
            self._on_report(report)

    def _attempt(self, title: str, step: Callable[..., object], *arguments: object) -> None:
        try:
            step(*arguments)
        except Exception as error:
            self._context.scope.failure(f"{title} failed ({describe(error)})")

    def _look_for_errors(self) -> None:
        native.settle()
        for pool in self._every_pool[:]:
            pool._cache.bring_ledger_up_to_date()
        self.check_blocks()

    def _disown(self) -> None:
        """In a forked child."""
        self._context.observer = None
        for allocator in self._allocators():
            allocator.stop_fast_path()
            for arena in allocator.arenas:
                arena.disown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize()

    def __repr__(self) -> str:
        pools = ", ".join(f"{pool.name} ({pool.state})" for pool in self._pools.values())
        return f"<mpool.Runtime with {pools or 'no pool'}>"


accelerate(Runtime, alloc="runtime_alloc")
