"""Runs of pages within a heap's chunks: best fit from size bins, and coalescing. The GIL is held."""

from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import (
    address_of,
    at,
    bindings,
    highest_bit,
    item,
    load,
    load32,
    store,
    store32,
    tables,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import lock, new_reference, region_at, unlock
from mpool._kernels.core.bits import align_up
from mpool._kernels.core.slots import insert_region
from mpool._kernels.core.tree import next_overlap
from mpool._native.layout import PAGE, AnyObject, Cache, Chunk, Heap, Object, Span

CANDIDATES = 32  # How far one bin is searched for a better fit.


@inlined
def span_at(index: int) -> Span:
    return item(Span, tables().spans, index)


@inlined
def page_entry(chunk: Chunk, address: int) -> int:
    return chunk.page_map + 4 * ((address - chunk.start) // PAGE)


@inlined
def bin_number(nbytes: int) -> int:
    """Eight bins to each doubling."""
    pages = nbytes // PAGE
    shift = max(highest_bit(pages) - 3, 0)
    return 8 * shift + (pages >> shift)


@kernel
def push_span(head: int, index: int) -> None:
    """`head` is the address of a list's first index."""
    first = load32(head)
    span_at(index).previous = 0
    span_at(index).next = first
    span_at(first).previous = index
    store32(head, index)


@kernel
def unlink_span(head: int, index: int) -> None:
    span = span_at(index)
    before = span_at(span.previous).next if span.previous != 0 else load32(head)
    require(before == index, "a span leaves only the list that it is in")
    span_at(span.next).previous = span.previous
    if span.previous != 0:
        span_at(span.previous).next = span.next
    else:
        store32(head, span.next)


@inlined
def bin_head(heap: Heap, nbytes: int) -> int:
    return int(heap.address_of_bins) + 4 * bin_number(nbytes)


@inlined
def spans_available() -> bool:
    """Carving takes at most two more."""
    return tables().spans_used + 2 <= tables().span_limit or span_at(tables().first_vacant_span).next != 0


@kernel
def new_span(heap: Heap, chunk: Chunk, start: int, nbytes: int) -> int:
    index = tables().first_vacant_span
    if index != 0:
        tables().first_vacant_span = span_at(index).next
    else:
        index = tables().spans_used
        tables().spans_used = index + 1
    span = span_at(index)
    span.start = start
    span.nbytes = nbytes
    span.chunk = address_of(chunk)
    span.slot_bytes = 0
    heap.spans += 1
    return index


@kernel
def vacate_span(heap: Heap, index: int) -> None:
    span_at(index).slot_bytes = 0
    span_at(index).next = tables().first_vacant_span
    tables().first_vacant_span = index
    heap.spans -= 1


@kernel
def add_free_span(heap: Heap, chunk: Chunk, start: int, nbytes: int) -> None:
    if nbytes > 0:
        index = new_span(heap, chunk, start, nbytes)
        store32(page_entry(chunk, start), index)
        store32(page_entry(chunk, start + nbytes - 1), index)
        push_span(bin_head(heap, nbytes), index)
        heap.top_bin = max(heap.top_bin, bin_number(nbytes))


@kernel
def take_free_span(heap: Heap, index: int) -> int:
    """Removes the span if it is free, and returns its size."""
    span = span_at(index)
    if span.slot_bytes != 0:
        return 0
    unlink_span(bin_head(heap, span.nbytes), index)
    vacate_span(heap, index)
    return span.nbytes


@kernel
def best_fit(heap: Heap, nbytes: int, alignment: int, skew: int) -> int:
    for number in range(bin_number(nbytes), heap.top_bin + 1):
        best = 0
        index = load32(int(heap.address_of_bins) + 4 * number)
        seen = 0
        while index != 0 and (seen < CANDIDATES or best == 0):
            span = span_at(index)
            fits = align_up(span.start + skew, alignment) - skew + nbytes <= span.start + span.nbytes
            if fits and (best == 0 or span.nbytes < span_at(best).nbytes):
                best = index
            index = span.next
            seen += 1
        if best != 0:
            return best
    while heap.top_bin > 0 and heap.bins[heap.top_bin] == 0:  # So that a full heap says no at once.
        heap.top_bin -= 1
    return 0


@kernel
def carve(heap: Heap, nbytes: int, alignment: int, skew: int) -> int:
    """A span of `nbytes` whose start plus `skew` is aligned, or 0."""
    free = best_fit(heap, nbytes, alignment, skew)
    if free == 0:
        return 0
    chunk = at(Chunk, span_at(free).chunk)
    low = span_at(free).start
    high = low + take_free_span(heap, free)
    start = align_up(low + skew, alignment) - skew
    index = new_span(heap, chunk, start, nbytes)
    span_at(index).slot_bytes = nbytes
    for entry in range(page_entry(chunk, start), page_entry(chunk, start + nbytes), 4):
        store32(entry, index)
    add_free_span(heap, chunk, low, start - low)
    add_free_span(heap, chunk, start + nbytes, high - start - nbytes)
    return index


@kernel
def give_back_span(heap: Heap, index: int) -> None:
    span = span_at(index)
    chunk = at(Chunk, span.chunk)
    start = span.start
    end = start + span.nbytes
    if start > chunk.start:
        start -= take_free_span(heap, load32(page_entry(chunk, start - 1)))
    if end < chunk.start + chunk.nbytes:
        end += take_free_span(heap, load32(page_entry(chunk, end)))
    vacate_span(heap, index)
    add_free_span(heap, chunk, start, end - start)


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
    unlock()
    if not chunk.added:
        return 0
    region_at(chunk.added).key_local = address_of(chunk)
    add_free_span(heap, chunk, chunk.start, chunk.nbytes)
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
