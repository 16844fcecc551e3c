"""Pages that a heap's own chunk has lost, because the program discarded, replaced or invalidated them.

Whoever sees that may lack the GIL, so it only marks the pages. The chunk is stale from then on, and gets no new block.
So the blocks that Python later finds on those pages are the ones that were live at the time.
"""

from mpool._kernels.compiler.decorators import inlined, kernel
from mpool._kernels.compiler.intrinsics import at, load32, store32, tables
from mpool._kernels.core.basics import region_at
from mpool._kernels.core.tree import next_overlap
from mpool._native.layout import DAMAGED, PAGE, UNREPORTED, Cache, Chunk


@inlined
def mark_of(chunk: Chunk, address: int) -> int:
    return chunk.lost_pages + 4 * (address // PAGE - chunk.start // PAGE)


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
