"""A pool's registration cache: serving a request that the native hit path could not.

A request gathers holds in a list that its caller owns. Each step adds to that list natively, so however the
request ends, even by KeyboardInterrupt, the list says what to undo.
"""

import ctypes
import errno
from _thread import get_ident
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import btl
from leakcheck._spi import Opaque, Record
from mpool import _buffers, _limits, _overlap, _segments
from mpool._context import Context
from mpool._drain import Drain
from mpool._errors import LimitError, MpoolError, RegistrationError, TransportGoneError
from mpool._gate import DeviceGate, describe, is_exhaustion, status_of
from mpool._native import layout
from mpool._native.layout import (
    CHUNK,
    EVERYTHING,
    FRESH,
    HOLD_SHIFT,
    HOST_LIMIT,
    MANUAL,
    PRIVATE,
    SHARED,
    WATCHED,
)
from mpool._native.loader import native
from mpool._request import Options
from mpool._sizes import format_size

Result = TypeVar("Result")

_KEPT_KINDS = 1 << WATCHED | 1 << MANUAL
_SAFE_KINDS = 1 << WATCHED | 1 << SHARED | 1 << CHUNK
HIT_KINDS = {
    "auto": _SAFE_KINDS,
    "held": _SAFE_KINDS,
    "manual": _SAFE_KINDS | 1 << MANUAL,
    "off": 0,
    "chunk": 0,
}
_UNWATCHED_KIND = {"auto": SHARED, "held": SHARED, "manual": MANUAL, "off": PRIVATE, "chunk": CHUNK}
_MOST_WINDOWS = 127


def _least(*limits: int | None) -> int:
    return min(limit for limit in (*limits, EVERYTHING) if limit is not None)


