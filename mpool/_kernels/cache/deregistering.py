"""How a region leaves: it is queued; then one thread claims it, calls the device, and forgets it.

The lock is held, except in builtins and where a docstring says otherwise.
"""

from mpool._kernels.cache import regions
from mpool._kernels.cache.device_calls import (
    Call,
    begin_call,
    cache_of,
    call_device,
    current_cache,
    drop_objects,
    end_call,
    is_inherited,
    may_call_from_here,
)
from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, atomic_load, bindings, scratch, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import (
    append_int,
    ask,
    lock,
    new_reference,
    node_at,
    note_at,
    records_header,
    region_at,
    unlock,
)
from mpool._kernels.core.bits import has_any, phase_of
from mpool._kernels.core.call_lock import device_of
from mpool._kernels.core.callbacks import RaisedError, restore_error, take_error
from mpool._kernels.core.clock import SECOND, monotonic_nanoseconds
from mpool._kernels.core.lists import list_append, list_remove
from mpool._kernels.core.slots import keeps_objects, leave_tree, vacate_region
from mpool._kernels.core.tree import next_overlap
from mpool._native import layout
from mpool._native.layout import AnyObject, Cache, IdleBudget, IntList, RegionIndex

# A release waits this long for a device that another thread is using, and then leaves its work for later.
PATIENCE_NANOSECONDS = SECOND
PAUSE_MICROSECONDS = 50


@inlined
def count_towards_advice(budget: IdleBudget) -> None:
    if address_of(budget) != 0 and budget.evictions_until_advice == 1:
        tables().calls_until_poll = 1
    elif address_of(budget) != 0 and budget.evictions_until_advice > 1:
        budget.evictions_until_advice -= 1


@kernel
def queue_oldest(cache: Cache, reason: int) -> int:
    """Queues the idle region that was least recently used, and returns its size; 0 if there is none.

    This is the order of eviction. A held region at the head leaves the list, and one marked REFERENCED goes round
    again.
    """
    chances = cache.regions
    while cache.lru.head != 0:
        index = cache.lru.head
        region = region_at(index)
        state = atomic_load(region.address_of_state)
        if has_any(state, layout.HOLDERS):
            if regions.try_state(cache, region, state, state & ~layout.LISTED):
                list_remove(cache.lru, index)
        elif has_any(state, layout.REFERENCED) and chances > 0:
            chances -= 1
            regions.change_state(cache, region, layout.REFERENCED, 0)
            list_remove(cache.lru, index)
            list_append(cache.lru, index)
        elif regions.try_state(cache, region, state, state & ~layout.VALID):
            regions.enter_phase(cache, index, layout.QUEUED)
            regions.give_reason(index, reason)
            cache.evictions += reason <= layout.DEVICE_FULL
            if reason == layout.OVER_IDLE_BUDGET:
                count_towards_advice(at(IdleBudget, cache.budget))
            return region.end - region.start
    return 0


@builtin
def evict_one(cache: Cache, reason: int) -> int:
    lock()
    nbytes = queue_oldest(cache, reason)
    unlock()
    return nbytes


@kernel
def forget_region(cache: Cache, index: RegionIndex) -> None:
    """The device has deregistered it. Its slot stays while holders of an open cache still point there."""
    region, note = region_at(index), note_at(index)
    require(
        phase_of(region.state) == layout.DEREGISTERING, "only the thread that claimed a region ends its claim"
    )
    records_header().pinned_bytes -= region.end - region.start
    leave_tree(cache, index)
    if (region.state & layout.KEY_FORM) == layout.OBJECT_KEY or keeps_objects(note):
        regions.change_state(cache, region, 0, layout.HOLD)
        list_append(cache.gone, index)
        cache.has_work |= layout.DROPS_DUE
    elif (regions.change_state(cache, region, layout.KEY_FORM, 0) & layout.HOLDERS) == 0 or not cache.open:
        vacate_region(index)


