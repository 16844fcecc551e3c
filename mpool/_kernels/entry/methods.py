"""The common calls, served without entering Python. Each hands anything unusual to the method it stands for.

Finding the call site and making the handle can run Python code (garbage collection, another thread), so both
come first, and `fast_path` is read again after them.
"""

from leakcheck._spi import PERMANENT
from mpool._kernels.cache.compiled_miss import may_be_ordinary, serve_ordinary_miss
from mpool._kernels.cache.deregistering import deregister_queued
from mpool._kernels.cache.device_calls import begin_native_calls, end_native_calls
from mpool._kernels.cache.hits import lock_and_find, raw_range_flags, record_hit
from mpool._kernels.cache.keys import key_of
from mpool._kernels.cache.misses import raw_flags
from mpool._kernels.cache.owners import as_owner
from mpool._kernels.compiler.decorators import builtin, entry_point, inlined, kernel, outlined
from mpool._kernels.compiler.intrinsics import address_of, at, bindings, load, scratch, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import call_with_two, lock, new_reference, record_at, region_at, unlock
from mpool._kernels.core.bits import has_any, kind_of
from mpool._kernels.core.callbacks import ask_aside
from mpool._kernels.core.polls import poll_if_due
from mpool._kernels.core.records import is_held
from mpool._kernels.core.sites import site_of
from mpool._kernels.entry.arguments import (
    DECLINED,
    FROM_THE_POOL,
    TAKES_ACCESS,
    TAKES_CACHE,
    TAKES_LABEL,
    TAKES_PERMANENT,
    TAKES_WHOLE,
    Keywords,
    or_python,
    read_keywords,
    size_argument,
)
from mpool._kernels.entry.handles import WORK_LEFT, bind, end_registration
from mpool._kernels.entry.objects import FULL_ACCESS, Target, read_object, set_bytes
from mpool._native.layout import (
    DEREGISTERS_DUE,
    HOLD_SHIFT,
    INDEX_MASK,
    ON_BLOCK,
    OWNED,
    PRIVATE,
    SHARED,
    VALID,
    AnyObject,
    Cache,
    Device,
    FrontendFields,
    HandleFields,
    HandleObject,
    MissRequest,
    Object,
)

RANGE_KEYWORDS = TAKES_ACCESS | TAKES_CACHE | TAKES_LABEL | TAKES_PERMANENT


@kernel
def may_call_natively(cache: Cache, python_cache: Object) -> bool:
    """Asks Python, which knows of the logger's level and of this thread. If it fails, an exception is set."""
    if at(Device, cache.device).functions == 0:
        return False
    answer = c.PyObject_CallOneArg(bindings().review_native_calls, python_cache)
    c.Py_DecRef(answer)
    return answer == bindings().true


@kernel
def do_work_natively(cache: Cache, python_cache: Object) -> bool:
    """Returns whether none is left. If not, an exception may be set."""
    return (
        cache.has_work == DEREGISTERS_DUE
        and may_call_natively(cache, python_cache)
        and deregister_queued(cache) != 0
    )


@inlined
def declined_or_failed() -> int:
    return DECLINED if c.PyErr_Occurred() == 0 else 0


@inlined
def fast_cache(pool: Object) -> bool:
    """If not, an exception may be set."""
    cache = at(Cache, at(FrontendFields, pool).cache_table)
    if address_of(cache) == 0 or not cache.fast_path:
        return False
    return cache.has_work == 0 or do_work_natively(cache, at(FrontendFields, pool).cache)


