"""The common calls, served without entering Python. Each hands anything unusual to the method it stands for.

Finding the call site and making the handle can run Python code (garbage collection, another thread), so both
come first, and `fast_path` is read again after them.
"""

from btl import Access
from mpool._kernels.cache.hits import lock_and_find, raw_range_flags, record_hit
from mpool._kernels.cache.misses import raw_flags
from mpool._kernels.cache.owners import as_owner, find_owner
from mpool._kernels.compiler.decorators import entry_point, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, bindings, load, scratch, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import new_reference, record_at, type_of, unlock
from mpool._kernels.core.sites import site_of
from mpool._kernels.entry.handles import bind, bind_block, end_registration, free_block, keep_buffer
from mpool._kernels.heap.checking import first_damage
from mpool._kernels.heap.spans import span_at
from mpool._native.layout import (
    HOST_LIMIT,
    INDEX_MASK,
    MIN_ALIGNMENT,
    SLAB_SLOTS,
    BufferFacts,
    Cache,
    Chunk,
    FrontendFields,
    HandleFields,
    Heap,
    Object,
)

READ_ACCESS = int(Access.REMOTE_READ)
FULL_ACCESS = int(Access.ALL)
HEAP_TYPE = 1 << 9
DECLINED = -1  # In place of a result, which is an object, or 0 with an exception set.


@kernel
def or_python(result: int, method: Object, this: Object, arguments: int, count: int, names: Object) -> Object:
    if result != DECLINED:
        return result
    bound = c.PyMethod_New(method, this)
    if bound == 0:
        return 0
    result = c.PyObject_Vectorcall(bound, arguments, count, names)
    c.Py_DecRef(bound)
    return result


@kernel
def size_argument(value: Object) -> int:
    """An integer, numpy's too, within a host's address space; else 0. No `__index__` in Python is run."""
    is_builtin = type_of(value) == bindings().int_type or (
        value != bindings().true and not c.PyType_GetFlags(type_of(value)) & HEAP_TYPE
    )
    number = c.PyLong_AsLongLong(value) if is_builtin else 0
    if number == -1:
        c.PyErr_Clear()
    return number if 0 < number < HOST_LIMIT // 2 else 0


@inlined
def fast_cache(pool: Object) -> bool:
    cache = at(Cache, at(FrontendFields, pool).cache_table)
    return address_of(cache) != 0 and cache.fast_path != 0 and cache.has_work == 0


@kernel
def try_hit(pool: Object, start: int, nbytes: int, access: int, kept: Object, owner: Object) -> int:
    cache = at(Cache, at(FrontendFields, pool).cache_table)
    site = site_of(c.PyEval_GetFrame(), cache.num_callers)
    value = c.PyType_GenericAlloc(bindings().registration_type, 0) if site >= 0 else 0
    if value == 0:
        return 0
    handle = at(HandleFields, value)
    handle.kept = new_reference(kept or bindings().none)
    handle.owner = new_reference(owner)
    handle.parent = new_reference(at(FrontendFields, pool).cache)
    ticket = 0
    if cache.fast_path:
        index = lock_and_find(
            cache, start, start + nbytes, access & cache.access, cache.kinds, as_owner(owner)
        )
        flags = raw_range_flags(index) * (kept == 0)
        ticket = record_hit(cache, index, start, start + nbytes, flags, start, nbytes, site)
        unlock()
    if ticket != 0:
        bind(handle, address_of(cache), ticket)
        return value
    result = DECLINED
    if access == FULL_ACCESS and cache.overlap:  # Python need not look at the arguments again.
        handle.table = address_of(cache)
        handle.address = start
        handle.nbytes = nbytes
        handle.site = site
        handle.flags = raw_flags(start, start + nbytes) if kept == 0 else 0
        handle.revokes = cache.kinds == 0
        result = c.PyObject_CallOneArg(bindings().after_miss, value)
    c.Py_DecRef(value)
    return result


