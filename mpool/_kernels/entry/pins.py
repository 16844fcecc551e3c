"""`Pool.pin`: a permanent registration of an owner's whole allocation, which keeps nothing and ends with that owner."""

from mpool._kernels.cache.files import has_file_changed
from mpool._kernels.cache.hits import check_monitors, needs_monitor_check
from mpool._kernels.cache.owners import as_owner
from mpool._kernels.cache.releasing import end_pin, pin_of
from mpool._kernels.cache.storages import owner_of_whole
from mpool._kernels.compiler.decorators import builtin, entry_point, inlined, kernel
from mpool._kernels.compiler.intrinsics import at, bindings, scratch
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import argument, lock, new_reference, note_at, unlock
from mpool._kernels.core.bits import has_all, has_bit, kind_of
from mpool._kernels.core.polls import poll_if_due
from mpool._kernels.core.records import is_held
from mpool._kernels.core.tickets import hold_has, hold_in, hold_of, index_of, record_of, region_of
from mpool._kernels.entry.arguments import DECLINED, or_python
from mpool._kernels.entry.methods import cache_of_pool, fast_cache
from mpool._kernels.entry.objects import Target, read_for
from mpool._native import layout
from mpool._native.layout import AnyObject, Cache, HandleFields, HandleObject, Hold, Object, OwnerObject


@inlined
def serves_pin(cache: Cache, hold: Hold, access: int, owner: Object) -> bool:
    region, index = region_of(hold), index_of(hold)
    lock()
    needs_check = needs_monitor_check(cache, index, as_owner(owner))
    kinds = check_monitors(-1, as_owner(owner)) if needs_check else -1
    is_fresh = has_all(region.state, layout.VALID | (access << layout.ACCESS_SHIFT))
    is_fresh &= has_bit(kinds, kind_of(region.state)) & (region.cache == cache.number)
    is_fresh &= note_at(index).reason != layout.UNWATCHED  # Its monitor may have missed a change.
    is_fresh = is_fresh and (kind_of(region.state) < layout.IDENTIFIED or not has_file_changed(index))
    unlock()
    return is_fresh


@builtin
def current_pin(cache: Cache, owner: OwnerObject, access: int) -> AnyObject:
    """The owner's pin, if its regions are all fresh and allow this access. Otherwise it ends that pin, and is None."""
    value = pin_of(cache, owner) if cache.open else 0
    is_current = value != 0 and is_held(at(HandleFields, value).ticket)
    if is_current:
        pin = at(HandleFields, value)
        link = hold_of(pin.ticket)
        for position in range(c.PyList_Size(pin.parts) if link == 0 else 1):
            is_current &= serves_pin(cache, link or hold_in(pin.parts, position), access, owner)
    if value != 0 and not is_current:
        end_pin(cache, owner)
    return new_reference(value if is_current else bindings().none)


@inlined
def without_cover(hold: Hold) -> int:
    """A pin does not keep its pages mapped, so it must not vouch for a region that nothing watches."""
    region_of(hold).covering -= hold_has(hold, layout.COVERS)
    return int(hold) & ~layout.COVERS


@builtin
def begin_pin(cache: Cache, value: HandleObject) -> AnyObject:
    """Turns a registration into its owner's pin, unless another thread's has come first. Returns the one that is."""
    pin = at(HandleFields, value)
    owner, empty = as_owner(pin.owner), c.PyDict_New()  # First, since a collection may run other threads.
    if owner.pins == 0:
        owner.pins, empty = empty, 0
    c.Py_DecRef(empty)
    earlier = pin_of(cache, pin.owner)
    if earlier != 0 or not cache.open or owner.number <= 0:
        return new_reference(earlier or bindings().none)
    if owner.pins == 0 or c.PyDict_SetItem(owner.pins, cache.python, value) != 0:
        return 0
    owner.has_regions = 1
    record = record_of(pin.ticket)
    lock()
    record.state |= layout.PINNED
    record.link = without_cover(hold_of(pin.ticket))
    unlock()
    for position in range(c.PyList_Size(pin.parts) if pin.parts != 0 else 0):
        hold = hold_in(pin.parts, position)
        lock()
        bare = without_cover(hold)
        unlock()
        c.PyList_SetItem(pin.parts, position, c.PyLong_FromLongLong(bare))
    kept, pin.kept, pin.is_one_run = pin.kept, 0, True
    c.Py_DecRef(kept)
    return new_reference(value)


@builtin
def part_of_pin(value: HandleObject, address: int, nbytes: int, is_one_run: int) -> AnyObject:
    """A handle for some of a pin's bytes. It has a copy of the ticket, which nothing releases through it."""
    made = c.PyType_GenericAlloc(bindings().pin_type, 0)
    if made != 0:
        pin, part = at(HandleFields, value), at(HandleFields, made)
        part.table, part.ticket, part.address, part.nbytes = pin.table, pin.ticket, address, nbytes
        part.owner, part.parent = new_reference(pin.owner), new_reference(pin.parent)
        part.parts, part.is_one_run = new_reference(pin.parts), is_one_run
    return made


@kernel
def look_up_pin(cache: Cache, target: Target) -> Object:
    owner = owner_of_whole(target.owner)
    value = current_pin(cache, owner, target.allowed & cache.access)
    c.Py_DecRef(owner)
    if value == bindings().none:
        c.Py_DecRef(value)
        return DECLINED
    if at(HandleFields, value).nbytes == target.nbytes:
        return value
    part = part_of_pin(value, target.address, target.nbytes, True)
    c.Py_DecRef(value)
    return part


@entry_point
def pool_pin(pool: Object, arguments: int, count: int, names: Object) -> Object:
    if not poll_if_due():
        return 0
    cache, target, result = cache_of_pool(pool), scratch(Target), Object(DECLINED)
    if count == 1 and names == 0 and fast_cache(pool) and cache.has_work == 0:
        if read_for(cache, argument(arguments, 0), False, True, target) and target.is_in_order:
            result = look_up_pin(cache, target)
        elif c.PyErr_Occurred() != 0:
            result = 0
        c.Py_DecRef(target.owner)
        c.Py_DecRef(target.kept)
    return or_python(result, bindings().pool_pin, pool, arguments, count, names)
