"""Slots of the region table, and their place in a tree. Caches, watches, doubts and chunks each have a tree. The
lock is held."""

from mpool._kernels.compiler.assertions import CHECKED, require
from mpool._kernels.compiler.decorators import inlined, kernel
from mpool._kernels.compiler.intrinsics import load, store, store_release, tables
from mpool._kernels.core.basics import node_at, note_at, owner_link, region_at, require_lock
from mpool._kernels.core.bits import has_any
from mpool._kernels.core.roots import begin_tree_change, end_tree_change
from mpool._kernels.core.tree import check_tree, next_overlap, tree_insert, tree_remove
from mpool._native import layout
from mpool._native.layout import TABLE_FULL, Cache, RegionIndex, RegionNote


@inlined
def next_generation(state: int) -> int:
    return (
        ((state >> layout.REGION_GENERATION_SHIFT) + 1) & layout.REGION_GENERATION_BITS
    ) << layout.REGION_GENERATION_SHIFT


@kernel
def insert_region(cache: Cache, start: int, end: int, state: int) -> RegionIndex:
    """Returns its index, or TABLE_FULL."""
    require_lock()
    require(start < end, "a region has at least one byte")
    process = tables()
    index = process.first_vacant_region
    if index != 0:
        process.first_vacant_region = region_at(index).next
    elif process.regions_used < process.region_limit:
        index = RegionIndex(process.regions_used)
        process.regions_used += 1
    else:
        return TABLE_FULL
    region = region_at(index)
    require(region.cache == 0 and not has_any(region.state, layout.HOLDERS), "a vacant slot has no holder")
    region.start = start
    region.end = end
    region.cache = cache.number
    region.covering = 0
    store_release(region.address_of_state, region.state | state)
    node_at(index).left = 0
    node_at(index).right = 0
    begin_tree_change(cache)
    end_tree_change(cache, tree_insert(cache.root, index))
    cache.regions += 1
    cache.nbytes += end - start
    if CHECKED:
        check_tree(cache)
    return index


@kernel
def leave_tree(cache: Cache, index: RegionIndex) -> None:
    region = region_at(index)
    require_lock()
    require(region.cache == cache.number, "a region leaves only the tree that it is in")
    begin_tree_change(cache)
    end_tree_change(cache, tree_remove(cache.root, index))
    cache.regions -= 1
    cache.nbytes -= region.end - region.start
    region.cache = 0
    if CHECKED:
        check_tree(cache)


@inlined
def keeps_objects(note: RegionNote) -> bool:
    return (int(note.released) | int(note.loan) | int(note.error) | int(note.file)) != 0


@kernel
def vacate_region(index: RegionIndex) -> None:
    region = region_at(index)
    require_lock()
    require(
        region.cache == 0 and not has_any(region.state, layout.LISTED),
        "a vacant slot is in no tree and no list",
    )
    if (
        load(owner_link(index)) != layout.RAW
    ):  # Asked first, so that raw ranges never commit a page of that table.
        store(owner_link(index), layout.RAW)
    note = note_at(index)
    require(not keeps_objects(note), "a vacant slot keeps no object")
    if (note.surcharge | note.reason | note.failures) != 0:
        note.surcharge = note.reason = note.failure = note.failures = 0
    store_release(region.address_of_state, next_generation(region.state))
    region.next = tables().first_vacant_region
    tables().first_vacant_region = index


@kernel
def cut_out(tree: Cache, start: int, end: int) -> bool:
    """Takes a range out of a tree of plain ranges, and keeps what lies on either side. Returns whether it split one."""
    has_split = False
    index = next_overlap(tree.root, start, end, 0)
    while index != 0:
        region = region_at(index)
        low, high, belief = region.start, region.end, region.state & layout.VALID
        leave_tree(tree, index)
        vacate_region(index)
        if low < start:
            insert_region(tree, low, start, belief)
        if high > end:
            insert_region(tree, end, high, belief)
        has_split |= low < start and high > end
        index = next_overlap(tree.root, start, end, 0)
    return has_split
