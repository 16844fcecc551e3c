"""The common calls, served without entering Python. Each hands anything unusual to the method it stands for.

That method only turns unusual arguments into plain ones, or says what is wrong with them. It then calls the same
kernels, which are in `requests`.
"""

from mpool._kernels.compiler.decorators import entry_point, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, bindings, scratch
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import argument, new_reference, region_at
from mpool._kernels.core.bits import has_any, kind_of
from mpool._kernels.core.polls import poll_if_due
from mpool._kernels.core.sites import site_of
from mpool._kernels.core.tickets import hold_of, index_of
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
from mpool._kernels.entry.objects import FULL_ACCESS, Target, read_for, set_bytes
from mpool._kernels.entry.requests import complete_registration, end_registration
from mpool._native import layout
from mpool._native.layout import Cache, FrontendFields, HandleFields, Object, Request

RANGE_KEYWORDS = TAKES_ACCESS | TAKES_CACHE | TAKES_LABEL | TAKES_PERMANENT


@inlined
def cache_of_pool(pool: Object) -> Cache:
    return at(Cache, at(FrontendFields, pool).cache_table)


@inlined
def fast_cache(pool: Object) -> bool:
    return address_of(cache_of_pool(pool)) != 0 and cache_of_pool(pool).fast_path != 0


@kernel
def register_target(pool: Object, target: Target, keywords: Keywords, kind: Object) -> Object:
    """Returns a handle of this class, DECLINED, or 0 with an exception set."""
    cache, request = cache_of_pool(pool), scratch(Request)
    allowed = target.allowed & cache.access
    request.access = allowed if keywords.access == FROM_THE_POOL else keywords.access
    if has_any(request.access, ~allowed):
        return DECLINED
    request.cache, request.start, request.end = address_of(cache), target.start, target.end
    request.address, request.nbytes, request.label = target.address, target.nbytes, keywords.label
    request.mode = cache.mode if keywords.mode == FROM_THE_POOL else keywords.mode
    request.flags = keywords.flags | (layout.ON_BLOCK * (target.kept == 0))
    request.site = site_of(c.PyEval_GetFrame(), cache.num_callers)
    value = c.PyType_GenericAlloc(kind, 0) if request.site >= 0 else 0
    if value == 0:
        return 0
    handle = at(HandleFields, value)
    handle.kept = new_reference(target.kept or bindings().none)
    handle.owner, handle.is_one_run = new_reference(target.owner), target.is_in_order or target.kept == 0
    handle.parent = new_reference(at(FrontendFields, pool).cache)
    if complete_registration(value, request):
        return value
    c.Py_DecRef(value)
    return 0


@inlined
def serve_register(pool: Object, value: Object, keywords: Keywords) -> Object:
    cache, target = cache_of_pool(pool), scratch(Target)
    if read_for(cache, value, keywords.whole != 0, keywords.mode != FROM_THE_POOL, target):
        result = register_target(pool, target, keywords, bindings().registration_type)
    else:
        result = Object(DECLINED) if c.PyErr_Occurred() == 0 else 0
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
        serve_register(pool, argument(arguments, 0), keywords) if is_plain and fast_cache(pool) else DECLINED
    )
    return or_python(result, bindings().pool_register, pool, arguments, count, names)


@entry_point
def pool_register_range(pool: Object, arguments: int, count: int, names: Object) -> Object:
    if not poll_if_due():
        return 0
    keywords, target = scratch(Keywords), scratch(Target)
    if count == 2 and read_keywords(arguments, count, names, RANGE_KEYWORDS, keywords):
        set_bytes(
            target, size_argument(argument(arguments, 0)), size_argument(argument(arguments, 1)), FULL_ACCESS
        )
        target.owner = bindings().raw_owner
    is_plain = target.address != 0 and target.nbytes != 0
    kind = bindings().registration_type
    result = register_target(pool, target, keywords, kind) if is_plain and fast_cache(pool) else DECLINED
    return or_python(result, bindings().pool_register_range, pool, arguments, count, names)


@kernel
def stays_registered(handle: HandleFields) -> bool:
    index = index_of(hold_of(handle.ticket))
    state = region_at(index).state
    return (
        has_any(state, layout.VALID) and kind_of(state) != layout.SHARED and kind_of(state) != layout.PRIVATE
    )


@kernel
def try_release(value: Object) -> Object:
    """On a fenced device, Python asks whether a deregister would have to wait for a graph capture."""
    handle = at(HandleFields, value)
    cache = at(Cache, handle.table)
    if handle.ticket == 0 or not cache.open or (cache.is_fenced and not stays_registered(handle)):
        return DECLINED
    site = site_of(c.PyEval_GetFrame(), cache.num_callers)
    if site < 0:
        return 0
    if not end_registration(value, site, 0):
        return DECLINED
    return new_reference(bindings().none) if c.PyErr_Occurred() == 0 else 0


@entry_point
def registration_release(value: Object, arguments: int, count: int, names: Object) -> Object:
    result = try_release(value) if (count | int(names)) == 0 else DECLINED
    return or_python(result, bindings().registration_release, value, arguments, count, names)


@entry_point
def registration_exit(value: Object, arguments: int, count: int, names: Object) -> Object:
    return or_python(try_release(value), bindings().registration_exit, value, arguments, count, names)


@entry_point
def handle_enter(value: Object, arguments: int, count: int, names: Object) -> Object:
    return new_reference(value)
