"""Where a block goes: the best fit among a heap's free spans. The GIL is held."""

from leakcheck._spi import I64, Struct, c_struct
from mpool._kernels.compiler.decorators import builtin, inlined, kernel, outlined
from mpool._kernels.compiler.intrinsics import at, load, scratch
from mpool._kernels.core.basics import record_at
from mpool._kernels.core.bits import align_down, align_up
from mpool._kernels.heap.spans import bin_number, is_free, next_filled_bin, span_at
from mpool._native import layout
from mpool._native.layout import Chunk, Heap

CANDIDATES = 32  # How far one bin is searched, unless the heap would otherwise have no room.
NOWHERE = -1


@c_struct
class Fit(Struct):
    """What a block asks of its span."""

    front: I64  # How far into the span the block begins.
    nbytes: I64  # What it takes if it can.
    least: I64  # What it must have. That is less only at the ragged end of the caller's memory.
    alignment: I64
    start: I64  # Where `best_fit` has put it.


@inlined
def measure_block(heap: Heap, nbytes: int, alignment: int, red_zone: int, fit: Fit) -> None:
    """In a heap's own chunks a large block has whole pages. Rounding up to the alignment leaves no useless gaps."""
    grain = min(alignment, layout.PAGE)
    fit.front = align_up(red_zone, grain)
    needed = fit.front + nbytes + red_zone
    if needed > layout.LARGEST_SMALL_BLOCK and not heap.is_borrowed:
        grain = layout.PAGE
    fit.nbytes, fit.alignment = align_up(needed, grain), max(alignment, grain)
    fit.least = needed if heap.is_borrowed else fit.nbytes


@builtin
def span_bytes_for(heap: Heap, nbytes: int, alignment: int, red_zone: int) -> int:
    fit = scratch(Fit)
    measure_block(heap, nbytes, alignment, red_zone, fit)
    return fit.nbytes


@kernel
def cut_after(chunk: Chunk, address: int) -> int:
    low, high = 0, chunk.cut_count
    while low < high:
        middle = (low + high) >> 1
        if load(chunk.cuts + 8 * middle) <= address:
            low = middle + 1
        else:
            high = middle
    return load(chunk.cuts + 8 * low) if low < chunk.cut_count else layout.EVERYTHING


@inlined
def place(chunk: Chunk, low: int, high: int, fit: Fit) -> int:
    """The first address in a free range at which the block's span may start, or NOWHERE."""
    skew = align_down(fit.front, layout.PAGE) - chunk.origin
    while True:
        start = align_up(low + skew, fit.alignment) - skew
        if start + fit.least > high or chunk.is_stale:
            return NOWHERE
        if chunk.cut_count == 0 or fit.least > chunk.widest:
            return start
        low = cut_after(chunk, start)
        if start + fit.least <= low:
            return start


@inlined
def search_bins(heap: Heap, fit: Fit, most_misfits: int) -> int:
    """Returns a span; or 0 if there is none; or NOWHERE if it found none, but passed some by."""
    best, number = 0, next_filled_bin(heap, bin_number(fit.least))
    while number < layout.SPAN_BINS:
        index, seen, best_bytes = heap.bins[number], 0, layout.EVERYTHING
        while index != 0 and best_bytes > fit.nbytes and seen < (CANDIDATES if best > 0 else most_misfits):
            span = span_at(index)
            if span.nbytes < best_bytes:
                start = place(at(Chunk, span.chunk), span.start, span.start + span.nbytes, fit)
                if start != NOWHERE:
                    best, best_bytes, fit.start = index, span.nbytes, start
            index = span.next
            seen += 1
        if best > 0:
            break
        if index != 0:
            best = NOWHERE
        number = next_filled_bin(heap, number + 1)
    return best


@outlined
def search_all(heap: Heap, fit: Fit) -> int:
    index, most_misfits = NOWHERE, CANDIDATES
    while index == NOWHERE:
        index, most_misfits = search_bins(heap, fit, most_misfits), layout.EVERYTHING
    return index


@inlined
def best_fit(heap: Heap, fit: Fit) -> int:
    """A free span that suits, or 0. In a full heap that is mostly the one freed last, so it is tried first."""
    index = heap.bins[bin_number(fit.nbytes)]
    span = span_at(index)
    if index != 0 and span.nbytes == fit.nbytes:
        fit.start = place(at(Chunk, span.chunk), span.start, span.start + span.nbytes, fit)
        if fit.start != NOWHERE:
            return index
    return search_all(heap, fit)


@inlined
def counts_as_room(heap: Heap, index: int) -> bool:
    """A heap that cannot grow takes back the blocks that are on their way, before it refuses."""
    return is_free(index) or (index != 0 and heap.is_borrowed != 0 and span_at(index).is_returning != 0)


@kernel
def largest_from(heap: Heap, index: int, best: int) -> int:
    """The largest block that fits in the run of room which begins with this span, or `best` if that is more."""
    span, fit = span_at(index), scratch(Fit)
    if counts_as_room(heap, span.before):
        return best
    low = span.start
    while counts_as_room(heap, span.after):
        span = span_at(span.after)
    high = span.start + span.nbytes
    # All of it is tried first, since that may lie across a cut where less may not.
    nbytes = most = high - low
    while best < most:
        measure_block(heap, nbytes, layout.MIN_ALIGNMENT, heap.margin if nbytes <= heap.largest else 0, fit)
        if place(at(Chunk, span.chunk), low, high, fit) != NOWHERE:
            best = nbytes
        else:
            most = nbytes - 1
        nbytes = (best + most + 1) >> 1
    return best


@kernel
def largest_around(heap: Heap, record: int, best: int) -> int:
    """The same for the runs that a list of returning blocks lie in."""
    while record != 0:
        index = record_at(record).link
        best = largest_from(heap, span_at(index).before if is_free(span_at(index).before) else index, best)
        record = record_at(record).next
    return best


@builtin
def largest_fit(heap: Heap) -> int:
    """The largest block that needs no new chunk. It changes nothing."""
    best, number = 0, layout.SPAN_BINS - 1
    while heap.open and number >= bin_number(best):
        index = heap.bins[number]
        while index != 0:
            best = largest_from(heap, index, best)
            index = span_at(index).next
        number -= 1
    if heap.open and heap.is_borrowed:
        best = largest_around(heap, heap.cooling_head, largest_around(heap, heap.quarantine_head, best))
    return best