@kernel
def deregister_region(this_call: Call, index: RegionIndex) -> bool:
    """The transaction: claim, call, forget. The lock is dropped around the call. Returns whether work can go on.

    After a failure the region stays claimed, in the list of those that Python tries again or gives up.
    """
    cache, note = cache_of(this_call), note_at(index)
    if this_call.is_native and not cache.is_native:  # Python has just asked to hear of each call.
        return False
    if note.failure != 0:
        list_remove(cache.failed, index)
    else:
        regions.enter_phase(cache, index, layout.DEREGISTERING)
    failure, earlier_error = note.failure, 0
    note.failure, note.thread = 0, c.pthread_self()
    cache.deregistering += 1
    unlock()
    is_overheard = cache.is_overheard and not this_call.is_native
    is_called = not is_overheard or ask(bindings().before_deregister, cache.python, int(index)) == 0
    if is_called:
        failure = call_device(this_call, index, 0)
    if this_call.error != 0:
        earlier_error, note.error, this_call.error = note.error, this_call.error, 0
        c.Py_DecRef(earlier_error)
    lock()
    if is_inherited(cache):  # The device forked, and this is the child.
        return False
    cache.deregistering -= 1
    if failure != 0:
        note.failure = failure
        note.failures += is_called
        list_append(cache.failed, index)
        cache.has_work |= layout.WORK_NOW
    elif is_called:
        forget_region(cache, index)
    else:
        regions.change_state(cache, region_at(index), layout.PHASE, layout.LIVE)
        regions.withdraw(cache, index, 0)
    return this_call.is_native != 0 or c.PyErr_Occurred() == 0


@inlined
def has_budget_to_itself(cache: Cache) -> bool:
    """Otherwise Python chooses which pool or heap gives way, and when."""
    budget = at(IdleBudget, cache.budget)
    return cache.budget != 0 and budget.caches == 1 and budget.limit == budget.whole and not cache.is_fenced


@kernel
def empty_queue(this_call: Call) -> bool:
    """Returns False if it was stopped. DEREGISTERS_DUE stays set until the last of its calls has returned."""
    cache = cache_of(this_call)
    while cache.open:
        if cache.pending_deregister.head != 0:
            if not deregister_region(this_call, cache.pending_deregister.head):
                return False
        elif not (has_any(cache.has_work, layout.OVER_BUDGET) and has_budget_to_itself(cache)):
            cache.has_work &= ~layout.DEREGISTERS_DUE
            return True
        elif not (regions.over_idle_budget(cache) and queue_oldest(cache, layout.OVER_IDLE_BUDGET)):
            cache.has_work &= ~layout.OVER_BUDGET
    return False


@kernel
def deregister_all(cache: Cache, how: int, patience: int) -> bool:
    """The same as a call of its own, with no lock held."""
    this_call = scratch(Call)
    if device_of(cache).caller == c.pthread_self() or not begin_call(cache, this_call, how, patience):
        return False
    lock()
    is_done = empty_queue(this_call)
    unlock()
    end_call(this_call)
    return is_done


@builtin
def deregister_queued(cache: Cache, patience: int) -> int:
    """Returns whether it emptied the queue."""
    is_done = deregister_all(cache, 0, patience)
    drop_objects(cache)
    return is_done


@inlined
def has_failed(cache: Cache, index: RegionIndex, serial: int) -> bool:
    is_same = region_at(index).cache == cache.number and node_at(index).serial == serial
    return is_same and note_at(index).failure != 0 and note_at(index).failure != layout.GIVEN_UP


@builtin
def deregister_now(cache: Cache, index: RegionIndex, serial: int, patience: int) -> int:
    """For one region, even if it is held or has failed before. Returns False if the device stays busy."""
    this_call, is_called = scratch(Call), False
    while not is_called:
        if not begin_call(cache, this_call, layout.EVEN_IF_CLOSED, patience):
            return False
        lock()
        phase = phase_of(region_at(index).state)
        is_same = region_at(index).cache == cache.number and node_at(index).serial == serial
        is_due = has_failed(cache, index, serial) or (
            is_same and (phase == layout.LIVE or phase == layout.QUEUED)
        )
        is_called = not is_due or deregister_region(this_call, index) or not this_call.is_native
        unlock()
        end_call(this_call)
        this_call.thread = 0
    drop_objects(cache)
    return True


