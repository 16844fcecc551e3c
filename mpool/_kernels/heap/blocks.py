"""A block's life: allocated, freed, cooling, in quarantine, and reused. The GIL is held.

Nothing is stored in a chunk itself, where a stray transfer could reach it.
"""

from typing import Annotated

from leakcheck._spi import ADDRESS_READ, BLOCK, FREED_BLOCK, KIND_MASK
from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import at, bindings, scratch, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import append_int, is_tracing, lock, record_at, records_header, unlock
from mpool._kernels.core.bits import has_any
from mpool._kernels.core.records import ledger_has_room, open_record, set_handle, vacate_record
from mpool._kernels.core.slots import leave_tree, vacate_region
from mpool._kernels.core.tallies import add_to_tally, take_from_tally
from mpool._kernels.core.tickets import slot_of
from mpool._kernels.heap import spans
from mpool._kernels.heap.checking import first_damage, paint
from mpool._kernels.heap.fitting import Fit, best_fit, measure_block
from mpool._native import layout
from mpool._native.layout import (
    LEDGER_AT_LIMIT,
    NO_ROOM,
    TABLE_FULL,
    Cache,
    Chunk,
    Heap,
    IntList,
    Object,
    Ticket,
    Totals,
)


@inlined
def release_span(heap: Heap, index: int) -> None:
    chunk = at(Chunk, spans.span_at(index).chunk)
    require(chunk.occupied > 0, "a chunk's count of occupied spans never falls below zero")
    spans.give_back_span(heap, index)
    heap.occupied -= 1
    chunk.occupied -= 1
    if chunk.occupied == 0:
        heap.spare_bytes += chunk.nbytes
        heap.has_work |= heap.spare_bytes > heap.spare_limit


@inlined
def allocate(heap: Heap, nbytes: int, alignment: int, red_zone: int, flags: int, site: int) -> Ticket:
    """Returns the ticket of the block's record, or why there is none."""
    if not spans.spans_available():
        return TABLE_FULL
    fit = scratch(Fit)
    measure_block(heap, nbytes, alignment, red_zone, fit)
    index = best_fit(heap, fit)
    if index == 0:
        return NO_ROOM
    index = spans.carve(heap, index, fit.start, fit.start + fit.nbytes)
    span = spans.span_at(index)
    require(span.nbytes >= fit.front + nbytes + red_zone, "a block goes in a span that can hold it")
    chunk = at(Chunk, span.chunk)
    if chunk.occupied == 0:
        heap.spare_bytes -= chunk.nbytes
    chunk.occupied += 1
    heap.occupied += 1
    address, is_painted = span.start + fit.front, chunk.is_checked != 0 and heap.red_zone != 0
    flags |= BLOCK | (layout.GUARDED * (red_zone != 0))
    flags |= layout.TAIL_GUARDED * (is_painted and red_zone == 0 and span.nbytes > nbytes)
    lock()
    ticket = open_record(flags, address, nbytes, site, heap.ledger_owner, index) if ledger_has_room() else 0
    unlock()
    if ticket == 0:
        release_span(heap, index)
        return LEDGER_AT_LIMIT
    span.record = slot_of(ticket)
    heap.blocks += 1
    heap.untallied += add_to_tally(heap.address_of_tallies, slot_of(ticket))
    totals = at(Totals, heap.requested)
    totals.current += nbytes
    totals.total += nbytes
    totals.peak = max(totals.peak, totals.current)
    if is_painted:
        paint(heap, slot_of(ticket))
    if (
        c.PyTraceMalloc_Track(layout.BLOCK_DOMAIN, address, nbytes) == 0
    ):  # It fails unless tracemalloc is tracing.
        record_at(span.record).state |= layout.TRACED
    return ticket


@builtin
def is_full(heap: Heap, nbytes: int) -> int:
    """For a block that found no room: whether it is known that Python could make none either."""
    spare_bytes = 0 if heap.is_borrowed else heap.spare_bytes
    # Any wait may keep a block of this heap, as that of a released registration does.
    may_come_back = spare_bytes | heap.quarantine_bytes | heap.cooling_head | tables().calls_until_poll
    return nbytes > heap.room and (may_come_back | tables().stale_chunks) == 0


@inlined
def give_up_span(heap: Heap, index: int) -> None:
    heap.untallied -= take_from_tally(heap.address_of_tallies, index)
    require(spans.span_of_record(index).record == index, "a span is released once")
    release_span(heap, record_at(index).link)


@inlined
def end_block(heap: Heap, index: int, site: int, is_reused: bool) -> None:
    """The program has freed it. Unless it is reused at once, its memory waits for `recycle_block`."""
    record = record_at(index)
    require((record.state & KIND_MASK) == BLOCK and heap.blocks > 0, "only a live block is freed")
    record.end_site = site
    heap.blocks -= 1
    at(Totals, heap.requested).current -= record.nbytes
    record.state = (record.state & ~KIND_MASK) | FREED_BLOCK
    if has_any(record.state, layout.TRACED) and is_tracing():
        c.PyTraceMalloc_Untrack(layout.BLOCK_DOMAIN, record.address)
    set_handle(index, bindings().none)
    if is_reused:
        give_up_span(heap, index)
    lock()
    records_header().total_ended += 1
    if is_reused:
        vacate_record(index)
    unlock()


