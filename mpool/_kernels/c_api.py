"""The functions of mpool.h.

The first C holder of a region takes its FIRST_TICKET bit, with one atomic operation and no lock; the ticket
carries the region's generation, which each release advances. Further holders, and all of them while a leak
check runs, get a ledger record, and the ticket carries that record's generation. So a ticket works once.
"""

import errno

from leakcheck._layout import NATIVE
from mpool._kernels import externals as c
from mpool._kernels.basics import book, lock, record_at, region_at, unlock
from mpool._kernels.hits import lock_and_find, raw_range_flags, record_hit, serves
from mpool._kernels.intrinsics import (
    CInt,
    address_of,
    at,
    atomic_add,
    atomic_load,
    bindings,
    builtin,
    call,
    compare_exchange,
    entry_point,
    inlined,
    item,
    kernel,
    load32,
    scratch,
    world,
)
from mpool._kernels.monitor import settle, wake_python
from mpool._kernels.records import (
    end_registration_record,
    is_held,
    ledger_has_room,
    next_holder,
    open_registration_record,
)
from mpool._kernels.regions import (
    drop_hold,
    drop_holds,
    hint_for,
    invalidate_range,
    kind_of,
    last_hold_gone,
    next_generation,
    over_idle_budget,
    try_state,
)
from mpool._kernels.tree import next_overlap
from mpool._native.layout import (
    ACCESS_BITS,
    ADOPTED,
    EVERYTHING,
    FIRST_TICKET,
    FIRST_TICKET_RECORD,
    HIT_COUNTERS,
    HIT_ONLY,
    HOLD_SHIFT,
    HOLDERS,
    HOST_LIMIT,
    INDEX_BITS,
    INDEX_MASK,
    KEY_FORM,
    LISTED,
    MANUAL,
    OBJECT_KEY,
    REFERENCED,
    REGION_GENERATION_SHIFT,
    VALID,
    WATCHED,
    Cache,
    HitCounter,
    MissRequest,
    Object,
    Region,
    RegionOut,
)

# A C ticket is a generation and an index, as a record's ticket is, above these two flags.
TICKET_SHIFT = 2
IN_LEDGER = 1
NO_GIL = 2
KEPT_KINDS = 1 << WATCHED | 1 << MANUAL
BELOW_GENERATION = (1 << REGION_GENERATION_SHIFT) - 1


@inlined
def describe(region: Region, out: RegionOut) -> None:
    if address_of(out) != 0:
        out.base = region.start
        out.nbytes = region.end - region.start
        out.key_local = region.key_local
        out.key_remote = region.key_remote
        out.key_handle = region.key_handle


@inlined
def count_hit(cache: Cache) -> None:
    """Each thread has a counter to itself if it can, so that threads share no cache line."""
    thread = c.pthread_self()
    counter = item(HitCounter, cache.hit_counters, thread * 0x5851F42D4C957F2D >> 58 & HIT_COUNTERS - 1)
    if counter.thread == thread or (
        counter.thread == 0 and compare_exchange(counter.address_of_thread, 0, thread)
    ):
        counter.hits += 1
    else:
        atomic_add(counter.address_of_guest_hits, 1)


@inlined
def first_ticket(state: int, index: int) -> int:
    return state >> REGION_GENERATION_SHIFT << INDEX_BITS | index


@inlined
def take_first_ticket(cache: Cache, index: int, state: int, out: RegionOut) -> int:
    region = region_at(index)
    if (
        (state & FIRST_TICKET != 0)
        | (state & KEY_FORM == OBJECT_KEY)
        | (cache.exact_tickets != 0)
        | (book().num_callers > 1)
    ):
        return 0
    if not try_state(cache, region, state, state | FIRST_TICKET):
        return 0
    describe(region, out)
    count_hit(cache)
    return first_ticket(state, index) << TICKET_SHIFT


