"""Sums that are worked out when they are asked for, so that no hit pays for them. The GIL is held."""

from leakcheck._spi import BLOCK, KIND_MASK
from mpool._kernels.compiler.decorators import builtin, kernel
from mpool._kernels.core.basics import lock, node_at, record_at, region_at, unlock
from mpool._kernels.core.bits import has_any, kind_of
from mpool._kernels.heap.spans import span_at
from mpool._native import layout
from mpool._native.layout import Cache, Chunk, RegionIndex, Sums


@kernel
def add_subtree(root: RegionIndex, sums: Sums) -> None:
    while root != 0:
        region = region_at(root)
        if not has_any(region.state, layout.HOLDERS):
            sums.idle += region.end - region.start
        elif kind_of(region.state) != layout.CHUNK:
            sums.held += region.end - region.start
        add_subtree(node_at(root).left, sums)
        root = node_at(root).right


@builtin
def add_regions(cache: Cache, sums: Sums) -> None:
    lock()
    add_subtree(cache.root, sums)
    unlock()


@builtin
def add_blocks(chunk: Chunk, sums: Sums) -> None:
    index = chunk.first_span
    while index != 0:
        span = span_at(index)
        index, record = span.after, record_at(span.record)
        if span.record == 0:
            continue
        if (record.state & (KIND_MASK | layout.AUTOMATIC_BLOCK)) == BLOCK:
            sums.held += record.nbytes
        elif not has_any(record.state, layout.QUARANTINED | layout.AWAITED):
            sums.viewed += record.nbytes
