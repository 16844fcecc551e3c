"""How a region comes: its kind is chosen; then one thread reserves it, calls the device, and publishes it."""

import ctypes

from leakcheck._spi import I64, Struct, c_struct
from mpool._kernels.cache.deregistering import deregister_region, empty_queue, queue_oldest
from mpool._kernels.cache.device_calls import (
    Call,
    begin_call,
    cache_of,
    drop_objects,
    end_call,
    is_inherited,
    register_with_device,
)
from mpool._kernels.cache.doubts import is_in_doubt
from mpool._kernels.cache.hits import record_request
from mpool._kernels.cache.hooks import hooks_are_intact, is_changing, kinds_in_doubt, outlast_changes
from mpool._kernels.cache.owners import as_owner, ends_before_its_memory
from mpool._kernels.cache.regions import add_hold, drop_hold, publish_region, withdraw
from mpool._kernels.cache.staleness import count_as_unwatched
from mpool._kernels.cache.userfaultfd import sync_unmap_events
from mpool._kernels.cache.watches import watch_covering
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import at, atomic_load, bindings, load, scratch, store, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import (
    append_int,
    ask,
    lock,
    new_reference,
    note_at,
    owner_link,
    region_at,
    unlock,
)
from mpool._kernels.core.bits import align_down, align_up, has_any, has_bit, kind_of
from mpool._kernels.core.call_lock import device_of
from mpool._kernels.core.callbacks import call_aside
from mpool._kernels.core.lost_pages import touches_a_stale_chunk
from mpool._kernels.core.records import ledger_has_room
from mpool._kernels.core.slots import insert_region
from mpool._kernels.core.tickets import index_of
from mpool._kernels.core.tree import next_overlap
from mpool._native import layout
from mpool._native.layout import (
    NO_ROOM,
    REFUSED,
    TABLE_FULL,
    TRY_AGAIN,
    AnyObject,
    Cache,
    Chunk,
    Hold,
    IntList,
    Node,
    Object,
    OwnerObject,
    Region,
    Request,
)

MANY_REGIONS = 1 << 14
MADV_HUGEPAGE, MADV_COLLAPSE = 14, 25
REGION_BYTES, NODE_BYTES = ctypes.sizeof(Region), ctypes.sizeof(Node)


@c_struct
class Wanted(Struct):
    """The region to make for a request."""

    start: I64
    end: I64
    access: I64
    kind: I64
    may_evict: I64
    is_ordinary: I64  # Unplanned, so it is made only if there is nothing to decide. It gets its record.
    check: Object  # Or 0. Called with the region's index once events reach it, and returns whether to go on.


@builtin
def choose_kind(cache: Cache, mode: int, start: int, end: int, value: OwnerObject) -> int:
    """What will keep a new region over this aligned range fresh, and so whether it is kept while idle."""
    owner = as_owner(value)
    if mode == layout.HELD_MODE or mode == layout.OFF_MODE or mode == layout.CHUNK_MODE:
        return (
            layout.SHARED
            if mode == layout.HELD_MODE
            else layout.PRIVATE
            if mode == layout.OFF_MODE
            else layout.CHUNK
        )
    if mode == layout.MANUAL_MODE:
        return layout.MANUAL if cache.keeps_idle or start >= layout.HOST_LIMIT else layout.SHARED
    if cache.by_address and not ends_before_its_memory(value):
        return layout.SHARED  # The device would use an idle region for whatever is allocated there next.
    if mode == layout.AUTO_MODE:
        return layout.AS_MONITORED
    # A lock on a part of an mmap would split it, and so make its `resize` fail.
    is_harmless = (
        cache.keeps_idle or ends_before_its_memory(value) or (start <= owner.start and owner.end <= end)
    )
    return layout.OWNED if owner.number > 0 and cache.keeps_idle_for_owners and is_harmless else layout.SHARED


@inlined
def has_source(start: int, end: int, kind: int, owner_number: int) -> bool:
    """Whether what would keep a region of this kind fresh is there. It may have ended since it was chosen."""
    if kind == layout.WATCHED:
        return watch_covering(start, end) != 0
    if kind == layout.HOOKED:
        return hooks_are_intact() and not is_in_doubt(start, end)
    if kind == layout.IDENTIFIED:
        return start >= layout.HOST_LIMIT or hooks_are_intact()
    return kind != layout.OWNED or owner_number > 0


@kernel
def has_close_neighbour(cache: Cache, start: int, end: int) -> bool:
    """Two arrays that only meet on one page are no concern of each other's."""
    index = next_overlap(cache.root, start, end, 0)
    while index != 0:
        region = region_at(index)
        shared = min(end, region.end) - max(start, region.start)
        smaller = min(end - start, region.end - region.start)
        if has_any(region.state, layout.VALID) and layout.NEGLIGIBLE_SHARE * shared >= smaller:
            return True
        index = next_overlap(cache.root, start, end, index)
    return False


