"""An arena: one native heap, whose chunks are all registered with the same pools. Freeing happens here.

An allocator opens a new arena whenever its pools change. The old one is retired, and lives until its last block goes.
"""

import contextlib
import ctypes
import sys
import weakref
from _thread import get_ident
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from leakcheck._spi import BLOCK, FREED_BLOCK, KIND_MASK, PERMANENT, Opaque, Record, counted, format_size
from mpool._base.alignment import PAGE
from mpool._base.caller import program_frame
from mpool._base.errors import InvalidFreeError, MpoolError
from mpool._base.interrupts import call_into
from mpool._cache.cache import Cache, caches
from mpool._heap import renewing
from mpool._heap.chunk import Chunk
from mpool._heap.cooling import Cooling
from mpool._heap.lease import AutomaticBlock, Lease
from mpool._heap.mapping import Memory
from mpool._heap.misuse import locate, refuse_free, report_damage
from mpool._native import layout
from mpool._native.cpython import immortal
from mpool._native.functions import HeapAddress
from mpool._native.handles import Handle
from mpool._native.layout import AUTOMATIC_BLOCK, AWAITED, EVERYTHING, INDEX_MASK, SETTLED, Totals
from mpool._native.loader import native
from mpool._state.conditions import Condition, pending
from mpool._state.context import SPARE_BYTES, Context
from mpool._state.waits import Wait, Waits, due, poller

_CALLS_UNTIL_FENCE_POLL = 16

# Chunks with a leaked block whose address the program read: C may use it for as long as the process lives.
_kept_for_c: set[Memory] = set()
immortal(_kept_for_c)

# For each thread that is adding a chunk, whether it needs that. No reserve gives way to one that does not.
growing: dict[int, bool] = {}


def _has_only_leases(reference: "weakref.ref[Any]") -> bool:
    """Whether nothing else refers to a block. Each lease does, and so does the argument of `getrefcount`."""
    views, others = divmod(getattr(reference(), "_leases", 0), layout.VIEW_LEASE)
    return sys.getrefcount(reference()) <= views + others + 1


