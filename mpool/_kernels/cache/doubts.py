"""The tree of the ranges that may be shared or file-backed. The lock is held, except in builtins and `report_doubt`.

Another process can take such pages away, so hooks alone do not vouch for them. Asking Linux at every miss would be
slow. So the hooks report each mapping that may be of that sort, and Python asks only about a range that is in doubt.
"""

from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import (
    at,
    atomic_add,
    atomic_load,
    compare_exchange,
    item,
    store_release,
    tables,
)
from mpool._kernels.core.basics import lock, region_at, unlock
from mpool._kernels.core.slots import cut_out, insert_region
from mpool._kernels.core.tree import next_overlap
from mpool._native.layout import DOUBT_SLOTS, HOST_LIMIT, Cache, Extent

MOST_DOUBTS = 1 << 16  # Unmapping removes none, so beyond this many the tree starts afresh.


@inlined
def doubts() -> Cache:
    return at(Cache, tables().doubts)


@inlined
def has_room_for_doubts() -> bool:
    return tables().regions_used + 2 <= tables().region_limit


@builtin
def doubt_everything() -> None:
    atomic_add(tables().address_of_doubts_lost, 1)


@kernel
def report_doubt(start: int, end: int) -> None:
    """Leaves the range in a slot, for the next miss to take. A slot is vacant while its end is 0."""
    process = tables()
    turn = atomic_add(process.address_of_doubts_reported, 1)
    report = item(Extent, process.address_of_doubt_reports, turn % DOUBT_SLOTS)
    if compare_exchange(report.address_of_end, 0, -1):
        # Counted first. If it were taken before that, the count could read 0 while another report waits.
        atomic_add(process.address_of_doubts_waiting, 1)
        report.start = start
        store_release(report.address_of_end, end)
    else:
        doubt_everything()


@kernel
def add_doubt(start: int, end: int) -> None:
    tables().doubts_added += 1
    if has_room_for_doubts():
        cut_out(doubts(), start, end)
        insert_region(doubts(), start, end, 0)
    else:
        doubt_everything()


@kernel
def take_doubt_reports() -> None:
    process = tables()
    for slot in range(DOUBT_SLOTS):
        report = item(Extent, process.address_of_doubt_reports, slot)
        end = atomic_load(report.address_of_end)
        if end > 0:
            add_doubt(report.start, end)
            store_release(report.address_of_end, 0)
            atomic_add(process.address_of_doubts_waiting, -1)
    lost = atomic_load(process.address_of_doubts_lost)
    if lost != 0 or doubts().regions > MOST_DOUBTS:
        atomic_add(process.address_of_doubts_lost, -lost)
        add_doubt(0, HOST_LIMIT)


@kernel
def is_in_doubt(start: int, end: int) -> bool:
    process = tables()
    if atomic_load(process.address_of_doubts_waiting) != 0 or process.doubts_lost != 0:
        take_doubt_reports()
    return atomic_load(process.address_of_doubts_lost) != 0 or next_overlap(doubts().root, start, end, 0) != 0


@builtin
def find_doubts(start: int, end: int, bounds: Extent) -> int:
    """If the range is in doubt, returns a stamp for `clear_doubt`. `bounds` gets the extent of the doubts there."""
    lock()
    stamp = is_in_doubt(start, end) * (tables().doubts_added + 1)
    bounds.start, bounds.end = start, end
    index = next_overlap(doubts().root, start, end, 0)
    while index != 0:
        bounds.start, bounds.end = min(bounds.start, region_at(index).start), max(end, region_at(index).end)
        index = next_overlap(doubts().root, start, end, index)
    unlock()
    return stamp


@builtin
def clear_doubt(start: int, end: int, stamp: int) -> None:
    """Linux says that this range is private or unmapped. If a doubt has been added since, that may be out of date."""
    lock()
    if stamp == tables().doubts_added + 1 and has_room_for_doubts():
        cut_out(doubts(), start, end)
    unlock()
