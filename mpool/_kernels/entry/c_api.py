"""The functions of mpool.h.

The first C holder of a region takes its LOCKFREE_REF bit, with one atomic operation and no lock; the ticket
carries the region's generation, which each release advances. Further holders, and all of them while a leak
check runs, get a ledger record, and the ticket carries that record's generation. So a ticket works once.
"""

import errno

from leakcheck._spi import I64, NATIVE, Struct, c_struct
from mpool._kernels.cache import regions
from mpool._kernels.cache.deregistering import PATIENCE_NANOSECONDS, deregister_all
from mpool._kernels.cache.device_calls import is_inherited
from mpool._kernels.cache.hits import hit_kinds, lock_and_find, record_hit
from mpool._kernels.cache.hooks import kinds_in_doubt
from mpool._kernels.cache.keys import describe
from mpool._kernels.cache.owners import as_owner
from mpool._kernels.cache.registering import serve_ordinary_miss
from mpool._kernels.cache.staleness import leave_to_reaper
from mpool._kernels.cache.userfaultfd import sync_unmap_events
from mpool._kernels.cache.watches import invalidate_for_caller
from mpool._kernels.compiler.decorators import CInt, builtin, entry_point, inlined, kernel, outlined
from mpool._kernels.compiler.intrinsics import (
    address_of,
    atomic_add,
    atomic_load,
    bindings,
    compare_exchange,
    item,
    scratch,
    tables,
    this_thread,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core import records, tickets
from mpool._kernels.core.basics import lock, record_at, records_header, region_at, unlock
from mpool._kernels.core.bits import has_any, has_bit, kind_of
from mpool._kernels.core.callbacks import call_aside
from mpool._kernels.core.holders import next_holder
from mpool._kernels.core.roots import may_overlap
from mpool._kernels.core.slots import next_generation
from mpool._kernels.core.tree import next_overlap
from mpool._native import layout
from mpool._native.layout import Cache, HitCounter, RegionIndex, RegionOut, Request, Ticket

# A C ticket is a generation and an index, as a record's ticket is, above these two flags.
TICKET_SHIFT = 2
IN_LEDGER = 1
NEVER_TAKES_GIL = 2
KNOWN_FLAGS = layout.ACCESS_BITS | layout.HIT_ONLY | layout.NO_GIL
BELOW_GENERATION = (1 << layout.REGION_GENERATION_SHIFT) - 1


@inlined
def count_hit(cache: Cache) -> None:
    """Each thread has a counter to itself if it can, so that threads share no cache line."""
    thread = this_thread()
    slot = ((thread * 0x5851F42D4C957F2D) >> 58) & (
        layout.HIT_COUNTERS - 1
    )  # A multiplicative hash's top bits.
    counter = item(HitCounter, cache.hit_counters, slot)
    if counter.thread == thread or (
        counter.thread == 0 and compare_exchange(counter.address_of_thread, 0, thread)
    ):
        counter.hits += 1
    else:
        atomic_add(counter.address_of_guest_hits, 1)


@inlined
def lockfree_ticket(state: int, index: RegionIndex) -> int:
    return ((state >> layout.REGION_GENERATION_SHIFT) << layout.INDEX_BITS) | int(index)


@inlined
def index_of_lockfree(ticket: int) -> RegionIndex:
    return RegionIndex(ticket & layout.INDEX_MASK)


@inlined
def c_ticket_for(ticket: int, flags: int) -> int:
    return (ticket << TICKET_SHIFT) | (
        NEVER_TAKES_GIL if has_any(flags, layout.HIT_ONLY | layout.NO_GIL) else 0
    )


@inlined
def take_lockfree_ref(cache: Cache, kinds: int, start: int, nbytes: int, flags: int, out: RegionOut) -> int:
    """The whole lock-free hit. Returns the ticket, or 0.

    The region's fields are read without the lock. If its slot was reused meanwhile, the generation in its state has
    changed, and so the atomic exchange fails.
    """
    index = regions.hinted(cache, start)
    region = region_at(index)
    state = atomic_load(region.address_of_state)
    must_be_set = layout.VALID | ((flags & layout.ACCESS_BITS) << layout.ACCESS_SHIFT)
    if (state & (must_be_set | layout.LOCKFREE_REF | layout.OBJECT_KEY)) != must_be_set or not has_bit(
        kinds, kind_of(state)
    ):
        return 0
    if region.cache != cache.number or region.start > start or region.end - start < nbytes:
        return 0
    is_checking_leaks = records_header().num_callers > 1
    if is_checking_leaks or not regions.try_state(cache, region, state, state | layout.LOCKFREE_REF):
        return 0
    describe(region, out)
    count_hit(cache)
    return c_ticket_for(lockfree_ticket(state, index), flags)


@inlined
def may_hit(cache: Cache, start: int) -> bool:
    """Asked without the lock, which a miss then need not take just to learn that it is one."""
    likely, root_word = region_at(regions.hinted(cache, start)), cache.root_word
    return likely.start <= start < likely.end or root_word == 0 or may_overlap(root_word, start, start + 1)


@kernel
def hit_with_lock(cache: Cache, request: Request) -> int:
    """Returns 0, with a ticket if it was a hit; or an errno."""
    kinds = hit_kinds(cache, request.mode, 0)
    index = lock_and_find(cache, request.start, request.end, request.access, kinds, as_owner(request.owner))
    is_opaque = has_any(region_at(index).state, layout.OBJECT_KEY)
    record_hit(cache, request, 0 if is_opaque else index)
    unlock()
    return errno.ENOTSUP * is_opaque


@c_struct
class SetAsideGil(Struct):
    thread: I64  # 0 if the caller had no GIL.
    state: I64


@inlined
def set_gil_aside(gil: SetAsideGil) -> None:
    """A C caller may have the GIL, and must not keep it while a device is called or waited for."""
    if c.PyGILState_Check():
        gil.state = c.PyGILState_Ensure()  # With subinterpreters, the check says yes to every thread.
        gil.thread = c.PyEval_SaveThread()


@inlined
def take_gil_back(gil: SetAsideGil) -> None:
    if gil.thread != 0:
        c.PyEval_RestoreThread(gil.thread)
        c.PyGILState_Release(gil.state)


@inlined
def is_exhaustion(failure: int) -> bool:
    return failure == errno.ENOMEM or failure == errno.EAGAIN or failure == errno.ENOSPC


@kernel
def miss_for_c(cache: Cache, request: Request, flags: int) -> int:
    """Returns an errno, which counts if the request has no ticket."""
    if not has_any(flags, layout.HIT_ONLY) and cache.is_native and not has_any(request.access, ~cache.access):
        # A caller that keeps the GIL must not wait for the device, since the thread that has it may need the GIL.
        gil, keeps_gil = scratch(SetAsideGil), has_any(flags, layout.NO_GIL) and c.PyGILState_Check() != 0
        if not has_any(flags, layout.NO_GIL):
            set_gil_aside(gil)
        # After this long Python does the waiting, which Ctrl-C can end.
        serve_ordinary_miss(cache, request, layout.FROM_C, 0 if keeps_gil else PATIENCE_NANOSECONDS)
        take_gil_back(gil)
        if request.ticket == 0 and cache.open and request.failure == 0:
            hit_with_lock(cache, request)  # Another thread may have registered this very range meanwhile.
    if request.ticket != 0 or not cache.open:
        return errno.ENODEV
    if has_any(flags, layout.HIT_ONLY | layout.NO_GIL):
        return (
            errno.EWOULDBLOCK if request.failure == 0 or is_exhaustion(request.failure) else request.failure
        )
    call_aside(bindings().c_miss, bindings().none, address_of(request), False)
    return request.failure if request.failure > 0 else errno.EINTR


@kernel
def acquire_with_record(cache: Cache, start: int, nbytes: int, flags: int, out: RegionOut) -> int:
    request = scratch(Request)
    request.cache, request.mode, request.owner = address_of(cache), cache.mode, bindings().raw_owner
    request.start, request.end, request.address, request.nbytes = start, start + nbytes, start, nbytes
    request.access, request.flags, request.site = (
        flags & layout.ACCESS_BITS,
        NATIVE | layout.ON_BLOCK,
        cache.ticket_site,
    )
    failure = hit_with_lock(cache, request) if may_hit(cache, start) else 0
    if failure == 0 and request.ticket == 0:
        failure = miss_for_c(cache, request, flags)
    if request.ticket == 0:
        return -failure
    ticket, hold = c_ticket_for(int(request.ticket), flags) | IN_LEDGER, tickets.last_hold_of(request.ticket)
    is_opaque = (tickets.region_of(hold).state & layout.KEY_FORM) == layout.OBJECT_KEY
    if not is_opaque:
        describe(tickets.region_of(hold), out)
    if atomic_load(cache.address_of_open) and not is_opaque:  # Last, since teardown takes even held regions.
        return ticket
    lock()
    if cache.open and tickets.hold_has(hold, layout.FRESH):
        regions.withdraw(cache, tickets.index_of(hold), 0)
    unlock()
    release_with_lock(cache, ticket)
    return -errno.ENOTSUP if cache.open else -errno.ENODEV


@inlined
def is_host_range(start: int, nbytes: int) -> bool:
    return (nbytes > 0) & (start >= 0) & (nbytes <= layout.HOST_LIMIT - start)


@outlined
def acquire_slowly(cache: Cache, start: int, nbytes: int, flags: CInt, out: RegionOut) -> int:
    if not cache.open:
        return -errno.ENODEV
    if not is_host_range(start, nbytes) or has_any(flags, ~KNOWN_FLAGS):
        return -errno.EINVAL
    likely = region_at(regions.hinted(cache, start))
    is_free = (
        likely.state & (layout.VALID | layout.LOCKFREE_REF)
    ) == layout.VALID and likely.start <= start < likely.end
    is_watched = kind_of(likely.state) == layout.WATCHED and has_bit(
        cache.lockfree_kinds & kinds_in_doubt(cache), layout.WATCHED
    )
    if is_free and is_watched and sync_unmap_events():
        ticket = take_lockfree_ref(cache, 1 << layout.WATCHED, start, nbytes, flags, out)
        if ticket != 0:
            return ticket
    return acquire_with_record(cache, start, nbytes, flags, out)


@entry_point
def c_acquire(cache: Cache, start: int, nbytes: int, flags: CInt, out: RegionOut) -> int:
    is_in_range = ((start | (nbytes - 1)) >> layout.HOST_BITS) == 0
    kinds = cache.lockfree_kinds & ~kinds_in_doubt(cache)
    if is_in_range & (not has_any(flags, ~KNOWN_FLAGS)) and kinds != 0:
        ticket = take_lockfree_ref(cache, kinds, start, nbytes, flags, out)
        if ticket != 0:
            return ticket
    return acquire_slowly(cache, start, nbytes, flags, out)


@kernel
def end_lockfree_record(cache: Cache, ticket: int, start: int, end: int) -> None:
    index = next_holder(cache.number, start, end, 0)
    while index != 0:
        if has_any(record_at(index).state, layout.LOCKFREE_RECORD) and record_at(index).link == ticket:
            records.end_registration_record(index)
            return
        index = next_holder(cache.number, start, end, index)


@inlined
def holds_lockfree_ref(cache: Cache, state: int, ticket: int) -> bool:
    index = index_of_lockfree(ticket)
    return (
        (has_any(state, layout.LOCKFREE_REF))
        & (lockfree_ticket(state, index) == ticket)
        & (region_at(index).cache == cache.number)
    )


@kernel
def release_lockfree_ref(cache: Cache, ticket: int) -> bool:
    """The lock is held."""
    index = index_of_lockfree(ticket)
    region = region_at(index)
    while True:
        state = atomic_load(region.address_of_state)
        if not holds_lockfree_ref(cache, state, ticket):
            return False
        released = (state & BELOW_GENERATION & ~(layout.LOCKFREE_REF | layout.RECORDED)) | next_generation(
            state
        )
        if regions.try_state(cache, region, state, released):
            break
    if has_any(state, layout.RECORDED):
        end_lockfree_record(cache, ticket, region.start, region.end)
    if cache.open and not has_any(released, layout.HOLDERS):
        regions.last_hold_gone(cache, index, released, False)
    return True


@kernel
def finish_deferred_work(cache: Cache, may_take_gil: bool) -> None:
    lock()
    cache.has_work |= layout.OVER_BUDGET * regions.over_idle_budget(cache)
    if not may_take_gil:
        leave_to_reaper(cache)
    unlock()
    if may_take_gil and cache.is_native:
        gil = scratch(SetAsideGil)
        set_gil_aside(gil)
        deregister_all(cache, layout.FROM_C, PATIENCE_NANOSECONDS)
        take_gil_back(gil)
    if may_take_gil and (cache.has_work | (cache.deregistering * (cache.mode == layout.OFF_MODE))) != 0:
        call_aside(bindings().c_catch_up, bindings().none, address_of(cache), True)


@outlined
def release_with_lock(cache: Cache, c_ticket: int) -> CInt:
    if c_ticket <= 0:
        return -errno.EINVAL if cache.open else -errno.ENODEV
    if is_inherited(cache):
        return -errno.ENODEV
    ticket = c_ticket >> TICKET_SHIFT
    released = False
    lock()
    last_queued = cache.pending_deregister.tail
    if has_any(c_ticket, IN_LEDGER):
        recorded = Ticket(ticket)
        released = records.is_held(recorded) and tickets.record_of(recorded).next == cache.number
        released = (
            released and (tickets.record_of(recorded).state & (NATIVE | layout.LOCKFREE_RECORD)) == NATIVE
        )
        if released:
            if cache.open:
                regions.drop_hold(cache, tickets.hold_of(recorded))
            records.end_registration_record(tickets.slot_of(recorded))
    elif int(index_of_lockfree(ticket)) < tables().regions_used:
        released = release_lockfree_ref(cache, ticket)
        if not released and not cache.open:
            end_lockfree_record(cache, ticket, 0, layout.EVERYTHING)
    made_work = cache.pending_deregister.tail != last_queued or regions.over_idle_budget(cache)
    unlock()
    if not cache.open:
        return -errno.ENODEV
    if made_work:
        finish_deferred_work(cache, not has_any(c_ticket, NEVER_TAKES_GIL))
    return 0 if released else -errno.EINVAL


@outlined
def keep_to_budget(cache: Cache, c_ticket: int) -> CInt:
    if regions.over_idle_budget(cache):
        finish_deferred_work(cache, not has_any(c_ticket, NEVER_TAKES_GIL))
    return 0


@entry_point
def c_release(cache: Cache, c_ticket: int) -> CInt:
    """With no lock, where the region can stay at its place in the LRU list and only be marked as used."""
    index = index_of_lockfree(c_ticket >> TICKET_SHIFT)
    if not has_any(c_ticket, IN_LEDGER) and cache.open and int(index) < tables().region_limit:
        region = region_at(index)
        state = atomic_load(region.address_of_state)
        stays_listed = (state & (layout.LOCKFREE_REF | layout.VALID | layout.LISTED | layout.RECORDED)) == (
            layout.LOCKFREE_REF | layout.VALID | layout.LISTED
        )
        is_its = (state >> layout.REGION_GENERATION_SHIFT) == (c_ticket >> (TICKET_SHIFT + layout.INDEX_BITS))
        released = (
            ((state - layout.LOCKFREE_REF) | layout.REFERENCED) + (1 << layout.REGION_GENERATION_SHIFT)
        ) & layout.EVERYTHING
        if (
            stays_listed
            and is_its
            and region.cache == cache.number
            and regions.try_state(cache, region, state, released)
        ):
            return keep_to_budget(cache, c_ticket) if cache.budget != 0 else 0
    return release_with_lock(cache, c_ticket)


@entry_point
def c_invalidate(cache: Cache, start: int, nbytes: int) -> CInt:
    if not cache.open:
        return -errno.ENODEV
    if not is_host_range(start, nbytes):
        return -errno.EINVAL
    lock()
    if cache.open:
        invalidate_for_caller(cache, start, start + nbytes)
        leave_to_reaper(cache)
    unlock()
    return 0


@builtin
def record_lockfree_refs(cache: Cache) -> int:
    """Gives each lock-free reference a record, so that it can be judged. Returns 0 if the ledger must grow first."""
    lock()
    index = next_overlap(cache.root, 0, layout.EVERYTHING, 0)
    while index != 0 and records.ledger_has_room():
        region = region_at(index)
        state = atomic_load(region.address_of_state)
        if (state & (layout.LOCKFREE_REF | layout.RECORDED)) != layout.LOCKFREE_REF:
            index = next_overlap(cache.root, 0, layout.EVERYTHING, index)
        elif regions.try_state(cache, region, state, state | layout.RECORDED):
            flags = NATIVE | layout.LOCKFREE_RECORD
            nbytes = region.end - region.start
            ticket = records.open_registration_record(
                cache, flags, region.start, nbytes, cache.ticket_site, lockfree_ticket(state, index)
            )
            tickets.record_of(ticket).epoch = 0  # It was taken before any check began.
    unlock()
    return index == 0
