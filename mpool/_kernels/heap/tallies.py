"""How much each call site has in a heap, kept as blocks come and go, so that a refusal need not look at them.

A site has a few places to choose from in a small table. A block whose site finds them all taken goes uncounted.
"""

from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, item
from mpool._kernels.core.basics import record_at
from mpool._kernels.core.bits import has_any
from mpool._native.layout import SITE_TALLIES, TALLIED, Heap, Tally

PLACES = 4


@inlined
def tally_at(heap: Heap, position: int) -> Tally:
    return item(Tally, heap.address_of_tallies, position & (SITE_TALLIES - 1))


@inlined
def find_tally(heap: Heap, site: int) -> int:
    """The address of the site's tally, else of a vacant one, else 0."""
    vacant = 0
    first = (site * 0x2545F4914F6CDD1D) >> 48
    for position in range(first, first + PLACES):
        tally = tally_at(heap, position)
        if tally.site == site:
            return address_of(tally)
        if vacant == 0 and tally.blocks == 0:
            vacant = address_of(tally)
    return vacant


@kernel
def add_to_tally(heap: Heap, index: int) -> None:
    record = record_at(index)
    tally = at(Tally, find_tally(heap, record.site))
    if address_of(tally) == 0:
        heap.untallied += 1
        return
    record.state |= TALLIED
    tally.site = record.site
    tally.nbytes += record.nbytes
    tally.blocks += 1


@kernel
def take_from_tally(heap: Heap, index: int) -> None:
    record = record_at(index)
    if not has_any(record.state, TALLIED):
        heap.untallied -= 1
        return
    tally = at(Tally, find_tally(heap, record.site))
    require(address_of(tally) != 0 and tally.blocks > 0, "a tallied block's site has a tally")
    tally.nbytes -= record.nbytes
    tally.blocks -= 1


@builtin
def largest_tally(heap: Heap) -> int:
    """The position of the tally with the most bytes."""
    largest = 0
    for position in range(SITE_TALLIES):
        if tally_at(heap, position).nbytes > tally_at(heap, largest).nbytes:
            largest = position
    return largest