@kernel
def acquire_with_lock(cache: Cache, start: int, end: int, flags: int, out: RegionOut) -> int:
    index = lock_and_find(cache, start, end, flags & ACCESS_BITS, cache.kinds)
    state = region_at(index).state
    ticket = 0
    if state & KEY_FORM == OBJECT_KEY:
        ticket = -errno.ENOTSUP
    elif index != 0 and kind_of(state) <= MANUAL:
        ticket = take_first_ticket(cache, index, state, out)
    if ticket == 0:
        ticket = record_hit(cache, index, start, end, NATIVE | raw_range_flags(index), cache.ticket_site)
        if ticket != 0:
            describe(region_at(index), out)
            ticket = ticket << TICKET_SHIFT | IN_LEDGER
    unlock()
    if ticket != 0:
        return ticket
    if not cache.open:
        return -errno.ENODEV
    if flags & HIT_ONLY:
        return -errno.EWOULDBLOCK
    request = scratch(MissRequest)
    request.cache = address_of(cache)
    request.address = start
    request.nbytes = end - start
    request.access = flags & ACCESS_BITS
    request.region = address_of(out)
    request.result = -errno.EINTR
    call(bindings().c_miss, address_of(request))
    return request.result


@inlined
def is_host_range(start: int, nbytes: int) -> bool:
    return (nbytes > 0) & (start >= 0) & (nbytes <= HOST_LIMIT - start)


@entry_point
def c_acquire(cache: Cache, start: int, nbytes: int, flags: CInt, out: RegionOut) -> int:
    if not cache.open:
        return -errno.ENODEV
    if not is_host_range(start, nbytes) or flags & ~(ACCESS_BITS | HIT_ONLY):
        return -errno.EINVAL
    index = load32(hint_for(cache, start))
    region = region_at(index)
    state = atomic_load(region.address_of_state)
    ticket = 0
    if serves(cache, region, state, start, start + nbytes, flags & ACCESS_BITS, cache.kinds & KEPT_KINDS):
        if kind_of(state) == WATCHED:
            settle()  # Whatever this brings to light changes the state, and the ticket is then refused.
        ticket = take_first_ticket(cache, index, state, out)
    if ticket == 0:
        ticket = acquire_with_lock(cache, start, start + nbytes, flags, out)
    return ticket | NO_GIL if flags & HIT_ONLY and ticket > 0 else ticket


@builtin
def record_c_miss(cache: Cache, request: MissRequest, flags: int, holds: Object) -> int:
    """Moves the one hold in the list to a new record. Returns 0 if the ledger must grow first."""
    hold = c.PyLong_AsLongLong(c.PyList_GetItem(holds, 0))
    region = region_at(hold >> HOLD_SHIFT)
    if region.state & KEY_FORM == OBJECT_KEY or not cache.open:
        request.result = -errno.ENOTSUP if cache.open else -errno.ENODEV
        drop_holds(cache, holds, 0, 1)
        return 1
    lock()
    has_room = ledger_has_room()
    if has_room:
        state = NATIVE | flags
        ticket = open_registration_record(
            cache, state, request.address, request.nbytes, cache.ticket_site, hold
        )
        request.result = ticket << TICKET_SHIFT | IN_LEDGER
        describe(region, at(RegionOut, request.region))
    unlock()
    if has_room:
        c.PyList_SetSlice(holds, 0, 1, 0)
    return has_room


@kernel
def end_adopted_record(cache: Cache, ticket: int) -> None:
    index = next_holder(cache.number, 0, EVERYTHING, 0)
    while index != 0:
        if record_at(index).state & FIRST_TICKET_RECORD and record_at(index).link == ticket:
            end_registration_record(index)
            return
        index = next_holder(cache.number, 0, EVERYTHING, index)


@inlined
def holds_first_ticket(cache: Cache, state: int, ticket: int) -> bool:
    index = ticket & INDEX_MASK
    return (
        (state & FIRST_TICKET != 0)
        & (first_ticket(state, index) == ticket)
        & (region_at(index).cache == cache.number)
    )


