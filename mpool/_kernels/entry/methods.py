"""The common calls, served without entering Python. Each hands anything unusual to the method it stands for.

Finding the call site and making the handle can run Python code (garbage collection, another thread), so both
come first, and `fast_path` is read again after them.
"""

from btl import Access
from mpool._kernels.cache.hits import lock_and_find, raw_range_flags, record_hit
from mpool._kernels.cache.misses import raw_flags
from mpool._kernels.cache.owners import as_owner, find_owner
from mpool._kernels.compiler.decorators import entry_point, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, bindings, load, scratch
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import new_reference, record_at, type_of, unlock
from mpool._kernels.core.bits import has_any
from mpool._kernels.core.sites import site_of
from mpool._kernels.entry.arguments import (
    DECLINED,
    FROM_THE_POOL,
    TAKES_ACCESS,
    TAKES_CACHE,
    TAKES_LABEL,
    TAKES_PERMANENT,
    Keywords,
    or_python,
    read_keywords,
    size_argument,
)
from mpool._kernels.entry.handles import bind, end_registration, keep_buffer
from mpool._native.layout import INDEX_MASK, BufferFacts, Cache, FrontendFields, HandleFields, Object

READ_ACCESS = int(Access.REMOTE_READ)
FULL_ACCESS = int(Access.ALL)
REGISTER_KEYWORDS = TAKES_ACCESS | TAKES_CACHE | TAKES_LABEL | TAKES_PERMANENT


@inlined
def fast_cache(pool: Object) -> bool:
    cache = at(Cache, at(FrontendFields, pool).cache_table)
    return address_of(cache) != 0 and cache.fast_path != 0 and cache.has_work == 0


@kernel
def try_hit(
    pool: Object, start: int, nbytes: int, allowed: int, kept: Object, owner: Object, keywords: Keywords
) -> int:
    """`allowed` is the access that the memory allows."""
    cache = at(Cache, at(FrontendFields, pool).cache_table)
    access = allowed & cache.access if keywords.access == FROM_THE_POOL else keywords.access
    kinds = cache.kinds if keywords.kinds == FROM_THE_POOL else keywords.kinds
    if has_any(access, ~(allowed & cache.access)):
        return DECLINED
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
        index = lock_and_find(cache, start, start + nbytes, access, kinds, as_owner(owner))
        flags = keywords.flags | (raw_range_flags(index) * (kept == 0))
        ticket = record_hit(cache, index, start, start + nbytes, flags, start, nbytes, site)
        unlock()
    if ticket != 0:
        record_at(ticket & INDEX_MASK).label = keywords.label
        bind(handle, address_of(cache), ticket)
        return value
    result = DECLINED
    has_options = (keywords.access & keywords.kinds) != FROM_THE_POOL or (
        keywords.flags | keywords.label
    ) != 0
    if (
        allowed == FULL_ACCESS and cache.overlap and not has_options
    ):  # Python need not look at the arguments again.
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
    result, keywords = DECLINED, scratch(Keywords)
    # A block's buffer is a view, and registering it takes none.
    is_plain = (count == 1) & fast_cache(pool) and type_of(load(arguments)) != bindings().block_type
    if is_plain and read_keywords(arguments, count, names, REGISTER_KEYWORDS, keywords):
        facts = scratch(BufferFacts)
        kept = keep_buffer(load(arguments), facts)
        if kept == 0:
            c.PyErr_Clear()
        elif facts.nbytes > 0:
            is_needed = at(Cache, at(FrontendFields, pool).cache_table).needs_owners
            is_needed |= keywords.kinds != FROM_THE_POOL
            owner = find_owner(load(arguments), facts.address, facts.address + facts.nbytes, is_needed)
            access = READ_ACCESS if facts.readonly else FULL_ACCESS
            result = (
                try_hit(pool, facts.address, facts.nbytes, access, kept, owner, keywords) if owner != 0 else 0
            )
            c.Py_DecRef(owner)
        c.Py_DecRef(kept)
    return or_python(result, bindings().pool_register, pool, arguments, count, names)


@entry_point
def pool_register_range(pool: Object, arguments: int, count: int, names: Object) -> Object:
    result, keywords = DECLINED, scratch(Keywords)
    if (count == 2) & fast_cache(pool) and read_keywords(
        arguments, count, names, REGISTER_KEYWORDS, keywords
    ):
        start, nbytes = size_argument(load(arguments)), size_argument(load(arguments + 8))
        if start != 0 and nbytes != 0:
            result = try_hit(pool, start, nbytes, FULL_ACCESS, 0, bindings().raw_owner, keywords)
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
