"""Finding registrations by address, and their totals by call site. The lock is held, except in builtins.

Most registrations are released before anybody asks, and a hit must stay cheap. So a new record only flags its run of
slots, and the next question takes the flagged runs into the index. The index is an interval tree like a cache's, whose
nodes lie past the last region, one for each slot of the ledger.
"""

from leakcheck._spi import KIND_MASK, REGISTRATION
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, load32, store32, tables
from mpool._kernels.core.basics import (
    lock,
    node_at,
    record_at,
    records_header,
    region_at,
    require_lock,
    unlock,
)
from mpool._kernels.core.tallies import add_to_tally, take_from_tally
from mpool._kernels.core.tree import next_overlap, tree_insert, tree_remove
from mpool._native.layout import HOLDER_RUN, INDEXED, Cache, RegionIndex


@inlined
def flag_new_holder(index: int) -> None:
    """The flagged runs are a list. Each link is the next one's number plus 2, or 1 at the end, and 0 if not flagged."""
    link = tables().flagged_runs + 4 * (index // HOLDER_RUN)
    if load32(link) == 0:
        store32(link, tables().first_flagged_run + 1)
        tables().first_flagged_run = index // HOLDER_RUN + 1


@kernel
def count_holder(index: int, sign: int) -> None:
    """Adds a registration to its cache's totals, or with -1 takes it off. A closed cache's are not kept up."""
    record = record_at(index)
    cache = at(Cache, tables().first_cache)
    while address_of(cache) != 0 and cache.number != record.next:
        cache = at(Cache, cache.next_cache)
    if address_of(cache) != 0:
        cache.holders += sign
        cache.holder_bytes += sign * record.nbytes
        if sign > 0:
            cache.untallied += add_to_tally(cache.tallies, index)
        else:
            cache.untallied -= take_from_tally(cache.tallies, index)


@inlined
def node_for(index: int) -> RegionIndex:
    return RegionIndex(tables().region_limit + index)


@kernel
def index_holder(index: int) -> None:
    record, node = record_at(index), node_for(index)
    region_at(node).start = record.address
    region_at(node).end = record.address + record.nbytes
    node_at(node).left = 0
    node_at(node).right = 0
    tables().holders_root = tree_insert(tables().holders_root, node)
    record.state |= INDEXED
    count_holder(index, 1)


@kernel
def unindex_holder(index: int) -> None:
    tables().holders_root = tree_remove(tables().holders_root, node_for(index))
    record_at(index).state &= ~INDEXED
    count_holder(index, -1)


@kernel
def index_new_holders() -> None:
    require_lock()
    while tables().first_flagged_run != 0:
        run = tables().first_flagged_run - 1
        tables().first_flagged_run = load32(tables().flagged_runs + 4 * run) - 1
        store32(tables().flagged_runs + 4 * run, 0)
        for index in range(run * HOLDER_RUN, min((run + 1) * HOLDER_RUN, records_header().used)):
            if (record_at(index).state & (KIND_MASK | INDEXED)) == REGISTRATION:
                index_holder(index)


@builtin
def update_holder_totals() -> None:
    lock()
    index_new_holders()
    unlock()


@kernel
def next_holder(cache_number: int, start: int, end: int, after: int) -> int:
    """The cache's next registration that has bytes in the range. `after` is 0, or one that is still held."""
    index_new_holders()
    first = tables().region_limit
    node = next_overlap(tables().holders_root, start, end, node_for(after) if after != 0 else 0)
    while node != 0 and record_at(int(node) - first).next != cache_number:
        node = next_overlap(tables().holders_root, start, end, node)
    return int(node) - first if node != 0 else 0
