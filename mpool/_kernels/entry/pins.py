"""`Pool.pin`: a permanent registration of an owner's whole allocation, which keeps nothing and ends with that owner."""

from leakcheck._spi import PERMANENT
from mpool._kernels.cache.deregistering import finish_work
from mpool._kernels.cache.files import has_file_changed
from mpool._kernels.cache.hits import check_monitors, needs_monitor_check
from mpool._kernels.cache.owners import as_owner, is_instance
from mpool._kernels.cache.releasing import end_pin, pin_of
from mpool._kernels.cache.storages import owner_of_whole
from mpool._kernels.compiler.decorators import builtin, entry_point, inlined, outlined
from mpool._kernels.compiler.intrinsics import at, bindings, scratch
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import argument, lock, new_reference, note_at, unlock
from mpool._kernels.core.bits import has_all, has_bit, kind_of
from mpool._kernels.core.polls import poll_if_due
from mpool._kernels.core.records import is_held
from mpool._kernels.core.tickets import hold_has, hold_in, hold_of, index_of, record_of, region_of
from mpool._kernels.entry.arguments import DECLINED, FROM_THE_POOL, Keywords, or_python
from mpool._kernels.entry.methods import cache_of_pool, fast_cache, register_target
from mpool._kernels.entry.objects import Target, read_for, set_bytes
from mpool._kernels.entry.properties import is_negative_view
from mpool._kernels.entry.requests import abandon, end_registration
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
def part_of_pin(value: HandleObject, address: int, nbytes: int, order: Object) -> AnyObject:
    """A handle for some of a pin's bytes. It has a copy of the ticket, which nothing releases through it."""
    made = c.PyType_GenericAlloc(bindings().pin_type, 0)
    if made != 0:
        pin, part = at(HandleFields, value), at(HandleFields, made)
        part.table, part.ticket, part.address, part.nbytes = pin.table, pin.ticket, address, nbytes
        part.owner, part.parent = new_reference(pin.owner), new_reference(pin.parent)
        part.parts, part.kept = new_reference(pin.parts), new_reference(order)
        part.is_one_run = order == bindings().none
    return made


@outlined
def make_pin(pool: Object, target: Target, owner: Object) -> Object:
    """For a tensor. Returns as `current_pin` does, or 0 with an exception set."""
    cache, whole, keywords = cache_of_pool(pool), scratch(Target), scratch(Keywords)
    set_bytes(whole, as_owner(owner).start, as_owner(owner).end - as_owner(owner).start, target.allowed)
    whole.kept, whole.owner = target.kept, owner
    keywords.access, keywords.mode, keywords.flags = FROM_THE_POOL, FROM_THE_POOL, PERMANENT
    value = register_target(pool, whole, keywords, bindings().pin_type)
    if value == 0:
        return 0
    found = begin_pin(cache, value)
    if found == 0:
        abandon(value)
    elif found != value:
        end_registration(value, 0, 0)
    c.Py_DecRef(found)
    c.Py_DecRef(value)
    return current_pin(cache, owner, target.allowed & cache.access) if c.PyErr_Occurred() == 0 else 0


@inlined
def pin_target(pool: Object, target: Target, is_tensor: bool) -> Object:
    # Asked first, since other threads may run meanwhile.
    is_in_order = target.is_in_order and not (is_tensor and is_negative_view(target.kept))
    needs_order = not is_in_order and c.PyErr_Occurred() == 0
    order = c.PyObject_CallOneArg(bindings().order_of, target.kept) if needs_order else 0
    if order == 0 and not is_in_order:
        return 0
    cache, owner = cache_of_pool(pool), owner_of_whole(target.owner)
    value = current_pin(cache, owner, target.allowed & cache.access)
    if value == bindings().none and is_tensor and cache.mode != layout.OFF_MODE and fast_cache(pool):
        c.Py_DecRef(value)
        value = make_pin(pool, target, owner)
    if value == 0 or value == bindings().none:
        result = Object(DECLINED) if value != 0 else 0
    elif (order == 0 or order == bindings().none) and at(HandleFields, value).nbytes == target.nbytes:
        result, value = value, 0
    else:
        result = part_of_pin(value, target.address, target.nbytes, order or bindings().none)
    for each in (value, owner, order):
        if each != 0:
            c.Py_DecRef(each)
    return result


@entry_point
def pool_pin(pool: Object, arguments: int, count: int, names: Object) -> Object:
    if not poll_if_due():
        return 0
    cache, target, result = cache_of_pool(pool), scratch(Target), Object(DECLINED)
    if count == 1 and names == 0 and fast_cache(pool):
        value = argument(arguments, 0)
        is_tensor = is_instance(value, bindings().tensor_type)
        if cache.has_work != 0:
            finish_work(cache, False)
        if c.PyErr_Occurred() == 0 and read_for(cache, value, is_tensor, True, target):
            result = pin_target(pool, target, is_tensor) if is_tensor or target.is_in_order else DECLINED
        elif c.PyErr_Occurred() != 0:
            result = 0
        c.Py_DecRef(target.owner)
        c.Py_DecRef(target.kept)
    return or_python(result, bindings().pool_pin, pool, arguments, count, names)
