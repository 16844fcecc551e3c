"""One pool's index of regions: its native table, the traits of its device, and the addresses that it uses."""

import ctypes
import errno
from collections.abc import Iterator
from typing import Any, Protocol

import btl
from btl._spi import is_charged, keeps_idle_for_owners
from leakcheck._spi import PERMANENT, Opaque, Record
from mpool._base.alignment import PAGE
from mpool._base.errors import LimitError, MpoolError, RegistrationError, TransportGoneError
from mpool._base.request import Options
from mpool._freshness.buffers import extent_kept_by, extents_kept_by
from mpool._freshness.owners import UNKNOWN, memory_of
from mpool._native import layout
from mpool._native.functions import CacheAddress
from mpool._native.handles import Owner
from mpool._native.layout import (
    EVERYTHING,
    HOLD_SHIFT,
    HOOKED,
    HOST_LIMIT,
    MANUAL,
    WATCHED,
)
from mpool._native.loader import native
from mpool._state.context import Context
from mpool._state.log import log
from mpool._transport.gate import DeviceGate

_MOST_WINDOWS = 127


def kind_mask(*kinds: int) -> int:
    return sum(1 << kind for kind in kinds)


# By `layout`'s numbers. The last is the mode of a heap's own requests.
MODES = ("auto", "owner", "held", "manual", "off", "chunk")
MODE_NUMBERS = {mode: number for number, mode in enumerate(MODES)}
HIT_KINDS = {mode: layout.HIT_KINDS_BY_MODE >> 8 * number & 0xFF for mode, number in MODE_NUMBERS.items()}
KEEPING_MODES = ("auto", "owner", "manual")


def region_of(hold: int) -> int:
    return hold >> HOLD_SHIFT


def _least(*limits: int | None) -> int:
    return min(limit for limit in (*limits, EVERYTHING) if limit is not None)


class ChunkHeap(Protocol):
    """What a cache needs of a heap whose chunks it has registered."""

    table: layout.Heap
    caches: "tuple[Any, ...]"
    spare_share: int  # The part of its `spare_limit` that comes out of the idle budget.

    def do_deferred_work(self) -> None:
        """Among other things, gives back the empty chunks that are over its limit."""

    def leave_budget(self) -> None:
        """Linux charges nothing for its chunks, so it may keep as many as where there is no limit."""

    def give_back_spare(self) -> int:
        """Deregisters and unmaps the empty chunks, and returns how many there were."""

    def wait_for_gpu(self, timeout: float | None, *, for_all: bool) -> bool:
        """Returns whether any of its freed blocks became reusable."""

    def renew_chunks(self, caches: "tuple[Any, ...]", start: int, end: int) -> bool:
        """Tries to register its stale chunks in this range again. Returns whether any can take blocks again."""

    def report_losses(self) -> None:
        """Records an error for each block that was live when its pages went."""

    def who_holds(self) -> str:
        """Words for an error: what it has reserved, and for which line. Empty if it has no chunk."""

    def mappings_touching(self, start: int, end: int) -> list[object]:
        """The objects that keep its chunks in this range mapped."""