@kernel
def reuse_block(heap: Heap, index: int) -> None:
    give_up_span(heap, index)
    lock()
    vacate_record(index)
    unlock()


@kernel
def poison_block(heap: Heap, index: int) -> None:
    if spans.chunk_of_record(index).is_checked and not has_any(record_at(index).state, layout.POISONED):
        record_at(index).state |= layout.POISONED
        paint(heap, index)


@builtin
def shrink_quarantine(heap: Heap, limit: int) -> int:
    """Reuses the oldest blocks until within the limit. Stops at a damaged one, and returns it."""
    while heap.quarantine_bytes > limit:
        index = heap.quarantine_head
        if first_damage(heap, index) != 0:
            heap.has_work = 1
            return index
        heap.quarantine_head = record_at(index).next
        heap.quarantine_bytes -= spans.span_of_record(index).nbytes
        reuse_block(heap, index)
    return 0


@kernel
def quarantine_or_reuse(heap: Heap, index: int) -> None:
    record, span = record_at(index), spans.span_of_record(index)
    is_too_large = span.nbytes > heap.quarantine_limit and not has_any(record.state, layout.POISONED)
    if is_too_large or not at(Chunk, span.chunk).is_checked:
        reuse_block(heap, index)
        return
    poison_block(heap, index)
    record.state |= layout.QUARANTINED
    record.next = 0
    if heap.quarantine_head == 0:
        heap.quarantine_head = index
    else:
        record_at(heap.quarantine_tail).next = index
    heap.quarantine_tail = index
    heap.quarantine_bytes += span.nbytes
    shrink_quarantine(heap, heap.quarantine_limit)


@kernel
def recycle_block(heap: Heap, index: int) -> None:
    """Nothing that we can see refers to this freed block any more. The GPU still may."""
    record = record_at(index)
    spans.span_of_record(index).is_returning = 1
    if heap.fence_at == 0 or has_any(record.state, layout.SETTLED):
        quarantine_or_reuse(heap, index)
        return
    record.state |= layout.AWAITED
    record.next = 0
    if heap.cooling_head == 0:
        heap.cooling_head = index
    else:
        record_at(heap.cooling_tail).next = index
    heap.cooling_tail = index
    heap.cooling_in += record.nbytes
    heap.has_work |= heap.cooling_in >= heap.fence_at


@builtin
def end_cooling(heap: Heap, mark: int) -> None:
    """The GPU has passed a fence that was recorded when `cooling_in` was `mark`."""
    while heap.open and heap.cooling_out < mark:
        index = heap.cooling_head
        heap.cooling_head = record_at(index).next
        heap.cooling_out += record_at(index).nbytes
        record_at(index).state &= ~layout.AWAITED
        quarantine_or_reuse(heap, index)


@builtin
def list_blocks(heap: Heap, chunk: Chunk, damaged_only: int, found: IntList) -> None:
    index = chunk.first_span
    while index != 0:
        span = spans.span_at(index)
        if span.record != 0 and (not damaged_only or first_damage(heap, span.record) != 0):
            append_int(found, span.record)
        index = span.after


@kernel
def forget_block(index: int, live: Object, exposed: Object) -> None:
    record = record_at(index)
    is_live = (record.state & KIND_MASK) == BLOCK
    if is_live and not has_any(record.state, layout.AUTOMATIC_BLOCK):
        address = c.PyLong_FromLongLong(record.address)
        c.PySet_Add(live, address)
        if has_any(record.state, ADDRESS_READ):
            c.PySet_Add(exposed, address)
        c.Py_DecRef(address)
    if is_live:
        set_handle(index, bindings().none)
        if has_any(record.state, layout.TRACED) and is_tracing():
            c.PyTraceMalloc_Untrack(layout.BLOCK_DOMAIN, record.address)
    lock()
    vacate_record(index)
    unlock()


@builtin
def remove_chunk(
    heap: Heap,
    chunk: Chunk,
    live: Annotated[Object, "set[int] | None"],
    exposed: Annotated[Object, "set[int] | None"],
) -> int:
    """Takes a chunk out of the heap: one that is empty, or any once the heap is closed.

    The addresses of its live blocks are added to the set `live`, and to `exposed` if the program read them.
    """
    if heap.open and (chunk.occupied or not chunk.added):
        return 0
    while chunk.first_span != 0:
        index = chunk.first_span
        record, chunk.first_span = spans.span_at(index).record, spans.span_at(index).after
        if record == 0:
            spans.take_from_bin(heap, index)
        spans.vacate_span(heap, index)
        if record != 0:
            forget_block(record, live, exposed)
    if chunk.added:
        heap.spare_bytes -= chunk.nbytes * (chunk.occupied == 0)
        lock()
        leave_tree(at(Cache, tables().chunks), chunk.added)
        vacate_region(chunk.added)
        tables().stale_chunks -= chunk.is_stale
        chunk.is_stale = 0
        unlock()
        chunk.added = 0
    return 1
