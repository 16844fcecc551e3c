"""Blocks: size classes in slabs for small ones, a span each for large ones. The GIL is held.

Nothing is stored in a chunk itself, where a stray transfer could reach it.
"""

from typing import Annotated

from leakcheck._spi import ADDRESS_READ, BLOCK, FREED_BLOCK, KIND_MASK
from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import (
    address_of,
    at,
    bindings,
    highest_bit,
    load32,
    lowest_bit,
    tables,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import append_int, is_tracing, lock, record_at, records_header, unlock
from mpool._kernels.core.bits import align_down, align_up, has_any, has_bit
from mpool._kernels.core.records import ledger_has_room, open_record, set_handle, vacate_record
from mpool._kernels.core.slots import leave_tree, vacate_region
from mpool._kernels.core.tallies import add_to_tally, take_from_tally
from mpool._kernels.core.tickets import slot_of
from mpool._kernels.heap import spans
from mpool._kernels.heap.checking import first_damage, paint
from mpool._native.layout import (
    AUTOMATIC_BLOCK,
    AWAITED,
    BLOCK_DOMAIN,
    GUARDED,
    LARGEST_SMALL_BLOCK,
    LEDGER_AT_LIMIT,
    PAGE,
    POISONED,
    QUARANTINED,
    SETTLED,
    SLAB_BYTES,
    SLAB_SLOTS,
    TABLE_FULL,
    TAIL_GUARDED,
    TRACED,
    Cache,
    Chunk,
    Heap,
    IntList,
    Object,
    Span,
    Ticket,
    Totals,
)


@inlined
def front_bytes(red_zone: int, alignment: int) -> int:
    return align_up(red_zone, min(alignment, PAGE))


@inlined
def class_shift(nbytes: int) -> int:
    """Size classes step by 64 bytes up to 512, and then four to each doubling."""
    return max(highest_bit(nbytes - 1) - 2, 6)


@inlined
def slot_bytes_for(nbytes: int, alignment: int, red_zone: int) -> int:
    """What a small block takes, or 0 for a large one."""
    needed = align_up(front_bytes(red_zone, alignment) + nbytes + red_zone, alignment)
    if needed > LARGEST_SMALL_BLOCK or alignment > PAGE:
        return 0
    return align_up(needed, 1 << class_shift(needed))


@builtin
def span_bytes_for(nbytes: int, alignment: int, red_zone: int) -> int:
    slot_bytes = slot_bytes_for(nbytes, alignment, red_zone)
    if slot_bytes != 0:
        return align_up(min(SLAB_SLOTS, SLAB_BYTES // slot_bytes) * slot_bytes, PAGE)
    return align_up(front_bytes(red_zone, alignment) + nbytes + red_zone, PAGE)


@inlined
def slab_head(heap: Heap, size_class: int) -> int:
    return int(heap.address_of_slabs) + 4 * size_class


@kernel
def drop_empty_slabs(heap: Heap) -> None:
    while heap.empty_slabs != 0:
        size_class = lowest_bit(heap.empty_slabs)
        heap.empty_slabs &= heap.empty_slabs - 1
        index = load32(slab_head(heap, size_class))
        while index != 0:
            following = spans.span_at(index).next
            if spans.span_at(index).vacant_slots == spans.span_at(index).all_slots:
                spans.unlink_span(slab_head(heap, size_class), index)
                spans.give_back_span(heap, index)
            index = following


@kernel
def new_slots(
    heap: Heap, span_bytes: int, slot_bytes: int, size_class: int, alignment: int, skew: int
) -> int:
    skew += -heap.skew & (PAGE - 1)
    index = spans.carve(heap, span_bytes, alignment, skew)
    if index == 0 and heap.empty_slabs != 0:
        drop_empty_slabs(heap)
        index = spans.carve(heap, span_bytes, alignment, skew)
    if index != 0:
        span = spans.span_at(index)
        span.slot_bytes = slot_bytes
        span.size_class = size_class
        span.all_slots = span.vacant_slots = (2 << (min(span_bytes // slot_bytes, SLAB_SLOTS) - 1)) - 1
        if size_class >= 0:
            spans.push_span(slab_head(heap, size_class), index)
    return index


@kernel
def find_slots(heap: Heap, nbytes: int, alignment: int, red_zone: int) -> int:
    """A span with a vacant slot that suits."""
    slot_bytes = slot_bytes_for(nbytes, alignment, red_zone)
    size_class = -1
    if slot_bytes != 0:
        shift = class_shift(slot_bytes)
        size_class = 4 * (shift - 6) + (slot_bytes >> shift) - 1
        if heap.slabs[size_class] != 0:
            return heap.slabs[size_class]
    if not spans.spans_available():
        return TABLE_FULL
    span_bytes = span_bytes_for(nbytes, alignment, red_zone)
    if slot_bytes != 0:
        # Where not even a slab can be had, as under a tiny budget, the block gets pages of its own.
        index = new_slots(heap, span_bytes, slot_bytes, size_class, PAGE, 0)
        if index != 0 or not heap.frugal:
            return index
        span_bytes = align_up(slot_bytes, PAGE)
    skew = align_down(front_bytes(red_zone, alignment), PAGE)
    return new_slots(heap, span_bytes, span_bytes, -1, max(alignment, PAGE), skew)


@kernel
def release_slot(heap: Heap, link: int) -> None:
    index = link // SLAB_SLOTS
    span = spans.span_at(index)
    chunk = at(Chunk, span.chunk)
    require(
        span.slot_bytes != 0 and not has_bit(span.vacant_slots, link % SLAB_SLOTS), "a slot is released once"
    )
    require(chunk.occupied > 0, "a chunk's count of occupied slots never falls below zero")
    was_full = span.vacant_slots == 0
    span.vacant_slots |= 1 << (link % SLAB_SLOTS)
    if span.size_class < 0:
        spans.give_back_span(heap, index)
    else:
        if was_full:
            spans.push_span(slab_head(heap, span.size_class), index)
        # A class's last slab stays, so that one block coming and going costs no carving.
        if span.vacant_slots == span.all_slots and (span.next | span.previous) != 0:
            spans.unlink_span(slab_head(heap, span.size_class), index)
            spans.give_back_span(heap, index)
        elif span.vacant_slots == span.all_slots:
            heap.empty_slabs |= 1 << span.size_class
    heap.occupied -= 1
    chunk.occupied -= 1
    if chunk.occupied == 0:
        heap.spare_bytes += chunk.nbytes
        heap.has_work |= heap.spare_bytes > heap.spare_limit


@kernel
def allocate(heap: Heap, nbytes: int, alignment: int, red_zone: int, flags: int, site: int) -> Ticket:
    """Returns the ticket of the block's record, or why there is none."""
    padding = -heap.skew & (min(alignment, PAGE) - 1)
    index = find_slots(heap, padding + nbytes, alignment, red_zone)
    if index <= 0:
        return Ticket(index)
    span = spans.span_at(index)
    require(
        span.vacant_slots != 0 and span.slot_bytes >= nbytes, "a block goes in a vacant slot that can hold it"
    )
    slot = lowest_bit(span.vacant_slots)
    span.vacant_slots &= span.vacant_slots - 1
    if span.vacant_slots == 0 and span.size_class >= 0:
        spans.unlink_span(slab_head(heap, span.size_class), index)
    chunk = at(Chunk, span.chunk)
    if chunk.occupied == 0:
        heap.spare_bytes -= chunk.nbytes
    chunk.occupied += 1
    heap.occupied += 1
    address = span.start + slot * span.slot_bytes + padding + front_bytes(red_zone, alignment)
    link = index * SLAB_SLOTS + slot
    flags |= BLOCK | (GUARDED * (red_zone != 0)) | (TRACED * is_tracing())
    flags |= TAIL_GUARDED * (red_zone == 0 and heap.red_zone != 0 and span.slot_bytes > padding + nbytes)
    lock()
    ticket = open_record(flags, address, nbytes, site, heap.ledger_owner, link) if ledger_has_room() else 0
    unlock()
    if ticket == 0:
        release_slot(heap, link)
        return LEDGER_AT_LIMIT
    span.records[slot] = slot_of(ticket)
    heap.blocks += 1
    heap.untallied += add_to_tally(heap.address_of_tallies, slot_of(ticket))
    totals = at(Totals, heap.requested)
    totals.current += nbytes
    totals.total += nbytes
    totals.peak = max(totals.peak, totals.current)
    if heap.red_zone != 0:
        paint(heap, slot_of(ticket))
    if has_any(flags, TRACED):
        c.PyTraceMalloc_Track(BLOCK_DOMAIN, address, nbytes)
    return ticket


@builtin
def is_full(heap: Heap, nbytes: int) -> int:
    """For a block that found no room: whether it is known that Python could make none either."""
    has_tried_all = heap.frugal or nbytes > LARGEST_SMALL_BLOCK
    # Any wait may keep a block of this heap, as that of a released registration does.
    may_come_back = heap.spare_bytes | heap.quarantine_bytes | heap.cooling_head | tables().calls_until_poll
    return has_tried_all and nbytes > heap.room and may_come_back == 0


@inlined
def chunk_of_record(index: int) -> Chunk:
    return at(Chunk, spans.span_at(record_at(index).link // SLAB_SLOTS).chunk)


@kernel
def end_block(heap: Heap, index: int, site: int) -> None:
    """The program has freed it. Its memory is not reusable until `recycle_block`."""
    record = record_at(index)
    require((record.state & KIND_MASK) == BLOCK and heap.blocks > 0, "only a live block is freed")
    record.end_site = site
    heap.blocks -= 1
    at(Totals, heap.requested).current -= record.nbytes
    record.state = (record.state & ~KIND_MASK) | FREED_BLOCK
    lock()
    records_header().total_ended += 1
    unlock()
    set_handle(index, bindings().none)
    if has_any(record.state, TRACED) and is_tracing():
        c.PyTraceMalloc_Untrack(BLOCK_DOMAIN, record.address)


@kernel
def reuse_block(heap: Heap, index: int) -> None:
    heap.untallied -= take_from_tally(heap.address_of_tallies, index)
    release_slot(heap, record_at(index).link)
    lock()
    vacate_record(index)
    unlock()


@kernel
def poison_block(heap: Heap, index: int) -> None:
    if heap.checking and not has_any(record_at(index).state, POISONED):
        record_at(index).state |= POISONED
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
        heap.quarantine_bytes -= spans.span_at(record_at(index).link // SLAB_SLOTS).slot_bytes
        reuse_block(heap, index)
    return 0


@kernel
def quarantine_or_reuse(heap: Heap, index: int) -> None:
    record = record_at(index)
    slot_bytes = spans.span_at(record.link // SLAB_SLOTS).slot_bytes
    if not heap.checking or (slot_bytes > heap.quarantine_limit and not has_any(record.state, POISONED)):
        reuse_block(heap, index)
        return
    poison_block(heap, index)
    record.state |= QUARANTINED
    record.next = 0
    if heap.quarantine_head == 0:
        heap.quarantine_head = index
    else:
        record_at(heap.quarantine_tail).next = index
    heap.quarantine_tail = index
    heap.quarantine_bytes += slot_bytes
    shrink_quarantine(heap, heap.quarantine_limit)


@kernel
def recycle_block(heap: Heap, index: int) -> None:
    """Nothing that we can see refers to this freed block any more. The GPU still may."""
    record = record_at(index)
    if heap.fence_at == 0 or has_any(record.state, SETTLED):
        quarantine_or_reuse(heap, index)
        return
    record.state |= AWAITED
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
        record_at(index).state &= ~AWAITED
        quarantine_or_reuse(heap, index)


@builtin
def block_at(chunk: Chunk, address: int) -> int:
    """The record of the block, live or freed, whose slot holds this address of the chunk; or 0."""
    span = spans.span_at(load32(spans.page_entry(chunk, address)))
    offset = address - span.start
    if span.slot_bytes == 0 or span.chunk != address_of(chunk) or offset < 0 or offset >= span.nbytes:
        return 0
    slot = offset // span.slot_bytes
    if slot >= SLAB_SLOTS or not has_bit(span.all_slots & ~span.vacant_slots, slot):
        return 0
    return span.records[slot]


@builtin
def list_blocks(heap: Heap, chunk: Chunk, damaged_only: int, found: IntList) -> None:
    address = chunk.start
    while chunk.added and address < chunk.start + chunk.nbytes:
        span = spans.span_at(load32(spans.page_entry(chunk, address)))
        address += span.nbytes
        slots = span.all_slots & ~span.vacant_slots if span.slot_bytes != 0 else 0
        while slots != 0:
            index = span.records[lowest_bit(slots)]
            slots &= slots - 1
            if not damaged_only or first_damage(heap, index) != 0:
                append_int(found, index)


@kernel
def forget_slots(span: Span, live: Object, exposed: Object) -> None:
    slots = span.all_slots & ~span.vacant_slots
    while slots != 0:
        index = span.records[lowest_bit(slots)]
        slots &= slots - 1
        record = record_at(index)
        is_live = (record.state & KIND_MASK) == BLOCK
        if is_live and not has_any(record.state, AUTOMATIC_BLOCK):
            address = c.PyLong_FromLongLong(record.address)
            c.PySet_Add(live, address)
            if has_any(record.state, ADDRESS_READ):
                c.PySet_Add(exposed, address)
            c.Py_DecRef(address)
        if is_live:
            set_handle(index, bindings().none)
            if has_any(record.state, TRACED) and is_tracing():
                c.PyTraceMalloc_Untrack(BLOCK_DOMAIN, record.address)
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
    address = chunk.start
    while chunk.added and address < chunk.start + chunk.nbytes:
        index = load32(spans.page_entry(chunk, address))
        span = spans.span_at(index)
        address += span.nbytes
        if spans.take_free_span(heap, index) == 0:
            if span.size_class >= 0 and span.vacant_slots != 0:
                spans.unlink_span(slab_head(heap, span.size_class), index)
            forget_slots(span, live, exposed)
            spans.vacate_span(heap, index)
    if chunk.added:
        heap.spare_bytes -= chunk.nbytes * (chunk.occupied == 0)
        lock()
        leave_tree(at(Cache, tables().chunks), chunk.added)
        vacate_region(chunk.added)
        unlock()
        chunk.added = 0
    return 1
