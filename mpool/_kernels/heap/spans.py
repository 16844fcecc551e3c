"""Spans, the runs of bytes within a heap's chunks: splitting them, merging them, and the bins of the free ones.

The GIL is held.
"""

from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import builtin, inlined
from mpool._kernels.compiler.intrinsics import (
    address_of,
    at,
    bindings,
    highest_bit,
    item,
    load,
    load32,
    lowest_bit,
    store,
    store32,
    tables,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import lock, new_reference, record_at, region_at, unlock
from mpool._kernels.core.slots import insert_region
from mpool._kernels.core.tree import next_overlap
from mpool._native.layout import MIN_ALIGNMENT, PAGE, SPAN_BINS, AnyObject, Cache, Chunk, Heap, Object, Span

PAGE_SHIFT, GRAIN_SHIFT = PAGE.bit_length() - 1, MIN_ALIGNMENT.bit_length() - 1


@inlined
def span_at(index: int) -> Span:
    return item(Span, tables().spans, index)


@inlined
def span_of_record(index: int) -> Span:
    return span_at(record_at(index).link)


@inlined
def chunk_of_record(index: int) -> Chunk:
    return at(Chunk, span_of_record(index).chunk)


@inlined
def page_number(chunk: Chunk, address: int) -> int:
    return (address >> PAGE_SHIFT) - (chunk.start >> PAGE_SHIFT)


@inlined
def page_entry(chunk: Chunk, address: int) -> int:
    return chunk.page_map + 4 * page_number(chunk, address)


@inlined
def begins_on_page(index: int, chunk: Chunk, page: int) -> bool:
    return span_at(index).chunk == address_of(chunk) and page_number(chunk, span_at(index).start) == page


@inlined
def bin_number(nbytes: int) -> int:
    """Eight bins to each doubling."""
    grains = nbytes >> GRAIN_SHIFT
    shift = max(highest_bit(grains | 1) - 3, 0)
    return 8 * shift + (grains >> shift)


@inlined
def next_filled_bin(heap: Heap, number: int) -> int:
    """This one or a later one, or else SPAN_BINS."""
    while number < SPAN_BINS:
        bits = heap.filled_bins[number >> 6] & (-1 << (number & 63))
        if bits != 0:
            return (number & ~63) + lowest_bit(bits)
        number = (number | 63) + 1
    return SPAN_BINS


@inlined
def add_to_bin(heap: Heap, index: int) -> None:
    span = span_at(index)
    number = bin_number(span.nbytes)
    span.record = span.is_returning = span.previous = 0
    span.next = heap.bins[number]
    span_at(span.next).previous = index
    heap.bins[number] = index
    heap.filled_bins[number >> 6] |= 1 << (number & 63)


@inlined
def take_from_bin(heap: Heap, index: int) -> None:
    span = span_at(index)
    number = bin_number(span.nbytes)
    earlier = span_at(span.previous).next if span.previous != 0 else heap.bins[number]
    require(earlier == index, "a span leaves only the bin that it is in")
    span_at(span.next).previous = span.previous
    if span.previous != 0:
        span_at(span.previous).next = span.next
    else:
        heap.bins[number] = span.next
        if span.next == 0:
            heap.filled_bins[number >> 6] &= ~(1 << (number & 63))


@inlined
def spans_available() -> bool:
    """Carving takes at most two more."""
    first = tables().first_vacant_span
    return tables().spans_used + 2 <= tables().span_limit or (first != 0 and span_at(first).next != 0)


@inlined
def new_span(heap: Heap, chunk: int, start: int, nbytes: int) -> int:
    index = tables().first_vacant_span
    if index != 0:
        tables().first_vacant_span = span_at(index).next
    else:
        index = tables().spans_used
        tables().spans_used = index + 1
    span = span_at(index)
    span.start, span.nbytes, span.chunk = start, nbytes, chunk
    span.before = span.after = span.is_returning = 0
    heap.spans += 1
    return index


@inlined
def vacate_span(heap: Heap, index: int) -> None:
    span_at(index).chunk = 0
    span_at(index).next = tables().first_vacant_span
    tables().first_vacant_span = index
    heap.spans -= 1


@inlined
def split(heap: Heap, index: int, address: int) -> int:
    """Returns the upper part. The lower keeps its index, as in a merge, so a chunk's first span never changes."""
    span = span_at(index)
    upper = new_span(heap, span.chunk, address, span.start + span.nbytes - address)
    span.nbytes = address - span.start
    span_at(upper).before, span_at(upper).after = index, span.after
    span_at(span.after).before = upper
    span.after = upper
    store32(page_entry(at(Chunk, span.chunk), address), upper)
    return upper


@inlined
def merge_with_next(heap: Heap, index: int) -> None:
    span = span_at(index)
    upper = span.after
    span.nbytes += span_at(upper).nbytes
    span.after = span_at(upper).after
    span_at(span.after).before = index
    chunk, start = at(Chunk, span.chunk), span_at(upper).start
    is_followed = span.after != 0 and begins_on_page(span.after, chunk, page_number(chunk, start))
    store32(page_entry(chunk, start), span.after if is_followed else index)
    vacate_span(heap, upper)


@inlined
def carve(heap: Heap, index: int, start: int, end: int) -> int:
    """Takes a range out of a free span, as far as that reaches. Returns the range's span."""
    take_from_bin(heap, index)
    if start > span_at(index).start:
        lower, index = index, split(heap, index, start)
        add_to_bin(heap, lower)
    if end < start + span_at(index).nbytes:
        add_to_bin(heap, split(heap, index, end))
    return index


@inlined
def is_free(index: int) -> bool:
    return index != 0 and span_at(index).record == 0


@inlined
def give_back_span(heap: Heap, index: int) -> None:
    before, after = span_at(index).before, span_at(index).after
    if is_free(after):
        take_from_bin(heap, after)
        merge_with_next(heap, index)
    if is_free(before):
        take_from_bin(heap, before)
        merge_with_next(heap, before)
        index = before
    add_to_bin(heap, index)


@builtin
def block_at(chunk: Chunk, address: int) -> int:
    """The record of the block, live or freed, whose span holds this address of the chunk; or 0."""
    page = page_number(chunk, address)
    while page > 0 and not begins_on_page(load32(chunk.page_map + 4 * page), chunk, page):
        page -= 1
    span = span_at(load32(chunk.page_map + 4 * page) if page > 0 else chunk.first_span)
    while address < span.start:
        span = span_at(span.before)
    while address >= span.start + span.nbytes:
        span = span_at(span.after)
    return span.record


@builtin
def open_heap(heap: Heap, arena: Object) -> None:
    """The list keeps the arena alive, whose memory `heap` is."""
    heap.arena = new_reference(arena)
    heap.next_heap = tables().first_heap
    tables().first_heap = address_of(heap)
    heap.open = 1


@builtin
def close_heap(heap: Heap, only_if_empty: int) -> int:
    """Returns whether it is closed now."""
    if heap.open and not (only_if_empty and heap.spans):
        heap.open = 0
        heap.fast_path = 0
        link = tables().address_of_first_heap
        while load(link) != address_of(heap):
            link = at(Heap, load(link)).address_of_next_heap
        store(link, heap.next_heap)
        c.Py_DecRef(heap.arena)  # The caller has a reference too.
    return not heap.open


@builtin
def add_chunk(heap: Heap, chunk: Chunk) -> int:
    if not heap.open or not spans_available():
        return 0
    lock()
    start = chunk.window + chunk.start
    index = insert_region(at(Cache, tables().chunks), start, start + chunk.nbytes, 0)
    chunk.added = index if index > 0 else 0
    if chunk.added:
        region_at(chunk.added).key_local = address_of(chunk)
    unlock()
    if not chunk.added:
        return 0
    chunk.first_span = new_span(heap, address_of(chunk), chunk.start, chunk.nbytes)
    add_to_bin(heap, chunk.first_span)
    heap.spare_bytes += chunk.nbytes
    return 1


@builtin
def chunk_at(address: Object) -> AnyObject:
    """The chunk of an open heap's own that holds this address, or None. Only a holder of the GIL changes their tree."""
    start, root = c.PyLong_AsLongLong(address), at(Cache, tables().chunks).root
    c.PyErr_Clear()  # An integer that is too large reads as -1, which is in no chunk.
    index = next_overlap(root, start, start + 1, 0)
    while index != 0 and at(Chunk, region_at(index).key_local).owner == 0:
        index = next_overlap(root, start, start + 1, index)
    return new_reference(at(Chunk, region_at(index).key_local).owner if index != 0 else bindings().none)