class Arena(Opaque):
    memory = "host"

    def __init__(
        self,
        context: Context,
        name: str,
        pools: tuple[Cache, ...],
        unit: int,
        family: "list[Arena]",
        requested: Totals,
    ) -> None:
        """`family` lists the arenas of one allocator, and `requested` is the count that they share."""
        settings = context.settings
        self.context, self.tables = context, context.tables
        self.name = name
        self.caches = pools
        self.chunks: list[Chunk[Arena]] = []
        self.cap = min((cache.cap for cache in pools), default=EVERYTHING)
        self.unit = max(PAGE, unit, *(cache.alignment for cache in pools))
        self.family, self._requested = family, requested
        self._all_caches = caches().open
        self.table = table = layout.Heap()
        self.address = HeapAddress(ctypes.addressof(table))
        table.ledger_owner = context.scope.owner(self.name)
        table.num_callers = settings.num_callers
        table.checking = settings.checking
        table.red_zone = settings.red_zone_bytes if settings.checking else 0
        # Under a budget, red zones take no room of their own, so that as many blocks fit as without them.
        self.has_budget = settings.pool_max_bytes is not None or settings.max_bytes is not None
        table.margin = 0 if self.has_budget else table.red_zone
        table.room = EVERYTHING
        table.quarantine_limit = settings.quarantine_bytes
        self.spare_share = 0
        self._idle_budget = pools[0].budget if pools and context.spare_chunks_count_as_idle else None
        table.spare_limit = 0 if self._idle_budget else settings.pool_spare_bytes
        table.requested = ctypes.addressof(requested)
        table.largest = self.cap - 2 * PAGE if table.margin else self.cap
        table.fast_path, table.is_recorded = True, context.observer is not None
        self.is_retired = False
        self.waits = Waits(context, name)
        fences = next(filter(None, (cache.gate.fences for cache in pools)), None)
        self._cooling = fences and Cooling(table, self.address, fences)

    def open(self) -> None:
        self.family.append(self)
        self._forget_room()
        for cache in self.caches:
            cache.heaps.append(self)
        native.open_heap(self.address, self)

    def _forget_room(self) -> None:
        """There may be room again, so the next refusal has to be Python's."""
        for arena in self.family[:]:
            arena.table.room = EVERYTHING

    def note_room(self, nbytes: int) -> None:
        """No larger chunk can be added. From now on the kernels refuse by themselves, until that may have changed."""
        if self.family == [self] and not self.waits.polled:
            self.table.room = nbytes

    def _leave_caches(self) -> None:
        for cache in self.caches:
            with contextlib.suppress(ValueError):
                cache.heaps.remove(self)

    def chunk_at(self, address: int) -> "Chunk[Arena] | None":
        found: Chunk[Arena] | None = native.chunk_at(address)
        if not self.table.open:  # Read second: a heap that closes takes its chunks out of the process's tree.
            return next((chunk for chunk in self.chunks[:] if chunk.start <= address < chunk.end), None)
        return found if found and found.arena is self else None

    def mappings_touching(self, start: int, end: int) -> list[object]:
        return [chunk.mapping for chunk in self.chunks[:] if chunk.start < end and chunk.end > start]

    def is_live(self, block: Handle) -> bool:
        if self.table.open or self.tables.inherited or not block._ticket:
            return block._ticket != 0
        return self._is_survivor(block._address)

    def _is_survivor(self, address: int) -> bool:
        """Whether a block that was live when the heap closed starts here, and has not been freed since."""
        chunk = None if self.table.open else self.chunk_at(address)
        if chunk and not self.tables.inherited:
            self._list_survivors(chunk)  # The thread that closes may not have come to it yet.
        return chunk is not None and address in chunk.survivors

    def _list_survivors(self, chunk: "Chunk[Arena]") -> None:
        native.remove_chunk(self.address, chunk.address, chunk.survivors, chunk.exposed_survivors)

    def chunk_of(self, block: Handle) -> "Chunk[Arena]":
        chunk = self.chunk_at(block._address)
        if chunk is None or not self.is_live(block):
            where = f" at {self.context.sites.describe(block._end_site)}" if block._end_site else ""
            raise InvalidFreeError(
                f"this block of {format_size(block._nbytes)} was freed{where}, and cannot be used"
            )
        return chunk

    def _is_registered(self, start: int, nbytes: int) -> bool:
        return any(
            native.is_registered(cache.address, start, start + nbytes) for cache in self._all_caches[:]
        )

    def free(self, block: Handle, frame: FrameType | None, after: object = None) -> None:
        self.end_block(block, self.context.site_of(frame), None if after is None else pending(after))
        self.do_deferred_work()

    def end_block(self, block: Handle, site: int, is_over: Condition | None = None) -> None:
        """Frees it, and calls no device."""
        poison = True
        if self.table.open and block._ticket:
            self.report_losses()
            report_damage(self.context, self.address, block._ticket & INDEX_MASK, site)
            with contextlib.suppress(InvalidFreeError):  # Another thread has just freed it.
                poison = not self._add_waits(block, is_over)
        elif is_over and self.is_live(block):  # Nothing polls a heap that is closed.
            immortal(self.chunk_of(block).mapping)
        if native.free_block(block, site, poison):
            pass
        elif not self.table.open and self.is_live(block):
            self.free_survivor(block._address)
            block._ticket, block._end_site = 0, site
        elif not isinstance(block, AutomaticBlock):  # Its heap may have just closed, which is no misuse.
            detail = locate(block._address, block._address, block._nbytes, True)
            refuse_free(self.context, site, detail, allocated=block._site, freed=block._end_site)

    def _add_waits(self, block: Handle, is_over: Condition | None) -> bool:
        """For a block that is about to be freed. Returns whether anything may rightly read or write it after that."""
        start, nbytes, chunk = block._address, block._nbytes, self.chunk_at(block._address)
        may_be_raw = chunk is not None and (self.tables.header.block_holds or chunk.table.exposed)
        is_registered = (may_be_raw or (block._leases and self.table.checking)) and self._is_registered(
            start, nbytes
        )
        is_lent_to_numpy = not isinstance(block, AutomaticBlock) and hasattr(block, "_parts")
        if is_over:
            is_settled = not (block._leases or is_registered or is_lent_to_numpy)
            self._hold_back(block, is_over, AWAITED | SETTLED * is_settled)
        if is_registered and may_be_raw:
            self._hold_back(block, lambda: not self._is_registered(start, nbytes))
        if is_lent_to_numpy:
            self._hold_back(block, partial(_has_only_leases, weakref.ref(block)))
        return bool(is_over or is_registered or is_lent_to_numpy or id(block) in self.waits.all)

    def _hold_back(self, block: Handle, is_over: Condition | None, flags: int = 0) -> None:
        record, leases = self.tables.records.record(block._ticket & INDEX_MASK), [Lease.of(block)]

        def end() -> None:
            for lease in leases:  # It keeps the record this block's.
                # SETTLED is set only now, so that a free which Ctrl-C cut short leaves the block its fence.
                if self.table.open:
                    record.state &= ~(flags & AWAITED)
                    record.state |= 0 if lease._parent._ticket else flags & SETTLED
            leases.clear()  # Another thread that is polling may have the wait for a while yet.

        record.state |= flags & AWAITED
        wait = Wait(leases, block._nbytes if flags else 0, end, is_over, bool(flags and is_over))
        self.waits.add(end if is_over else id(block), wait, self)
        self._forget_room()

    def slot_at(self, chunk: "Chunk[Arena]", address: int) -> int:
        """The ledger's slot of the block, live or freed, that takes up this address; or 0."""
        return native.block_at(chunk.address, address) if self.table.open and chunk.table.added else 0

    def _block_starting_at(self, chunk: "Chunk[Arena]", address: int) -> Handle | None:
        index = self.slot_at(chunk, address)
        block = self.tables.records.handles[index] if index else None
        return block if isinstance(block, Handle) and block._address == address else None

    def can_free(self, chunk: "Chunk[Arena]", address: int) -> bool:
        return self._block_starting_at(chunk, address) is not None or self._is_survivor(address)

    def free_address(self, chunk: "Chunk[Arena]", address: int, frame: FrameType, after: object) -> None:
        if block := self._block_starting_at(chunk, address):
            return self.free(block, frame, after)
        if self._is_survivor(address):
            if after is not None and pending(after):
                immortal(chunk.mapping)
            return self.free_survivor(address)
        if not (index := self.slot_at(chunk, address)):
            self.refuse_unknown(address, frame)
        record = self.tables.records.record(index)
        is_freed = (record.state & KIND_MASK) != BLOCK
        detail = locate(address, record.address, record.nbytes, is_freed)
        if record.state & AUTOMATIC_BLOCK and not is_freed:
            detail += " for an array, which frees it by itself"
        refuse_free(
            self.context, self.context.site_of(frame), detail, allocated=record.site, freed=record.end_site
        )

    def refuse_unknown(self, address: int, frame: FrameType) -> NoReturn:
        detail = f"Address {address:#x} is in no live block of {self.name}: it was free'd already, or never alloc'd"
        refuse_free(self.context, self.context.site_of(frame), detail)

    def free_survivor(self, address: int) -> None:
        if (chunk := self.chunk_at(address)) and not self.tables.inherited:
            chunk.survivors.discard(address)
            chunk.exposed_survivors.discard(address)
            self._keep_while_needed(chunk)

    def _keep_while_needed(self, chunk: "Chunk[Arena]") -> None:
        if chunk.exposed_survivors:
            _kept_for_c.add(chunk.mapping)
        elif chunk.start:
            _kept_for_c.discard(chunk.mapping)
        if not chunk.survivors:
            self._forget(chunk)

    def set_aside(self, block: Handle, frame: FrameType) -> None:
        if self.table.open and block._ticket:
            self._hold_back(block, None, AWAITED)
        self.free(block, frame)

    def take_back(self, block: Handle) -> None:
        if not self.waits.end(id(block)) and self.table.open:
            raise InvalidFreeError("this block is not set aside, so it cannot be returned")
        self.do_deferred_work()

    def set_aside_bytes(self) -> int:
        cooling = self.table.cooling_in - self.table.cooling_out
        return cooling + sum(wait.nbytes for wait in list(self.waits.all.values()))

    def take_back_finished(self) -> None:
        """Ends the waits that are over, and the cooling that is."""
        self.waits.poll()
        self._cool(fence_all=True)

    def wait_for_gpu(self, timeout: float | None, *, for_all: bool) -> bool:
        """Returns whether any block came back."""
        return bool(self.table.open and self._cooling and self._cooling.wait(timeout, for_all=for_all))

    def poll(self, is_at_limit: bool) -> int | None:
        self.waits.poll()
        if is_at_limit and self.is_retired and get_ident() not in growing:
            self.wait_for_gpu(None, for_all=True)
        is_cooling = self._cool(fence_all=self.is_retired)
        self.do_deferred_work()
        if self.is_retired:  # Ctrl-C may have cut short the last try to give it up.
            self.release_spare(0)
        return len(self.waits.polled) + is_cooling or None

    def _cool(self, *, fence_all: bool) -> bool:
        """Returns whether a fence is left to poll."""
        is_left = bool(self.table.open and self._cooling and self._cooling.poll(fence_all=fence_all))
        if is_left and self not in due:
            poller().add(self, _CALLS_UNTIL_FENCE_POLL)
        return is_left

    def _shrink_quarantine(self, limit: int) -> None:
        while self.table.open and (damaged := native.shrink_quarantine(self.address, limit)):
            report_damage(self.context, self.address, damaged, self.context.site_of(program_frame()))

    def do_deferred_work(self) -> None:
        """Does what the kernels leave to Python: fencing, shrinking the quarantine, and unmapping spare chunks."""
        table = self.table
        if not (table.open and table.has_work):
            return
        self._cool(fence_all=self.is_retired)
        self._shrink_quarantine(table.quarantine_limit)
        table.has_work = 0
        if self._idle_budget and table.spare_bytes > table.spare_limit and not self.is_retired:
            self._idle_budget.share_with(self)
        self.release_spare(table.spare_limit)

    def leave_budget(self) -> None:
        if self._idle_budget:
            self.table.spare_limit += SPARE_BYTES - self.spare_share
            self._idle_budget, self.spare_share = None, 0

    def release_spare(self, keep: int) -> int:
        """Gives back empty chunks, the smallest first, until `keep` spare bytes are left. Returns how many."""
        released = 0
        candidates = self.chunks if self.table.spare_bytes > keep else []
        for chunk in sorted(candidates, key=lambda chunk: chunk.nbytes):
            if not self.table.open or self.table.spare_bytes <= keep:
                break
            if chunk.is_reserved or chunk.table.occupied or self._is_registered(chunk.start, chunk.nbytes):
                continue
            removed: list[int] = []
            try:
                if call_into(removed, native.remove_chunk, self.address, chunk.address, None, None):
                    self.discard(chunk)
                    released += 1
                    poller().ended += self.is_retired
            except BaseException:
                if removed == [1]:
                    self.discard(chunk)
                raise
        if self.is_retired and not self.chunks and native.close_heap(self.address, True):
            self._leave_caches()
            with contextlib.suppress(ValueError):
                self.family.remove(self)
        return released

    def _stale_chunks(self) -> "list[Chunk[Arena]]":
        may_have_any = self.table.open and self.tables.header.stale_chunks
        return [chunk for chunk in self.chunks[:] if chunk.table.is_stale] if may_have_any else []

    def report_losses(self) -> None:
        for chunk in self._stale_chunks():
            renewing.report_losses(chunk)

    def renew_chunks(self, caches: tuple[Cache, ...], start: int, end: int) -> bool:
        """One that cannot be registered again stays out of use, and the caller finds other memory or its own error."""
        is_any_renewed = False
        for chunk in self._stale_chunks():
            if chunk.start < end and start < chunk.end:
                with contextlib.suppress(MpoolError):
                    is_any_renewed |= renewing.renew(chunk, caches)
        return is_any_renewed

    def unused_reserve(self) -> "list[Chunk[Arena]]":
        return [chunk for chunk in self.chunks[:] if chunk.is_reserved and not chunk.table.occupied]

    def end_reserve(self, chunks: "list[Chunk[Arena]]") -> int:
        """These chunks are kept no longer. Returns how many chunks were given back."""
        for chunk in chunks:
            if chunk.is_reserved:
                chunk.is_reserved = False
                self.table.spare_limit -= chunk.nbytes
        return self.release_spare(0)

    def give_back_spare(self) -> int:
        """A cache calls this before it refuses. The reserve goes last, a chunk at a time."""
        thread = get_ident()  # One that is allocating waits for the GPU later, within its own timeout.
        if (released := self.trim(may_wait=thread not in growing)) or not growing.get(thread, True):
            return released
        return self.end_reserve(self.unused_reserve()[-1:])

    def trim(self, *, may_wait: bool) -> int:
        """Gives back every empty chunk, after emptying the quarantine. Returns how many there were."""
        self.take_back_finished()
        if may_wait:
            self.wait_for_gpu(None, for_all=True)
        self._shrink_quarantine(0)
        for chunk in self.chunks[:] if self.table.open else ():
            renewing.release_unused(chunk)
        return self.release_spare(0)

    def discard(self, chunk: "Chunk[Arena]") -> None:
        try:
            chunk.deregister()
        finally:
            self._forget(chunk)

    def _forget(self, chunk: "Chunk[Arena]") -> None:
        with contextlib.suppress(ValueError):
            self.chunks.remove(chunk)
        self._forget_room()

    def retire(self) -> None:
        """It gets no new blocks, and goes when its last one does."""
        self.is_retired = True
        self.table.spare_limit = self.spare_share = 0
        for chunk in self.chunks:
            chunk.is_reserved = False
        if self._cooling:
            self._cooling.stop_batching()
            if self.table.cooling_head:
                poller().add(self, 1)
        self.release_spare(0)

    def check_blocks(self, since: int = 0) -> int:
        """Reports the damaged blocks among those made in that epoch of the ledger, or later."""
        if not (self.table.open and self.table.checking):
            return 0
        found = self.tables.records.slots_made(since, self.table.ledger_owner) if since else []
        for chunk in () if since else self.chunks[:]:
            native.list_blocks(self.address, chunk.address, True, found)
        site = self.context.site_of(program_frame()) if found else 0
        return sum(report_damage(self.context, self.address, index, site) for index in found)

    def contents(self) -> Iterator[tuple[str, Record]]:
        """Each block that keeps memory from reuse, with its state: held, permanent, viewed or set-aside.

        The records are copies, and nothing changes. All else in the chunks is spare, quarantine and rounding too.
        """
        found: list[int] = []
        for chunk in self.chunks[:] if self.table.open else ():
            native.list_blocks(self.address, chunk.address, False, found)
        for index in found:
            record = Record.from_buffer_copy(self.tables.records.record(index))
            kind = record.state & KIND_MASK
            if kind == BLOCK and not record.state & AUTOMATIC_BLOCK:
                yield "permanent" if record.state & PERMANENT else "held", record
            elif kind in (BLOCK, FREED_BLOCK) and not record.state & layout.QUARANTINED:
                yield "set-aside" if record.state & AWAITED else "viewed", record

    def reserved_bytes(self) -> int:
        return sum(chunk.nbytes for chunk in self.chunks[:] if chunk.table.added)

    def who_holds(self) -> str:
        if not (reserved := self.reserved_bytes()):
            return ""
        return f"{format_size(reserved)} is in chunks of {self.name}{self.describe_blocks()}"

    def describe_blocks(self) -> str:
        """Words for an error. It takes no longer for many blocks than for few."""
        table = self.table
        largest = self.context.sites.describe_largest(table.tallies, table.untallied > 0, "block")
        return largest and f" with {counted(table.occupied, 'block')}{largest}"

    def close(self) -> None:
        """Its blocks are judged, and its chunks deregistered. Those with a block not yet freed stay mapped."""
        self.report_losses()
        native.close_heap(self.address, False)
        self._leave_caches()
        self.waits.close()
        due.discard(self)
        for chunk in self.chunks[:]:
            self._list_survivors(chunk)
            self._keep_while_needed(chunk)

    def disown(self) -> None:
        for chunk in self.chunks:
            if chunk.start:
                chunk.mapping.close_descriptor()


def free_automatic(block: Handle, _: int) -> None:
    """An AutomaticBlock's finalizer calls this when there is more to do than it can. It may be on any thread."""
    arena: Arena = block._parent
    arena.end_block(block, arena.context.site_of(sys._getframe().f_back))
