"""Finding the blocks that lay on the pages which `core.lost_pages` has marked."""

from leakcheck._spi import BLOCK, KIND_MASK
from mpool._kernels.compiler.decorators import builtin
from mpool._kernels.compiler.intrinsics import load32, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import append_int, lock, record_at, unlock
from mpool._kernels.core.bits import has_any
from mpool._kernels.core.lost_pages import mark_of
from mpool._kernels.heap.spans import span_at
from mpool._native.layout import PAGE, UNREPORTED, Chunk, IntList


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