@builtin
def list_failed(cache: Cache, found: IntList) -> None:
    """Appends the slot and the serial of each. If the list changes meanwhile, some may come twice."""
    index = serial = 0
    for _ in range(cache.regions):
        lock()
        index = (
            region_at(index).next if index != 0 and has_failed(cache, index, serial) else cache.failed.head
        )
        serial = node_at(index).serial
        unlock()
        if index == 0:
            return
        append_int(found, int(index))
        append_int(found, serial)


@builtin
def settle_failure(cache: Cache, index: RegionIndex, serial: int, is_gone: int) -> None:
    """Python has finished a deregister that had failed, or else gives it up."""
    lock()
    if has_failed(cache, index, serial):
        list_remove(cache.failed, index)
        note_at(index).failure = layout.GIVEN_UP
        if is_gone:
            forget_region(cache, index)
    unlock()
    drop_objects(cache)


@builtin
def noted_objects(index: RegionIndex) -> AnyObject:
    """A region's `released`, `loan` and `error`, each of which may be None."""
    objects, note = c.PyTuple_New(3), note_at(index)
    for position, each in enumerate((note.released, note.loan, note.error)):
        if objects != 0:
            c.PyTuple_SetItem(objects, position, new_reference(each or bindings().none))
    return objects


@kernel
def deregistering_thread(cache: Cache, start: int, end: int, newest: int) -> int:
    """Another thread that is calling the device for a region in this range with a serial up to `newest`, or 0."""
    index = next_overlap(cache.root, start, end, 0)
    while index != 0:
        is_claimed = phase_of(region_at(index).state) == layout.DEREGISTERING and note_at(index).failure == 0
        if is_claimed and note_at(index).thread != c.pthread_self() and node_at(index).serial <= newest:
            return note_at(index).thread
        index = next_overlap(cache.root, start, end, index)
    return 0


@builtin
def await_deregisters(cache: Cache, start: int, end: int, patience: int) -> int:
    """Waits for the other threads that are deregistering in this range. Returns False if it gave up.

    As at the call lock, such a thread may be waiting for a lock of the transport's that this one has.
    """
    began, newest = monotonic_nanoseconds() if cache.deregistering != 0 else 0, tables().last_serial
    may_cycle = device_of(cache).functions == 0 and not cache.is_fenced
    while began != 0 and not is_inherited(cache) and c.PyErr_Occurred() == 0:
        lock()
        other = deregistering_thread(cache, start, end, newest)
        unlock()
        waited = monotonic_nanoseconds() - began
        if other == 0 or (patience != layout.FOR_EVER and waited > patience):
            return other == 0
        if patience == layout.FOR_EVER and may_cycle and waited > cache.longest_stall:
            ask(bindings().refuse, cache.python, other)
            return False
        thread = c.PyEval_SaveThread()
        c.usleep(PAUSE_MICROSECONDS)
        c.PyEval_RestoreThread(thread)
        c.PyErr_CheckSignals()
    return began == 0


@kernel
def finish_work(cache: Cache, is_patient: bool) -> None:
    """Each public call that may have made work ends with this. It has the GIL and no lock, and may set an exception.

    In the middle of another call, the work waits for the end of that one.
    """
    is_plain = has_any(cache.has_work, layout.DEREGISTERS_DUE | layout.OVER_BUDGET) and current_cache() == 0
    if is_plain and may_call_from_here(cache):
        deregister_all(cache, 0, layout.FOR_EVER if is_patient else PATIENCE_NANOSECONDS)
    drop_objects(cache)
    if cache.has_work != 0 or c.PyDict_Size(bindings().deferred) != 0:
        if c.PyErr_Occurred() == 0:
            ask(bindings().catch_up, cache.python, is_patient)
        elif cache.failed.head != 0:  # Ctrl-C came inside a deregister, which the device may yet finish.
            error = scratch(RaisedError)
            take_error(error)
            ask(bindings().catch_up, cache.python, False)
            restore_error(error)