class RegionIndex(Opaque):
    """It never calls the device. `Cache` adds what does."""

    def __init__(self, context: Context, gate: DeviceGate) -> None:
        device, settings, tables = gate.device, context.settings, context.tables
        self.context = context
        self.tables = tables
        self.gate = gate
        self.name = gate.name
        self.alignment = device.alignment
        self.access = int(device.access)
        self.overlap = device.overlap
        self.keeps_idle = device.keep_idle
        self.keeps_idle_for_owners = keeps_idle_for_owners(device)
        self.by_address = device.by_address
        self.cap = _least(device.max_region_bytes)
        self.defaults = Options(self.access, settings.cache, False, None, "host")
        self.heaps: list[ChunkHeap] = []  # Each adds itself while it is open.
        self.hits = self.misses = 0  # Of the requests that Python planned. The table counts the others.
        kinds = HIT_KINDS[settings.cache]
        # A lock-free reference has no record, so it is not allowed where every holder must be known.
        needs_every_holder = not self.overlap or tables.ledger.under_command
        self.log = log()
        # By the slot of a region of device memory, its serial and the allocations that it was registered for.
        self.allocations: dict[int, tuple[int, list[Any]]] = {}
        self.is_charged = is_charged(device)
        self.tallies = (layout.Tally * layout.SITE_TALLIES)()
        self.table = layout.Cache(
            number=next(tables.cache_numbers),
            python=id(self),
            mode=MODE_NUMBERS[settings.cache],
            access=self.access,
            alignment=self.alignment,
            grain=min(self.alignment, PAGE),
            cap=self.cap,
            overlap=self.overlap,
            by_address=self.by_address,
            keeps_idle=self.keeps_idle,
            has_shared_chunks=settings.shared,
            keeps_idle_for_owners=self.keeps_idle_for_owners,
            longest_stall=int(settings.finalize_timeout * 1e9),
            needs_owners=settings.cache == "owner" or not self.overlap,
            lockfree_kinds=0 if needs_every_holder else kinds & kind_mask(WATCHED, HOOKED, MANUAL),
            page_hints=tables.header.page_hints,
            fast_path="host" in device.memory,
            is_recorded=context.observer is not None,
            ledger_owner=context.scope.owner(self.name),
            is_fenced=gate.fences is not None,
            num_callers=settings.num_callers,
            records=tables.records.address,
            max_regions=_least(settings.max_regions, device.max_regions),
            max_bytes=_least(settings.max_bytes),
            tallies=ctypes.addressof(self.tallies),
            device=ctypes.addressof(gate.table),
            monitor_kind=layout.AS_MONITORED,
        )
        self.address = CacheAddress(ctypes.addressof(self.table))
        # One tree indexes all memory. Each kind of memory, and each value of an address's top byte, has a window
        # of its own in it. Ordinary host addresses are in the first, unchanged.
        self._windows: list[tuple[str, int]] = [("host", 0)]

    def options_of(self, request: layout.Request) -> Options:
        memory, is_permanent = self.from_index(request.start)[1], bool(request.flags & PERMANENT)
        mode, granule, refusals = MODES[request.mode], request.granule or None, int(request.failure != 0)
        return Options(request.access, mode, is_permanent, granule, memory, request.label, refusals)

    def new_request(self, options: Options, site: int, *, is_raw: bool) -> layout.Request:
        """Its range and its owner are still to be filled in."""
        return layout.Request(
            cache=self.address,
            access=options.access,
            mode=MODE_NUMBERS[options.cache],
            granule=min(options.granule or 0, EVERYTHING),
            flags=PERMANENT * options.permanent | layout.ON_BLOCK * is_raw,
            site=site,
            label=options.label,
        )

    def evict(self, wanted: int, reason: int) -> int:
        """Queues about this many idle bytes, and returns how many. During a graph capture, none can go."""
        freed = 0
        if self.table.lru.head and not self.gate.is_capturing():
            while freed < wanted and (nbytes := native.evict_one(self.address, reason)):
                freed += nbytes
        return freed

    def refusal(self) -> MpoolError:
        """The error for new work on a closed cache."""
        return self.context.refusal(self.name) or self.revoked()

    def revoked(self) -> TransportGoneError:
        """The error for reading a key of a closed cache."""
        if self.tables.inherited:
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
        """The address and the kind of memory that a place in the tree stands for."""
        memory, top = self._windows[start // HOST_LIMIT]
        return top * HOST_LIMIT + start % HOST_LIMIT, memory

    def window_of(self, owner: Owner) -> int:
        """Where an owner's kind of memory starts in the tree. Negative if none of that was ever registered here."""
        window = memory_of(owner), 0
        return self._windows.index(window) * HOST_LIMIT if window in self._windows else -1

    def range_of(self, owner: Owner) -> tuple[int, int] | None:
        base = self.window_of(owner)
        return (base + owner._start, base + owner._end) if base >= 0 else None

    def request_for(self, index: int) -> btl.Request:
        region = self.tables.region(index)
        return self.request(
            region.start, region.end, region.state >> layout.ACCESS_SHIFT & layout.ACCESS_BITS
        )

    def request(self, start: int, end: int, access: int) -> btl.Request:
        address, memory = self.from_index(start)
        return btl.Request(address, end - start, btl.Access(access), memory)

    def regions(self, start: int = 0, end: int = EVERYTHING) -> list[int]:
        """The slots of all regions that touch a range, in any state."""
        found: list[int] = []
        native.list_regions(self.address, start, end, 0, found)
        return found

    def _holder_slots(self, start: int, end: int) -> list[int]:
        found: list[int] = []
        native.list_holders(self.table.number, start, end, found)
        return [ticket & layout.INDEX_MASK for ticket in found]

    def holders(self, start: int = 0, end: int = EVERYTHING) -> list[Record]:
        """The ledger's records of the registrations that have bytes in a range."""
        return [self.tables.records.record(slot) for slot in self._holder_slots(start, end)]

    def holder_handles(self, start: int, end: int) -> list[object]:
        return [self.tables.records.handles[slot] for slot in self._holder_slots(start, end)]

    def _is_pin_current(self, owner: Owner) -> bool:
        """A pin's pages may change, so one that is out of date ends here, before it can vouch for them."""
        return bool(native.check_owner(owner)) and native.current_pin(self.address, owner, 0) is not None

    def extents_held(self, index: int, start: int, end: int) -> Iterator[tuple[int, int]]:
        """What each holder of the region at this range keeps mapped: its own bytes, and the base of its view.
        Then, if the region is lent, the objects that it was made for."""
        for slot in self._holder_slots(start, end):
            record, handle = self.tables.records.record(slot), self.tables.records.handles[slot]
            if record.state & layout.PINNED and not self._is_pin_current(getattr(handle, "_owner", UNKNOWN)):
                continue
            if not self.overlap or region_of(record.link) == index:
                yield record.address, record.address + record.nbytes
                if base := extent_kept_by(getattr(handle, "_kept", None)):
                    yield base
        yield from extents_kept_by(native.noted_objects(index)[1])