@inlined
def needs_no_metering(cache: Cache, edge: int) -> bool:
    """Whether a region that ends here is known to be charged no more than its size. See `HugePageMeter`."""
    stretch = edge // layout.HUGE_PAGE
    memo = load(cache.small_stretches + 8 * (stretch & (layout.SMALL_STRETCH_SLOTS - 1)))
    return edge % layout.HUGE_PAGE == 0 or memo == (stretch << layout.SECOND_BITS) | (
        c.time(0) & ((1 << layout.SECOND_BITS) - 1)
    )


@kernel
def is_ordinary(cache: Cache, wanted: Wanted, owner_number: int) -> bool:
    start, end, kind = wanted.start, wanted.end, wanted.kind
    is_metered = cache.small_stretches != 0 and kind < layout.SHARED
    return (
        (not is_metered or (needs_no_metering(cache, start) and needs_no_metering(cache, end)))
        and has_source(start, end, kind, owner_number)
        and ledger_has_room()
        and not touches_a_stale_chunk(start, end)
        and (kind == layout.PRIVATE or not has_close_neighbour(cache, start, end))
    )


@kernel
def make_room(this_call: Call, wanted: Wanted, owner: Object) -> int:
    """The lock is held, and dropped for each deregister. Returns 1, or why the region cannot be reserved."""
    cache, nbytes = cache_of(this_call), wanted.end - wanted.start
    while cache.open and (not wanted.is_ordinary or is_ordinary(cache, wanted, as_owner(owner).number)):
        if wanted.may_evict and (
            cache.pending_deregister.head != 0 or (wanted.is_ordinary and cache.has_work & ~layout.DROPS_DUE)
        ):
            if not empty_queue(this_call) or (wanted.is_ordinary and cache.has_work & ~layout.DROPS_DUE):
                break
        elif not cache.overlap and next_overlap(cache.root, wanted.start, wanted.end, 0) != 0:
            break
        elif cache.regions < cache.max_regions and nbytes <= cache.max_bytes - cache.nbytes:
            return 1
        elif not (wanted.may_evict and nbytes <= cache.max_bytes and queue_oldest(cache, layout.POOL_FULL)):
            return NO_ROOM
    return TRY_AGAIN


@kernel
def reserve_region(cache: Cache, wanted: Wanted, value: Object) -> Hold:
    """The lock is held. Returns a hold on a region that is still to be registered, or TABLE_FULL."""
    start, end, owner = wanted.start, wanted.end, as_owner(value)
    number = atomic_load(owner.address_of_number)  # Read once, since a thread with the GIL may end the owner.
    kind = wanted.kind if has_source(start, end, wanted.kind, number) else layout.SHARED
    index = insert_region(
        cache, start, end, (wanted.access << layout.ACCESS_SHIFT) | (kind << layout.KIND_SHIFT)
    )
    if index <= 0:
        return TABLE_FULL
    if number > 0:
        store(owner_link(index), number)
    elif number == layout.UNKNOWN_OWNER and kind == layout.SHARED and not cache.overlap:
        store(owner_link(index), layout.LENT)
    if device_of(cache).is_concurrent and not cache.overlap:
        note_at(index).thread = c.pthread_self()
    chunks = at(Cache, tables().chunks).root
    chunk = next_overlap(chunks, start, end, 0)
    while chunk != 0:
        at(Chunk, region_at(chunk).key_local).exposed = 1
        chunk = next_overlap(chunks, start, end, chunk)
    return Hold(int(add_hold(cache, index, start, end)) | layout.FRESH)


@kernel
def use_huge_pages() -> None:
    """With this many regions, a lookup waits mostly for the TLB. With few, huge pages would only waste memory."""
    c.madvise(tables().regions, tables().region_limit * REGION_BYTES, MADV_HUGEPAGE)
    c.madvise(tables().regions, 2 * MANY_REGIONS * REGION_BYTES, MADV_COLLAPSE)
    c.madvise(tables().nodes, tables().region_limit * NODE_BYTES, MADV_HUGEPAGE)
    c.madvise(tables().page_hints, layout.HINT_BYTES, MADV_HUGEPAGE)
    c.madvise(tables().page_hints, layout.HINT_BYTES, MADV_COLLAPSE)


