"""How much each call site has in a heap or a cache, kept as records come and go, so that a refusal need not look at
them.

A site has a few places to choose from in a small table. A record whose site finds them all taken goes uncounted.
"""

from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import builtin, inlined
from mpool._kernels.compiler.intrinsics import address_of, at, item
from mpool._kernels.core.basics import record_at
from mpool._kernels.core.bits import has_any
from mpool._native.layout import SITE_TALLIES, TALLIED, Tally

PLACES = 4


@inlined
def tally_at(tallies: int, position: int) -> Tally:
    return item(Tally, tallies, position & (SITE_TALLIES - 1))


@inlined
def find_tally(tallies: int, site: int) -> int:
    """The address of the site's tally, else of a vacant one, else 0."""
    vacant = 0
    first = (site * 0x2545F4914F6CDD1D) >> 48
    for position in range(first, first + PLACES):
        tally = tally_at(tallies, position)
        if tally.site == site:
            return address_of(tally)
        if vacant == 0 and tally.blocks == 0:
            vacant = address_of(tally)
    return vacant


@inlined
def add_to_tally(tallies: int, index: int) -> bool:
    """Returns whether the record goes uncounted."""
    record = record_at(index)
    tally = at(Tally, find_tally(tallies, record.site))
    if address_of(tally) == 0:
        return True
    record.state |= TALLIED
    tally.site = record.site
    tally.nbytes += record.nbytes
    tally.blocks += 1
    return False


@inlined
def take_from_tally(tallies: int, index: int) -> bool:
    """Returns whether the record was uncounted."""
    record = record_at(index)
    if not has_any(record.state, TALLIED):
        return True
    tally = at(Tally, find_tally(tallies, record.site))
    require(address_of(tally) != 0 and tally.blocks > 0, "a tallied record's site has a tally")
    tally.nbytes -= record.nbytes
    tally.blocks -= 1
    return False


@builtin
def largest_tally(tallies: int) -> int:
    """The position of the tally with the most bytes."""
    largest = 0
    for position in range(SITE_TALLIES):
        if tally_at(tallies, position).nbytes > tally_at(tallies, largest).nbytes:
            largest = position
    return largest
