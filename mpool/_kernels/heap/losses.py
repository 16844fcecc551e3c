"""Pages that a heap's own chunk has lost, because the program discarded, replaced or invalidated them.

Whoever sees that may lack the GIL, so it only marks the pages. The chunk is stale from then on, and gets no new block.
So the blocks that Python later finds on those pages are the ones that were live at the time.
"""

from leakcheck._spi import BLOCK, KIND_MASK
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import at, load32, store32, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import append_int, lock, record_at, region_at, unlock
from mpool._kernels.core.bits import has_any
from mpool._kernels.core.tree import next_overlap
from mpool._kernels.heap.spans import page_number, span_at
from mpool._native.layout import DAMAGED, PAGE, UNREPORTED, Cache, Chunk, IntList


@inlined
def mark_of(chunk: Chunk, address: int) -> int:
    return chunk.lost_pages + 4 * page_number(chunk, address)


@kernel
def mark_lost_pages(start: int, end: int, is_unmapped: bool) -> None:
    """The lock is held. A page's mark is the flags that its blocks are to get."""
    root, flags = at(Cache, tables().chunks).root, DAMAGED | (UNREPORTED * is_unmapped)
    index = next_overlap(root, start, end, 0)
    while index != 0:
        chunk = at(Chunk, region_at(index).key_local)
        if chunk.owner != 0:
            last = mark_of(chunk, min(end, chunk.start + chunk.nbytes) - 1)
            for mark in range(mark_of(chunk, max(start, chunk.start)), last + 1, 4):
                store32(mark, load32(mark) | flags)
            tables().stale_chunks += not chunk.is_stale
            chunk.is_stale = chunk.has_marks = 1
            chunk.losses += 1
        index = next_overlap(root, start, end, index)


@kernel
def touches_a_stale_chunk(start: int, end: int) -> bool:
    """The lock is held."""
    root = at(Cache, tables().chunks).root
    index = next_overlap(root, start, end, 0) if tables().stale_chunks != 0 else 0
    while index != 0 and not at(Chunk, region_at(index).key_local).is_stale:
        index = next_overlap(root, start, end, index)
    return index != 0


@builtin
def take_losses(chunk: Chunk, found: IntList) -> None:
    """Flags the live blocks on marked pages. Appends the address, size and site of each that is to be reported."""
    lock()
    index = chunk.first_span
    while index != 0:
        index, record = span_at(index).after, record_at(span_at(index).record)
        if (record.state & KIND_MASK) == BLOCK:
            last = mark_of(chunk, record.address + record.nbytes - 1)
            for mark in range(mark_of(chunk, record.address), last + 1, 4):
                record.state |= load32(mark)
    c.memset(chunk.lost_pages, 0, 4 * (chunk.nbytes // PAGE))
    chunk.has_marks = 0
    unlock()
    index = chunk.first_span
    while index != 0:
        index, record = span_at(index).after, record_at(span_at(index).record)
        if has_any(record.state, UNREPORTED):
            record.state &= ~UNREPORTED
            append_int(found, record.address)
            append_int(found, record.nbytes)
            append_int(found, record.site)


@builtin
def end_staleness(chunk: Chunk, losses: int) -> None:
    """Its regions were all found fresh when its count of losses was this."""
    lock()
    if chunk.is_stale and chunk.losses == losses:
        chunk.is_stale = 0
        tables().stale_chunks -= 1
    unlock()