@kernel
def register_region(this_call: Call, wanted: Wanted, request: Request) -> Hold:
    """The transaction: reserve, call, publish. Returns a hold, or why there is none."""
    cache, were_few = cache_of(this_call), tables().regions_used < MANY_REGIONS
    lock()
    room = make_room(this_call, wanted, request.owner)
    hold = reserve_region(cache, wanted, request.owner) if room > 0 else Hold(room)
    unlock()
    if hold <= 0:
        return hold
    if were_few and tables().regions_used >= MANY_REGIONS:
        use_huge_pages()
    index, this_call.key_form = index_of(hold), layout.STRUCT_KEY
    if has_bit(layout.HOOKED_KINDS, wanted.kind) and not outlast_changes(wanted.start, wanted.end):
        lock()
        count_as_unwatched(cache, index)
        unlock()
    if wanted.kind == layout.CHUNK and not outlast_changes(wanted.start, wanted.end):
        lock()
        if touches_a_stale_chunk(wanted.start, wanted.end):  # A new chunk's mapping came after any such call.
            withdraw(cache, index, layout.STALE)
        unlock()
    is_checked = wanted.check == 0 or ask(wanted.check, cache.python, int(index)) > 0
    is_called = is_checked and cache.open != 0
    request.failure = register_with_device(this_call, index, wanted.access) if is_called else 0
    request.error, this_call.error = this_call.error, 0
    if is_inherited(cache):  # The device forked, and this is the child.
        return TRY_AGAIN
    lock()
    if request.failure != 0 or not is_called:
        drop_hold(cache, hold)
        unlock()
        return REFUSED
    publish_region(cache, index, this_call.key_form)
    if not cache.open:  # Teardown may have stopped waiting for this call, and would not see the region.
        deregister_region(this_call, index)
        hold = TRY_AGAIN
    elif wanted.is_ordinary and not ledger_has_room():
        drop_hold(cache, hold)
        hold = TRY_AGAIN
    elif wanted.is_ordinary:
        cache.misses += 1
        is_meant_to_stay = request.mode != layout.HELD_MODE
        cache.shared_misses += is_meant_to_stay and kind_of(region_at(index).state) == layout.SHARED
        record_request(cache, request, hold)
    unlock()
    if hold > 0 and cache.is_overheard and not this_call.is_native:
        call_aside(bindings().after_register, cache.python, int(index), False)
    return hold


@kernel
def make_region(cache: Cache, wanted: Wanted, request: Request, how: int, patience: int) -> Hold:
    """The same as a call of its own. An exception may be set."""
    this_call, owner = scratch(Call), as_owner(request.owner)
    if owner.number > 0 and (wanted.kind == layout.OWNED or not cache.overlap):
        owner.has_regions = 1  # Now, since the owner may end as soon as the GIL is let go.
    if device_of(cache).caller == c.pthread_self() or not begin_call(cache, this_call, how, patience):
        return TRY_AGAIN
    hold = register_region(this_call, wanted, request)
    end_call(this_call)
    return hold


@inlined
def are_events_applied(cache: Cache, wanted: Wanted) -> bool:
    """A hooked call returns only once the monitor has begun on its event. So Linux is asked only if one is in flight,
    or if some code is known to bypass the hooks."""
    is_quiet = not is_changing(wanted.start, wanted.end) and not has_bit(
        kinds_in_doubt(cache), layout.WATCHED
    )
    return is_quiet or sync_unmap_events() != 0


@kernel
def serve_ordinary_miss(cache: Cache, request: Request, how: int, patience: int) -> None:
    """Gives the request its ticket, if it is one region of host memory and no policy has anything to decide."""
    wanted, owner = scratch(Wanted), as_owner(request.owner)
    start, end = request.start, request.end
    if cache.by_address and owner.number > 0:
        start, end = min(start, owner.start), max(end, owner.end)
    wanted.start, wanted.end = align_down(start, cache.grain), align_up(end, cache.grain)
    if cache.needs_plans or wanted.end > layout.HOST_LIMIT or wanted.end - wanted.start > cache.cap:
        return
    kind = choose_kind(cache, request.mode, wanted.start, wanted.end, request.owner)
    if kind == layout.AS_MONITORED:
        is_for_hooks = cache.is_hooked and owner.number != layout.RAW and hooks_are_intact()
        kind = layout.HOOKED if is_for_hooks else cache.monitor_kind
    wanted.kind = kind
    wanted.access, wanted.is_ordinary, wanted.may_evict = request.access, True, not cache.is_fenced
    if wanted.kind != layout.AS_MONITORED and (
        wanted.kind != layout.WATCHED or are_events_applied(cache, wanted)
    ):
        make_region(cache, wanted, request, how, patience)


@builtin
def register_planned(
    cache: Cache, request: Request, kind: int, may_evict: int, check: Object, holds: IntList
) -> Hold:
    """Makes exactly the region that `request` names, and appends its hold. Returns that, or why there is none."""
    wanted = scratch(Wanted)
    wanted.start, wanted.end, wanted.access = request.start, request.end, request.access
    wanted.kind, wanted.may_evict, wanted.check = kind, may_evict, 0 if check == bindings().none else check
    needs_gil = wanted.check != 0 or request.start >= layout.HOST_LIMIT
    hold = make_region(cache, wanted, request, layout.THROUGH_PYTHON * needs_gil, layout.FOR_EVER)
    if hold > 0:
        append_int(holds, int(hold))
    if c.PyErr_Occurred() != 0:
        c.Py_DecRef(take_error_of(request))
    drop_objects(cache)
    return hold


@builtin
def take_error_of(request: Request) -> AnyObject:
    """What the device raised, or None."""
    error, request.error = request.error, 0
    return error or new_reference(bindings().none)