@kernel
def try_ordinary_miss(value: Object, cache: Cache, miss: MissRequest, label: int) -> int:
    """Returns the registration, DECLINED, or 0 with an exception set."""
    handle = at(HandleFields, value)
    if not (may_call_natively(cache, handle.parent) and begin_native_calls(cache)):
        return declined_or_failed()
    if cache.miss_kind == OWNED and as_owner(miss.owner).number > 0:
        as_owner(miss.owner).has_regions = 1  # Now, since the owner may end as soon as the GIL is let go.
    # Until the record has its handle, a check on another thread would take it for a leak. A permanent one is none.
    borrowed_flags = PERMANENT & ~miss.flags
    miss.flags |= PERMANENT
    thread = c.PyEval_SaveThread()
    ticket = serve_ordinary_miss(cache, miss)
    c.PyEval_RestoreThread(thread)
    is_bound = ticket != 0 and cache.records == tables().records and is_held(ticket)
    if is_bound:
        record_at(ticket & INDEX_MASK).label = label
        bind(handle, address_of(cache), ticket)
        lock()
        record_at(ticket & INDEX_MASK).state &= ~borrowed_flags
        unlock()
    end_native_calls(cache)  # Only now, so that teardown finds the record with its handle.
    # A Ctrl-C that came during the device's call is raised here, where the registration can still be undone.
    if c.PyErr_CheckSignals() != 0:
        c.Py_DecRef(ask_aside(bindings().abandon_registration, value, 0, True))
        return 0
    if miss.failure != 0:
        boxed = c.PyLong_FromLongLong(address_of(miss))
        c.Py_DecRef(
            call_with_two(bindings().after_failed_register, handle.parent, boxed) if boxed != 0 else 0
        )
        c.Py_DecRef(boxed)
    return new_reference(value) if is_bound else declined_or_failed()


@outlined
def serve_miss(
    value: Object, cache: Cache, target: Target, access: int, keywords: Keywords, site: int
) -> int:
    handle = at(HandleFields, value)
    has_default_mode = keywords.kinds == FROM_THE_POOL
    handle.revokes = cache.kinds == 0
    if has_default_mode and may_be_ordinary(cache, access):
        miss = scratch(MissRequest)
        miss.start = target.start
        miss.end = target.end
        miss.access = access
        miss.owner = target.owner
        miss.address = target.address
        miss.nbytes = target.nbytes
        miss.flags = keywords.flags | (ON_BLOCK * (target.kept == 0))
        miss.site = site
        result = try_ordinary_miss(value, cache, miss, keywords.label)
        if result != DECLINED:
            return result
    has_defaults = has_default_mode and (keywords.flags | keywords.label | keywords.whole) == 0
    if not (has_defaults and access == cache.access and cache.overlap and cache.fast_path):
        return DECLINED
    # Python need not look at the arguments again.
    handle.table = address_of(cache)
    handle.address = target.address
    handle.nbytes = target.nbytes
    handle.site = site
    handle.flags = raw_flags(target.start, target.end) if target.kept == 0 else 0
    return c.PyObject_CallOneArg(bindings().after_miss, value)


@kernel
def register_target(pool: Object, target: Target, keywords: Keywords) -> int:
    cache = at(Cache, at(FrontendFields, pool).cache_table)
    allowed = target.allowed & cache.access
    access = allowed if keywords.access == FROM_THE_POOL else keywords.access
    kinds = cache.kinds if keywords.kinds == FROM_THE_POOL else keywords.kinds
    if has_any(access, ~allowed):
        return DECLINED
    site = site_of(c.PyEval_GetFrame(), cache.num_callers)
    value = c.PyType_GenericAlloc(bindings().registration_type, 0) if site >= 0 else 0
    if value == 0:
        return 0
    handle = at(HandleFields, value)
    handle.kept = new_reference(target.kept or bindings().none)
    handle.owner = new_reference(target.owner)
    handle.parent = new_reference(at(FrontendFields, pool).cache)
    result = DECLINED
    if cache.fast_path:
        index = lock_and_find(cache, target.start, target.end, access, kinds, as_owner(target.owner))
        flags = keywords.flags | (raw_range_flags(index) if target.kept == 0 else 0)
        ticket = record_hit(
            cache, index, target.start, target.end, flags, target.address, target.nbytes, site
        )
        unlock()
        if ticket != 0:
            record_at(ticket & INDEX_MASK).label = keywords.label
            bind(handle, address_of(cache), ticket)
            return value
        result = serve_miss(value, cache, target, access, keywords, site)
    c.Py_DecRef(value)
    return result


