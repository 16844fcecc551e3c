"""Unloading a component from one runtime, in the order that keeps every pool from calling an unloaded transport.

1. Refuse new registrations.  2. Wait for operations in flight.  3. Deregister every region of every pool, the
newest first: orphaned pools and held regions too.  4. Leave the gate, whose last user closes the component.

Each step can be repeated, so a teardown that Ctrl-C interrupted goes on at the next finalize, or at exit.
"""

import time
from _thread import get_ident
from collections.abc import Callable

import btl
from leakcheck._spi import Opaque, counted
from mpool._api.pool_state import PoolState
from mpool._api.supervisor import Progress, Supervised
from mpool._base.interrupts import RLock
from mpool._cache.cache import Cache
from mpool._cache.neighbours import look
from mpool._native.layout import CHUNK, CLOSED_TO_CALLS, DEREGISTERING, IN_DEVICE
from mpool._native.loader import native
from mpool._state import operations
from mpool._state.context import Context
from mpool._state.log import log
from mpool._transport.failures import describe
from mpool._transport.gate import DeviceGate, Gate

_POLL_SECONDS = 0.0005


class LoadedComponent(Opaque):
    """One runtime's use of one component."""

    def __init__(self, context: Context, gate: Gate, progress: Progress) -> None:
        self._progress = progress
        self.context = context
        self.gate = gate
        self.pools: list[PoolState] = []
        self.is_leaving = False
        self.has_left = False
        self._orphans: dict[str, str] = {}
        self._lock = RLock()
        self._thread_id = 0
        self._helper: Supervised | None = None

    def _caches(self) -> list[Cache]:
        return [pool.cache for pool in self.pools]

    def enter(
        self, accepts: Callable[[btl.Device], bool], make_pool: Callable[[DeviceGate], PoolState]
    ) -> None:
        """Opens the component, and makes a pool for each device that is accepted."""
        with self._lock:
            if self.is_leaving:
                return
            self._progress.note()
            self.gate.enter(self, self.context.settings.finalize_timeout)
            for gate in self.gate.devices:
                if accepts(gate.device):
                    self.pools.append(make_pool(gate))
                    self.pools[-1].cache.open()

    def runs_on_this_thread(self) -> bool:
        return get_ident() in (self._thread_id, self._helper and self._helper.thread_id)

    def refuse_new_work(self) -> None:
        self.is_leaving = True
        for pool in self.pools:
            if pool.state == "orphaned":
                self._orphans[pool.name] = _describe_contents(pool.cache)
            for allocator in pool.allocators():
                allocator.stop_fast_path()
            pool.cache.close()

    def is_called_from_here(self) -> bool:
        """Whether this thread is in the middle of an operation on these pools, or of a call into their devices."""
        current = native.current_cache() & ~IN_DEVICE
        return any(cache.address == current or native.is_in_device(cache.address) for cache in self._caches())

    def leave(self, occasion: str, exiting: bool = False) -> None:
        def leave() -> None:
            try:
                self._thread_id = get_ident()
                if not self.has_left:
                    self._progress.note()
                    self.refuse_new_work()
                    self._leave(occasion, exiting)
            except Exception as error:
                self._give_up(f"unloading it failed ({describe(error)})")
            finally:
                self._thread_id = 0
            self.has_left = True

        had_left = self.has_left
        if not self.runs_on_this_thread() and not self._progress.run_locked(self._lock, leave):
            self._give_up("a call into it is still in flight")
        operations.run_deferred()
        if self.has_left and not had_left and self.pools:
            outcome = "is left by this runtime, and stays loaded," if self.gate.is_open else "is unloaded"
            log().info(f"{self.gate.name} {outcome} {occasion}")

    def _leave(self, occasion: str, exiting: bool) -> None:
        timeout = self.context.settings.finalize_timeout
        if not self._wait_for_operations(timeout):
            return self._give_up("a call into it is still in flight")
        for cache in self._caches():
            cache.bring_ledger_up_to_date()
        # A "caller" device is called on the program's own thread, unless that could hang the way out.
        # So is one that names its lock, which this thread may be holding.
        devices = self.gate.devices
        any_thread = devices and all(device.allows_any_thread and device.lock is None for device in devices)
        was_interrupted = self.gate.was_interrupted or any(device.table.was_interrupted for device in devices)
        if self._helper or exiting or any_thread or was_interrupted:
            self._helper = self._helper or Supervised(self._deregister_and_close, operations.own_threads)
            try:
                if not self._helper.finish(timeout):
                    return self._give_up(f"a call into it did not return within {timeout:g} s")
            except BaseException:
                self._helper = self._helper if self._helper.is_running() else None
                raise
        else:
            self._deregister_and_close(lambda: None)
        for name, contents in self._orphans.items():
            when = f"deregistered {occasion}, before {self.gate.name} was unloaded"
            if self.gate.is_open:
                when = f"deregistered {occasion}" + (", except as reported" if self.gate.is_stuck else "")
            self.context.scope.note(
                f"Orphaned pool {name} (no active port) held {contents}"
                + f": {when}" * (contents != "nothing")
            )

    def _wait_for_operations(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while any(cache.table.calls & ~CLOSED_TO_CALLS for cache in self._caches()):
            if self.is_called_from_here() or time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _give_up(self, reason: str) -> None:
        self.gate.stay_loaded()
        self.gate.users.discard(self)
        for cache in self._caches():
            cache.queue.abandon()
        regions = counted(sum(cache.table.regions for cache in self._caches()), "region")
        self.context.scope.failure(
            f"{self.gate.name} stays loaded: {reason}. It keeps {regions}, and its heaps and held objects."
        )

    def _deregister_and_close(self, check_in: Callable[[], None]) -> None:
        def step() -> None:
            check_in()
            self._progress.note()

        tables, timeout = self.context.tables, self.context.settings.finalize_timeout
        regions = [
            (tables.serial(index), index, cache) for cache in self._caches() for index in cache.regions()
        ]
        regions.sort(key=lambda region: -region[0])
        for serial, index, cache in regions:
            step()
            if not cache.queue.deregister_now(index, serial, timeout):
                return self._give_up(f"another runtime's call into {cache.name} is still in flight")
        if not self.gate.is_stuck and any(map(_has_claimed_region, self._caches())):
            # No known path leaves a region with no failure on record, but this rule is worth a second guard.
            return self._give_up("a deregister was interrupted, and its result is not known")
        for cache in self._caches():
            cache.finish()
        step()
        try:
            self.gate.leave(self, step, self.context.scope.failure)
        except Exception as error:
            self.context.scope.failure(f"Closing {self.gate.name} failed ({describe(error)})")
        if not self.gate.users and self.gate.is_open:
            self.context.scope.note(
                f"{self.gate.name} stays loaded, since a region or a call may still need it"
            )


def _has_claimed_region(cache: Cache) -> bool:
    return any(region.phase == DEREGISTERING for region in look(cache, cache.regions()))


def _describe_contents(cache: Cache) -> str:
    totals = {"block memory": [0, 0], "held registrations": [0, 0], "idle cache": [0, 0]}
    for region in look(cache, cache.regions()):
        is_chunk = region.kind == CHUNK
        total = totals[
            "block memory" if is_chunk else "held registrations" if region.is_held else "idle cache"
        ]
        total[0] += 1
        total[1] += region.end - region.start
    parts = [
        f"{nbytes:,} bytes of {what} in {counted(count, 'region')}"
        for what, (count, nbytes) in totals.items()
        if count
    ]
    return " and ".join(parts) or "nothing"