class Cache(Opaque):
    FIGURES = (
        "hits",
        "misses",
        "evictions",
        "invalidations",
        "deregister_failures",
        "regions",
        "registered_bytes",
        "peak_registered_bytes",
        "total_registered_bytes",
    )

    def __init__(self, context: Context, gate: DeviceGate) -> None:
        device, settings, process = gate.device, context.settings, context.process
        self.context = context
        self.process = process
        self.gate = gate
        self.name = gate.name
        self.alignment = device.alignment
        self.access = int(device.access)
        self.overlap = device.overlap
        self.keeps_idle = device.keep_idle
        self.cap = _least(device.max_region_bytes)
        self.hits = self.misses = 0  # The table counts the native paths' hits.
        needs_every_holder = not self.overlap or process.ledger.under_command
        self.table = layout.Cache(
            number=next(process.cache_numbers),
            budget=context.idle_budget_address,
            kinds=HIT_KINDS[settings.cache],
            access=self.access,
            grain=min(self.alignment, layout.PAGE),
            cap=self.cap,
            overlap=self.overlap,
            first_ticket_kinds=0 if needs_every_holder else HIT_KINDS[settings.cache] & _KEPT_KINDS,
            hints=process.world.hints,
            fast=context.observer is None and "host" in device.memory,
            owner=context.scope.owner(self.name),
            num_callers=settings.num_callers,
            book=process.book.address,
            max_regions=_least(settings.max_regions, device.max_regions),
            max_bytes=_least(settings.max_bytes),
        )
        self.address = ctypes.addressof(self.table)
        self.drain = Drain(self)
        self.c_table: layout.CacheTable | None = None
        self.calls_when_last_seen = -1  # By the eviction that keeps the idle budget.
        self._is_enlisted = False
        self._full_access = device.access
        self._plain_kind: int | None = None  # Known once a miss with default options has gone the long way.
        # One tree indexes all memory: each kind of it, and each value of the top byte, has its own window.
        self._windows: list[tuple[str, int]] = [("host", 0)]

    def open(self) -> None:
        self.gate.caches.append(self)
        if not self.overlap and len(self.gate.caches) > 1:
            self.gate.caches.remove(self)
            raise MpoolError(
                f"{self.name} forbids overlap, so it belongs to one runtime at a time, and another has it"
            )
        self.process.caches.append(self)
        native.open_cache(self.address)

    def close(self) -> None:
        native.close_cache(self.address)
        if self in self.process.caches:
            self.process.caches.remove(self)

    def figures(self) -> dict[str, int]:
        table = self.table
        if table.open and table.regions:
            native.settle()  # So that an unmap that has returned is counted.
        hits = self.hits + table.hits
        if table.hit_counters:
            counters = (layout.HitCounter * layout.HIT_COUNTERS).from_address(table.hit_counters)
            hits += sum(counter.hits + counter.guest_hits for counter in counters)
        counts = (hits, self.misses, table.evictions, table.invalidations, self.drain.failures, table.regions)
        return dict(
            zip(self.FIGURES, (*counts, table.nbytes, table.peak_bytes, table.total_bytes), strict=True)
        )

    def bring_ledger_up_to_date(self) -> None:
        """Adds what native code could not write down at the time."""
        if self.process.world.unreported:
            self.drain.report_unmapped()
        while self.c_table is not None and not native.adopt_first_tickets(self.address):
            self.process.grow_ledger()

    def refusal(self) -> MpoolError:
        return self.context.refusal(self.name) or self.revoked()

    def revoked(self) -> TransportGoneError:
        if self.process.inherited:
            return TransportGoneError(f"{self.name} and its keys belong to the parent process")
        return TransportGoneError(
            f"{self.name} is detached: {self.gate.component.name} was unloaded, and its keys are revoked"
        )

    def to_index(self, address: int, nbytes: int, memory: str) -> int:
        """Where a range of this memory starts in the tree."""
        if memory == "host" and address + nbytes < HOST_LIMIT // 2 and memory in self.gate.device.memory:
            return address
        if memory.partition(":")[0] not in self.gate.device.memory:
            supported = " and ".join(self.gate.device.memory)
            raise RegistrationError(
                f"{self.name} supports {supported} memory, but {memory} was requested", status=errno.ENOTSUP
            )
        top, start = divmod(address, HOST_LIMIT)
        if start + nbytes > HOST_LIMIT - self.alignment:
            raise ValueError(f"{nbytes} bytes at {address:#x} overflow the address space")
        if (memory, top) not in self._windows:
            if len(self._windows) == _MOST_WINDOWS:
                raise LimitError(f"{self.name} can index {_MOST_WINDOWS} address spaces", status=errno.ENOSPC)
            self._windows.append((memory, top))
        return self._windows.index((memory, top)) * HOST_LIMIT + start

    def from_index(self, start: int) -> tuple[int, str]:
        memory, top = self._windows[start // HOST_LIMIT]
        return top * HOST_LIMIT + start % HOST_LIMIT, memory

    def holders(self, start: int = 0, end: int = EVERYTHING) -> list[Record]:
        found: list[int] = []
        native.list_holders(self.table.number, start, end, found)
        return [self.process.book.record(index) for index in found]

    def extents_held(self, index: int, start: int, end: int) -> Iterator[tuple[int, int]]:
        """What each holder of the region at this range keeps mapped: its own bytes, and the base of its view."""
        found: list[int] = []
        native.list_holders(self.table.number, start, end, found)
        for number in found:
            record, handle = self.process.book.record(number), self.process.book.handles[number]
            if not self.overlap or record.link >> HOLD_SHIFT == index:
                yield record.address, record.address + record.nbytes
                if base := _buffers.extent_kept_by(getattr(handle, "_kept", None)):
                    yield base

    def operate(self, holds: list[int], work: Callable[..., Result], *arguments: Any) -> Result:
        """Runs `work` as one operation: teardown waits for it, and if it fails, `holds` are undone."""
        operations = self.process.operations
        token = object()
        try:
            try:
                operations[token] = self, get_ident()
                if not self.table.open:
                    raise self.refusal()
                return work(*arguments)
            except BaseException:
                if holds and not self.process.inherited:
                    self._undo(holds)
                raise
        finally:
            operations.pop(token, None)

    def _undo(self, holds: list[int]) -> None:
        if not self.table.open:  # Teardown may have stopped waiting for us, and would not see these.
            self.drain.deregister_now([hold >> HOLD_SHIFT for hold in reversed(holds) if hold & FRESH])
        native.drop_holds(self.address, holds, 0, True)
        self.drain.queue()

    def catch_up(self, kept: object = None, *, patient: bool = False) -> None:
        self.drain.catch_up(kept, patient)

    def hold(self, holds: list[int], start: int, end: int, options: Options) -> None:
        """Adds holds that cover a range, in order of address. Call it within `operate`."""
        kinds, registered = HIT_KINDS[options.cache], False
        if end - start + 2 * self.alignment <= self.cap:
            pieces: Any = ((start, end),)
        else:
            pieces = _segments.split(self, start, end, options.granule)
        for low, high in pieces:
            misses = self.misses
            if kinds and native.hold_hit(self.address, low, high, options.access, kinds, holds):
                continue
            with self.gate.miss_turn():
                if not self.table.open:
                    raise self.refusal()
                if misses == self.misses or not native.hold_hit(
                    self.address, low, high, options.access, kinds, holds
                ):
                    registered |= self._miss(holds, low, high, options, start)
        if registered and self.alignment > layout.PAGE:
            native.limit_cover(self.address, holds, start, end)
        if options.cache != "chunk":
            self.misses += registered
            self.hits += not registered

    def _best_kind(self, start: int, mode: str) -> int:
        """What a new region would be, if its memory can be watched."""
        if start >= HOST_LIMIT:
            return _UNWATCHED_KIND[mode]
        if not self.keeps_idle:
            return SHARED if mode == "manual" else _UNWATCHED_KIND[mode]
        if mode == "auto" and (self._is_enlisted or self.process.monitor.enlist(self)):
            self._is_enlisted = True
            return WATCHED
        return _UNWATCHED_KIND[mode]

    def hold_plainly(self, holds: list[int], registration: object) -> bool:
        """The usual miss in few steps: default options, and no policy to apply. Returns whether it was one."""
        gate = self.gate
        if self._plain_kind is None or self.drain.callbacks or len(gate.caches) > 1:
            return False
        with gate.miss_turn():
            request = native.begin_plain_miss(
                registration, self._plain_kind, self._full_access, "host", holds
            )
            if request is None:
                return False
            self._call_until_registered(holds, request)
            self.misses += 1
        return True

    def _miss(self, holds: list[int], start: int, end: int, options: Options, origin: int) -> bool:
        """Returns whether anything had to be registered."""
        low, high = start & -self.alignment, end + self.alignment - 1 & -self.alignment
        kind = self._best_kind(low, options.cache)
        if (
            options.cache == self.context.settings.cache
            and low < HOST_LIMIT
            and self.alignment <= layout.PAGE
        ):
            self._plain_kind = kind
        if kind == WATCHED and not self.process.monitor.watch(low, high):
            kind = SHARED
        if self.table.pending or self.drain.callbacks:
            self.drain.run()
        if not self.overlap:
            return _overlap.hold_without_overlap(self, holds, start, end, options, kind, origin)
        neighbours: list[int] = []
        if kind <= SHARED:
            native.list_regions(self.address, low, high, 1 << kind, neighbours)
        if neighbours:
            return _overlap.hold_among(self, holds, start, end, options.access, kind, neighbours)
        self.register(holds, low, high, options.access, kind)
        return True

    def request(self, start: int, end: int, access: int) -> btl.Request:
        address, memory = self.from_index(start)
        return btl.Request(address, end - start, btl.Access(access), memory)

    def register(self, holds: list[int], start: int, end: int, access: int, kind: int) -> None:
        """Makes a region and holds it."""
        index = native.reserve_region(self.address, start, end, access, kind, holds)
        if index <= 0 or len(self.gate.caches) > 1:
            _limits.make_room(self, holds, index, start, end, access, kind)
        if not self.table.open:
            raise self.refusal()
        self._call_until_registered(holds, self.request(start, end, access))

    def _call_until_registered(self, holds: list[int], request: btl.Request) -> None:
        """Evicts, more each time, for as long as that may help."""
        attempts = 0
        while True:
            try:
                return self.call_register(holds, request)
            except Exception as error:
                if self.table.open and not is_exhaustion(error):
                    what = f"{self.name} could not register {format_size(request.nbytes)} at {request.address:#x}"
                    raise RegistrationError(f"{what}: {describe(error)}", status=status_of(error)) from error
                is_relieved = self.table.open and _limits.relieve(self, request.nbytes << attempts)
                if not self.table.open:
                    raise self.refusal() from None
                if not is_relieved:
                    raise _limits.exhausted(self, request.nbytes, error) from error
                attempts += 1

    def call_register(self, holds: list[int], request: btl.Request) -> None:
        """Asks the device for the region that was reserved last."""
        keys: list[Any] = []
        try:
            self.gate.call("register", (request,), keys)
        finally:
            is_open = keys and native.publish_last(self.address, holds, keys[0])
        if not is_open:
            raise self.refusal()
