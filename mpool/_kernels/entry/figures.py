"""Sums that are worked out when they are asked for, so that no hit pays for them. The GIL is held."""

from leakcheck._spi import BLOCK, KIND_MASK
from mpool._kernels.compiler.decorators import builtin, kernel
from mpool._kernels.compiler.intrinsics import load32, lowest_bit
from mpool._kernels.core.basics import lock, node_at, record_at, region_at, unlock
from mpool._kernels.core.bits import has_any, kind_of
from mpool._kernels.heap.spans import page_entry, span_at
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
    address = chunk.start
    while chunk.added and address < chunk.start + chunk.nbytes:
        span = span_at(load32(page_entry(chunk, address)))
        address += span.nbytes
        slots = span.all_slots & ~span.vacant_slots if span.slot_bytes != 0 else 0
        while slots != 0:
            record = record_at(span.records[lowest_bit(slots)])
            slots &= slots - 1
            if (record.state & (KIND_MASK | layout.AUTOMATIC_BLOCK)) == BLOCK:
                sums.held += record.nbytes
            elif not has_any(record.state, layout.QUARANTINED | layout.AWAITED):
                sums.viewed += record.nbytes