@entry_point
def pool_register(pool: Object, arguments: int, count: int, names: Object) -> Object:
    result = DECLINED
    if (count == 1) & (names == 0) & fast_cache(pool):
        facts = scratch(BufferFacts)
        kept = keep_buffer(load(arguments), facts)
        if kept == 0:
            c.PyErr_Clear()
        elif facts.nbytes > 0:
            is_needed = at(Cache, at(FrontendFields, pool).cache_table).needs_owners
            owner = find_owner(load(arguments), facts.address, facts.address + facts.nbytes, is_needed)
            access = READ_ACCESS if facts.readonly else FULL_ACCESS
            result = try_hit(pool, facts.address, facts.nbytes, access, kept, owner) if owner != 0 else 0
            c.Py_DecRef(owner)
        c.Py_DecRef(kept)
    return or_python(result, bindings().pool_register, pool, arguments, count, names)


@entry_point
def pool_register_range(pool: Object, arguments: int, count: int, names: Object) -> Object:
    result = DECLINED
    if (count == 2) & (names == 0) & fast_cache(pool):
        start, nbytes = size_argument(load(arguments)), size_argument(load(arguments + 8))
        if start != 0 and nbytes != 0:
            result = try_hit(pool, start, nbytes, FULL_ACCESS, 0, bindings().raw_owner)
    return or_python(result, bindings().pool_register_range, pool, arguments, count, names)


@kernel
def try_release(value: Object) -> int:
    handle = at(HandleFields, value)
    cache = at(Cache, handle.table)
    if handle.ticket == 0 or not cache.fast_path:
        return DECLINED
    site = site_of(c.PyEval_GetFrame(), cache.num_callers)
    if site < 0:
        return 0
    if not cache.fast_path or not end_registration(value, site):
        return DECLINED
    if cache.has_work:
        return c.PyObject_CallOneArg(bindings().after_release, value)
    kept = handle.kept
    handle.kept = 0
    c.Py_DecRef(kept)
    return new_reference(bindings().none)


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


@kernel
def try_alloc(this: Object, arguments: int, count: int, names: Object) -> int:
    frontend = at(FrontendFields, this)
    heap = at(Heap, frontend.heap_table)
    if (count != 1) | (names != 0) | (address_of(heap) == 0) or not heap.fast_path:
        return DECLINED
    nbytes = size_argument(load(arguments))
    site = site_of(c.PyEval_GetFrame(), heap.num_callers)
    value = c.PyType_GenericAlloc(bindings().block_type, 0) if site >= 0 else 0
    if value == 0:
        return 0
    heap = at(Heap, frontend.heap_table)
    usable = address_of(heap) != 0 and (heap.fast_path != 0) & (heap.has_work == 0) & (
        0 < nbytes <= heap.largest
    )
    if usable and bind_block(value, frontend.heap, heap, nbytes, MIN_ALIGNMENT, heap.red_zone, 0, site) > 0:
        return value
    c.Py_DecRef(value)
    return DECLINED


@entry_point
def pool_alloc(pool: Object, arguments: int, count: int, names: Object) -> Object:
    return or_python(
        try_alloc(pool, arguments, count, names), bindings().pool_alloc, pool, arguments, count, names
    )


@entry_point
def runtime_alloc(this: Object, arguments: int, count: int, names: Object) -> Object:
    return or_python(
        try_alloc(this, arguments, count, names), bindings().runtime_alloc, this, arguments, count, names
    )


@kernel
def try_free(value: Object) -> int:
    handle = at(HandleFields, value)
    heap = at(Heap, handle.table)
    if handle.ticket == 0 or not heap.fast_path:
        return DECLINED
    site = site_of(c.PyEval_GetFrame(), heap.num_callers)
    if site < 0:
        return 0
    index = handle.ticket & INDEX_MASK
    if index == 0 or not heap.fast_path:
        return DECLINED
    chunk = at(Chunk, span_at(record_at(index).link // SLAB_SLOTS).chunk)
    may_be_registered = tables().block_holds | chunk.exposed | (handle.leases * heap.checking)
    if may_be_registered or first_damage(heap, index) != 0:
        return DECLINED
    free_block(value, site, 0)
    if heap.has_work:
        return c.PyObject_CallOneArg(bindings().after_free, value)
    return new_reference(bindings().none)


@entry_point
def block_free(value: Object, arguments: int, count: int, names: Object) -> Object:
    result = try_free(value) if (count | names) == 0 else DECLINED
    return or_python(result, bindings().block_free, value, arguments, count, names)


@entry_point
def block_exit(value: Object, arguments: int, count: int, names: Object) -> Object:
    return or_python(try_free(value), bindings().block_exit, value, arguments, count, names)
