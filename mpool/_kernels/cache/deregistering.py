"""How a region leaves: eviction queues it, one thread claims it and calls the device, and its slot is given back.

Python makes that call in `DeregisterQueue`. For a native device a kernel makes it, unless Python has more to do than
that. The lock is held, except in builtins and where a docstring says otherwise.
"""

from mpool._kernels.cache.device_calls import begin_native_calls, deregister_from_device, end_native_calls
from mpool._kernels.cache.regions import (
    change_state,
    enter_phase,
    give_reason,
    over_idle_budget,
    try_state,
    withdraw,
)
from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, atomic_load, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import (
    append_int,
    is_tracing,
    lock,
    note_at,
    records_header,
    region_at,
    unlock,
)
from mpool._kernels.core.bits import has_any, phase_of
from mpool._kernels.core.call_lock import release_call_lock, take_call_lock
from mpool._kernels.core.lists import list_append, list_remove
from mpool._kernels.core.slots import leave_tree, vacate_region
from mpool._native.layout import (
    DEREGISTERING,
    DEREGISTERS_DUE,
    DEVICE_FULL,
    HOLDERS,
    KEY_FORM,
    LISTED,
    LIVE,
    OBJECT_KEY,
    OVER_IDLE_BUDGET,
    PHASE,
    QUEUED,
    REFERENCED,
    REGION_DOMAIN,
    STRUCT_KEY,
    VALID,
    WORK_NOW,
    Cache,
    Device,
    IdleBudget,
    IntList,
)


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
        if has_any(state, HOLDERS):
            if try_state(cache, region, state, state & ~LISTED):
                list_remove(cache.lru, index)
        elif has_any(state, REFERENCED) and chances > 0:
            chances -= 1
            change_state(cache, region, REFERENCED, 0)
            list_remove(cache.lru, index)
            list_append(cache.lru, index)
        elif try_state(cache, region, state, state & ~VALID):
            enter_phase(cache, index, QUEUED)
            give_reason(index, reason)
            cache.evictions += reason <= DEVICE_FULL
            if reason == OVER_IDLE_BUDGET:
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
def requeue(cache: Cache, index: int) -> None:
    """Ends a claim on a region that is still registered."""
    require(
        phase_of(region_at(index).state) == DEREGISTERING,
        "only the thread that claimed a region ends its claim",
    )
    change_state(cache, region_at(index), PHASE, LIVE)
    withdraw(cache, index, 0)


@kernel
def forget_region(cache: Cache, index: int) -> None:
    """The device has deregistered it. Its slot stays while holders of an open cache still point there."""
    region = region_at(index)
    require(phase_of(region.state) == DEREGISTERING, "only the thread that claimed a region ends its claim")
    records_header().pinned_bytes -= region.end - region.start
    leave_tree(cache, index)
    if (change_state(cache, region, KEY_FORM, 0) & HOLDERS) == 0 or not cache.open:
        vacate_region(index)


@builtin
def claim_region(cache: Cache, index: int, claimed: IntList) -> int:
    """Makes the caller the one to deregister a region: this one, or with 0 the next in the queue."""
    lock()
    index = index or cache.pending_deregister.head
    phase = phase_of(region_at(index).state)
    if region_at(index).cache == cache.number and (phase == LIVE or phase == QUEUED):
        enter_phase(cache, index, DEREGISTERING)
    else:
        index = 0
    unlock()
    if index != 0:
        append_int(claimed, index)
    return index


@builtin
def unclaim_region(cache: Cache, claimed: IntList) -> None:
    """The device was never called."""
    index = c.PyLong_AsLongLong(c.PyList_GetItem(claimed, 0))
    lock()
    requeue(cache, index)
    unlock()
    c.PyList_SetSlice(claimed, 0, 1, 0)


@builtin
def remove_region(cache: Cache, claimed: IntList) -> None:
    index = c.PyLong_AsLongLong(c.PyList_GetItem(claimed, 0))
    region = region_at(index)
    key = region.key_local if (region.state & KEY_FORM) == OBJECT_KEY else 0
    lock()
    forget_region(cache, index)
    unlock()
    c.PyList_SetSlice(claimed, 0, 1, 0)
    if is_tracing():
        c.PyTraceMalloc_Untrack(REGION_DOMAIN, address_of(region))
    c.Py_DecRef(key)


@kernel
def deregister_natively(cache: Cache, index: int) -> None:
    """The device's lock is held too. The lock of the tables is dropped around the call.

    After a failure the region is queued again with its errno, and Python retries or reports it.
    """
    enter_phase(cache, index, DEREGISTERING)
    unlock()
    failure = deregister_from_device(cache, region_at(index))
    lock()
    if failure == 0:
        forget_region(cache, index)
    else:
        note_at(index).failure = failure
        requeue(cache, index)
        cache.has_work |= WORK_NOW


@inlined
def has_budget_to_itself(cache: Cache) -> bool:
    """Otherwise Python chooses which pool or heap gives way."""
    budget = at(IdleBudget, cache.budget)
    return budget.caches == 1 and budget.limit == budget.whole


@kernel
def empty_queue(cache: Cache) -> bool:
    """The device's lock is held too. Returns whether no work is left, for Python either.

    `has_work` stays set until the last deregister has returned. So a release that finds it clear may let its memory go.
    """
    while cache.open and cache.has_work == DEREGISTERS_DUE:
        index = cache.pending_deregister.head
        is_plain = (region_at(index).state & KEY_FORM) == STRUCT_KEY and note_at(index).failure == 0
        if index != 0 and is_plain and cache.may_call_device:
            deregister_natively(cache, index)
        elif index == 0 and not over_idle_budget(cache):
            cache.has_work = 0
        elif index != 0 or not (has_budget_to_itself(cache) and queue_oldest(cache, OVER_IDLE_BUDGET)):
            cache.has_work |= WORK_NOW
    return cache.open != 0 and cache.has_work == 0


@kernel
def try_to_empty_queue(cache: Cache, patience: int) -> bool:
    """The same for a caller that holds neither lock nor the GIL, and has begun its native calls."""
    if not take_call_lock(cache, patience):
        return False
    lock()
    is_done = empty_queue(cache)
    unlock()
    release_call_lock(at(Device, cache.device))
    return is_done


@builtin
def deregister_queued(cache: Cache) -> int:
    """Returns whether it did all the work that was waiting. It does not wait for a busy device."""
    if cache.has_work != DEREGISTERS_DUE or not begin_native_calls(cache):
        return False
    thread = c.PyEval_SaveThread()
    is_done = try_to_empty_queue(cache, 0)
    end_native_calls(cache)
    c.PyEval_RestoreThread(thread)
    return is_done