@kernel
def release_first_ticket(cache: Cache, ticket: int) -> bool:
    """The lock is held."""
    index = ticket & INDEX_MASK
    region = region_at(index)
    while True:
        state = atomic_load(region.address_of_state)
        if not holds_first_ticket(cache, state, ticket):
            return False
        released = state & BELOW_GENERATION & ~(FIRST_TICKET | ADOPTED) | next_generation(state)
        if try_state(cache, region, state, released):
            break
    if state & ADOPTED:
        end_adopted_record(cache, ticket)
    if cache.open and released & HOLDERS == 0:
        last_hold_gone(cache, index, released)
    return True


@kernel
def finish_deferred_work(cache: Cache, may_take_gil: bool) -> None:
    if may_take_gil:
        call(bindings().c_catch_up, address_of(cache))
    else:
        lock()
        cache.pending = 1
        wake_python()
        unlock()


@kernel
def release_with_lock(cache: Cache, c_ticket: int) -> int:
    if cache.book != world().book:  # A forked child's copy: the ledger and the lock are its parent's.
        return -errno.ENODEV
    ticket = c_ticket >> TICKET_SHIFT
    index = ticket & INDEX_MASK
    released = False
    lock()
    last_doomed = cache.doomed.tail
    if c_ticket & IN_LEDGER:
        record = record_at(index)
        released = is_held(ticket) and record.next == cache.number
        released = released and record.state & (NATIVE | FIRST_TICKET_RECORD) == NATIVE
        if released:
            if cache.open:
                drop_hold(cache, record.link)
            end_registration_record(index)
    elif index < world().regions_used:
        released = release_first_ticket(cache, ticket)
        if not released and not cache.open:
            end_adopted_record(cache, ticket)
    made_work = cache.doomed.tail != last_doomed or over_idle_budget(cache)
    unlock()
    if not cache.open:
        return -errno.ENODEV
    if made_work:
        finish_deferred_work(cache, c_ticket & NO_GIL == 0)
    return 0 if released else -errno.EINVAL


@entry_point
def c_release(cache: Cache, c_ticket: int) -> CInt:
    if c_ticket <= 0:
        return -errno.EINVAL if cache.open else -errno.ENODEV
    ticket = c_ticket >> TICKET_SHIFT
    index = ticket & INDEX_MASK
    if (cache.open != 0) & (c_ticket & IN_LEDGER == 0) & (index < world().region_limit):
        region = region_at(index)
        state = atomic_load(region.address_of_state)
        if holds_first_ticket(cache, state, ticket) & (state & (VALID | LISTED | ADOPTED) == VALID | LISTED):
            released = state & BELOW_GENERATION & ~FIRST_TICKET | REFERENCED | next_generation(state)
            if try_state(cache, region, state, released):
                if over_idle_budget(cache):
                    finish_deferred_work(cache, c_ticket & NO_GIL == 0)
                return 0
    return release_with_lock(cache, c_ticket)


@entry_point
def c_invalidate(cache: Cache, start: int, nbytes: int) -> CInt:
    if not cache.open:
        return -errno.ENODEV
    if not is_host_range(start, nbytes):
        return -errno.EINVAL
    lock()
    if cache.open:
        invalidate_range(cache, start, start + nbytes, False)
        wake_python()
    unlock()
    return 0


@builtin
def adopt_first_tickets(cache: Cache) -> int:
    """Gives each first ticket a record, so that it can be judged. Returns 0 if the ledger must grow first."""
    lock()
    index = next_overlap(cache.root, 0, EVERYTHING, 0)
    while index != 0 and ledger_has_room():
        region = region_at(index)
        state = atomic_load(region.address_of_state)
        if state & (FIRST_TICKET | ADOPTED) != FIRST_TICKET:
            index = next_overlap(cache.root, 0, EVERYTHING, index)
        elif try_state(cache, region, state, state | ADOPTED):
            flags = NATIVE | FIRST_TICKET_RECORD
            nbytes = region.end - region.start
            ticket = open_registration_record(
                cache, flags, region.start, nbytes, cache.ticket_site, first_ticket(state, index)
            )
            record_at(ticket & INDEX_MASK).epoch = 0  # It was taken before any check began.
    unlock()
    return index == 0