@inlined
def serve_register(pool: Object, value: Object, keywords: Keywords) -> int:
    target = scratch(Target)
    needs_owner = at(Cache, at(FrontendFields, pool).cache_table).needs_owners | (
        keywords.kinds != FROM_THE_POOL
    )
    if read_object(value, keywords.whole != 0, needs_owner != 0, target):
        result = register_target(pool, target, keywords)
    else:
        if c.PyErr_Occurred() != 0 and c.PyErr_ExceptionMatches(bindings().refusal_types):
            c.PyErr_Clear()  # Python will say what is wrong with the object, in its own words.
        result = declined_or_failed()
    c.Py_DecRef(target.owner)
    c.Py_DecRef(target.kept)
    return result


@entry_point
def pool_register(pool: Object, arguments: int, count: int, names: Object) -> Object:
    if not poll_if_due():
        return 0
    keywords = scratch(Keywords)
    is_plain = count == 1 and read_keywords(arguments, count, names, RANGE_KEYWORDS | TAKES_WHOLE, keywords)
    result = (
        serve_register(pool, load(arguments), keywords)
        if is_plain and fast_cache(pool)
        else declined_or_failed()
    )
    return or_python(result, bindings().pool_register, pool, arguments, count, names)


@entry_point
def pool_register_range(pool: Object, arguments: int, count: int, names: Object) -> Object:
    if not poll_if_due():
        return 0
    keywords, target = scratch(Keywords), scratch(Target)
    if count == 2 and read_keywords(arguments, count, names, RANGE_KEYWORDS, keywords):
        set_bytes(target, size_argument(load(arguments)), size_argument(load(arguments + 8)), FULL_ACCESS)
        target.owner = bindings().raw_owner
    is_plain = target.address != 0 and target.nbytes != 0
    result = (
        register_target(pool, target, keywords) if is_plain and fast_cache(pool) else declined_or_failed()
    )
    return or_python(result, bindings().pool_register_range, pool, arguments, count, names)


@kernel
def stays_registered(handle: HandleFields) -> bool:
    index = record_at(handle.ticket & INDEX_MASK).link >> HOLD_SHIFT  # 0 if it has several segments.
    state = region_at(index).state
    return has_any(state, VALID) and kind_of(state) != SHARED and kind_of(state) != PRIVATE


@kernel
def try_release(value: Object) -> int:
    handle = at(HandleFields, value)
    cache = at(Cache, handle.table)
    if handle.ticket == 0 or not cache.fast_path or (cache.is_fenced and not stays_registered(handle)):
        return DECLINED
    site = site_of(c.PyEval_GetFrame(), cache.num_callers)
    if site < 0:
        return 0
    outcome = end_registration(value, site) if cache.fast_path else 0
    if outcome == 0:
        return DECLINED
    if outcome == WORK_LEFT:
        is_done = do_work_natively(cache, handle.parent)
        if not is_done and c.PyErr_Occurred() == 0:
            return c.PyObject_CallOneArg(bindings().after_release, value)
        c.PySet_Discard(bindings().releasing, value)
        if not is_done:
            return 0
    kept = handle.kept
    handle.kept = 0
    c.Py_DecRef(kept)
    return new_reference(bindings().none)


@builtin
def registration_key(value: HandleObject) -> AnyObject:
    """The getter of `Registration.key`."""
    handle = at(HandleFields, value)
    cache = at(Cache, handle.table)
    if handle.ticket != 0 and cache.open:
        index = record_at(handle.ticket & INDEX_MASK).link >> HOLD_SHIFT  # 0 if it has several segments.
        if region_at(index).cache == cache.number:
            return key_of(index)
    return c.PyObject_CallOneArg(bindings().registration_key, value)


@entry_point
def registration_release(value: Object, arguments: int, count: int, names: Object) -> Object:
    result = try_release(value) if (count | names) == 0 else DECLINED
    return or_python(result, bindings().registration_release, value, arguments, count, names)


@entry_point
def registration_exit(value: Object, arguments: int, count: int, names: Object) -> Object:
    return or_python(try_release(value), bindings().registration_exit, value, arguments, count, names)


@entry_point
def handle_enter(value: Object, arguments: int, count: int, names: Object) -> Object:
    return new_reference(value)
