"""Finding the owner of an object's memory, and seeing it end. The GIL is held. `mpool._freshness.owners` explains.

A returned `Object` is a new reference, or 0 with an exception set.
"""

from mpool._kernels.cache.owner_ends import end_regions_of
from mpool._kernels.compiler.decorators import builtin, entry_point, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, bindings, call, item, load, scratch, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import call_method, call_with_two, lock, new_reference, type_of, unlock
from mpool._kernels.core.bits import has_any
from mpool._kernels.core.externals import PYBUF_ANY_CONTIGUOUS, PyBuffer
from mpool._kernels.core.records import damage_record, is_held
from mpool._kernels.core.tickets import slot_of
from mpool._native import layout
from mpool._native.layout import (
    ArrayFields,
    ArrayHandler,
    Cache,
    Extent,
    HandleFields,
    Object,
    OwnerFields,
    OwnerMemo,
    OwnerObject,
    StorageFields,
    Ticket,
)


@inlined
def as_owner(value: Object) -> OwnerFields:
    return at(OwnerFields, value)


@inlined
def is_instance(value: Object, kind: Object) -> bool:
    return type_of(value) == kind or (kind != 0 and c.PyType_IsSubtype(type_of(value), kind) != 0)


@inlined
def owner_memo(key: int) -> OwnerMemo:
    return item(
        OwnerMemo, bindings().address_of_owner_memos, ((key >> 4) ^ (key >> 12)) & (layout.MEMO_SLOTS - 1)
    )


@inlined
def known_owner(key: int) -> Object:
    """A borrowed reference, or 0."""
    memo = owner_memo(key)
    if memo.key != key or memo.owner == 0:
        boxed = c.PyLong_FromLongLong(key)
        memo.key, memo.owner = key, c.PyDict_GetItem(bindings().owners, boxed) if boxed != 0 else 0
        c.Py_DecRef(boxed)
    return memo.owner


@kernel
def forget_owner(key: int) -> None:
    owner_memo(key).owner = 0
    boxed = c.PyLong_FromLongLong(key)
    if boxed != 0:
        c.PyDict_DelItem(bindings().owners, boxed)
    c.Py_DecRef(boxed)


@kernel
def list_owner(key: int, value: Object) -> bool:
    owner_memo(key).owner = 0
    boxed = c.PyLong_FromLongLong(key)
    is_listed = boxed != 0 and c.PyDict_SetItem(bindings().owners, boxed, value) == 0
    c.Py_DecRef(boxed)
    return is_listed


@builtin
def ends_before_its_memory(value: OwnerObject) -> int:
    """Whether we hear of its end in time to deregister first. An mmap, for one, can be closed unseen."""
    owner = as_owner(value)
    return owner.number > 0 and (owner.form == layout.ARRAY_OWNER or owner.form == layout.STORAGE_OWNER)


@kernel
def end_owner_of_memory(value: Object, may_lend: bool) -> None:
    owner = as_owner(value)
    number = owner.number
    if number <= 0:
        return
    owner.number = layout.UNKNOWN_OWNER
    c.Py_IncRef(value)
    if known_owner(owner.key) == value:
        forget_owner(owner.key)
    reference, owner.reference = owner.reference, 0
    if owner.has_regions and tables().first_cache != 0:
        end_regions_of(value, number, may_lend or owner.is_guarded != 0)
    pins, owner.pins = owner.pins, 0
    c.Py_DecRef(pins)
    c.Py_DecRef(reference)
    c.Py_DecRef(value)


@builtin
def end_owner(value: OwnerObject) -> None:
    """Nothing hits through this owner again, and the regions that were kept for it go. A second call does nothing."""
    end_owner_of_memory(value, False)


@kernel
def begin_owner(value: Object) -> Object:
    """Numbers a new owner and lists it. If another thread has just done so for the same memory, returns that one."""
    owner = as_owner(value)
    earlier = new_reference(known_owner(owner.key))
    if earlier != 0 and as_owner(earlier).start == owner.start and as_owner(earlier).end == owner.end:
        reference, owner.reference = owner.reference, 0
        c.Py_DecRef(reference)
        return earlier
    is_listed = list_owner(owner.key, value)
    if is_listed:
        bindings().last_owner_number += 1
        owner.number = bindings().last_owner_number
    if earlier != 0:
        end_owner(earlier)
        c.Py_DecRef(earlier)
    return new_reference(value) if is_listed else 0


@builtin
def observe(observed: Object, form: int, start: int, end: int, memory: Object) -> OwnerObject:
    """A new owner, which ends with this object. `memory` is None for the host's."""
    made = c.PyType_GenericAlloc(bindings().owner_type, 0)
    if made == 0:
        return 0
    owner = as_owner(made)
    owner.form, owner.key, owner.start, owner.end = form, int(observed), start, end
    owner.memory = new_reference(memory) if memory != bindings().none else 0
    owner.reference = c.PyWeakref_NewRef(observed, made)
    listed = begin_owner(made) if owner.reference != 0 else 0
    c.Py_DecRef(made)
    return listed


@entry_point
def owner_died(value: Object, arguments: int, count: int, names: Object) -> Object:
    """An Owner's `__call__`, which makes it the callback of its own weak reference."""
    end_owner(value)
    return new_reference(bindings().none)


@kernel
def take_integer(value: Object) -> int:
    """Consumes the result of a call. -1 if the call failed, whose exception is dropped."""
    number = c.PyLong_AsSsize_t(value) if value != 0 else -1
    c.Py_DecRef(value)
    if number == -1:
        c.PyErr_Clear()
    return number


@inlined
def fields_of(storage: int) -> StorageFields:
    return at(StorageFields, load(storage + bindings().storage_offset))


@inlined
def locate_storage(storage: Object, extent: Extent) -> None:
    if bindings().storage_offset != 0:
        extent.start = fields_of(int(storage)).data
        extent.end = extent.start + fields_of(int(storage)).nbytes
    else:
        extent.start = take_integer(c.PyObject_CallOneArg(bindings().storage_data_ptr, storage))
        extent.end = extent.start + take_integer(c.PyObject_CallOneArg(bindings().storage_nbytes, storage))


@kernel
def has_same_extent(owner: OwnerFields, value: Object) -> bool:
    if owner.form == layout.STORAGE_OWNER:
        extent = scratch(Extent)
        locate_storage(value, extent)
        return extent.start == owner.start and extent.end == owner.end
    view = scratch(PyBuffer)
    if c.PyObject_GetBuffer(value, view, PYBUF_ANY_CONTIGUOUS) != 0:
        c.PyErr_Clear()
        return False
    is_same = view.buf == owner.start and view.len == owner.end - owner.start
    c.PyBuffer_Release(view)
    return is_same


@inlined
def ask_tensor(tensor: Object, method: Object, name: Object) -> Object:
    """Calls a method with no arguments. A subclass may have its own, so there it is looked up by name."""
    if type_of(tensor) == bindings().tensor_type:
        return c.PyObject_CallOneArg(method, tensor)
    return call_method(name, tensor, 0, 0)


@inlined
def storage_of(tensor: Object) -> Object:
    return ask_tensor(tensor, bindings().tensor_storage, bindings().name_untyped_storage)


@builtin
def check_owner(value: OwnerObject) -> int:
    """Whether the owner's memory is still where it was. One that was moved, resized or closed unseen is ended."""
    owner = as_owner(value)
    is_same = owner.number > 0
    if is_same and (owner.form == layout.STORAGE_OWNER or owner.form == layout.BUFFER_OWNER):
        # Through the weak reference, which gives None while another thread is in the middle of freeing the object.
        observed = c.PyObject_CallNoArgs(owner.reference)
        is_same = observed != bindings().none and has_same_extent(owner, observed)
        c.Py_DecRef(observed)
    if not is_same:
        end_owner(value)
    return is_same


@kernel
def wrap_allocator(array: ArrayFields) -> bool:
    """Points the array's allocator slot at our wrapper of what was there. Python code may run in here."""
    wrapper = c.PyDict_GetItem(bindings().array_handlers, array.mem_handler)
    if wrapper == 0:
        made = c.PyObject_CallOneArg(bindings().wrap_array_handler, array.mem_handler)
        c.Py_DecRef(made)
        return made != 0 and wrap_allocator(array)
    handler, array.mem_handler = array.mem_handler, new_reference(wrapper)
    c.Py_DecRef(handler)
    return True


@kernel
def owner_of_array(value: Object) -> Object:
    """For an array that owns its data."""
    array = at(ArrayFields, value)
    known = known_owner(array.data)
    if known != 0:
        if c.PyDict_GetItem(bindings().array_handlers, array.mem_handler) == array.mem_handler:
            return new_reference(known)
        end_owner(known)  # Of an earlier array, whose data C code took over and freed.
    if not wrap_allocator(array):
        return 0
    made = c.PyType_GenericAlloc(bindings().owner_type, 0)
    if made == 0:
        return 0
    owner = as_owner(made)
    nbytes = take_integer(c.PyObject_GetAttr(value, bindings().name_nbytes))
    owner.form = layout.ARRAY_OWNER
    owner.key = owner.start = array.data
    owner.end = array.data + nbytes
    listed = begin_owner(made)
    c.Py_DecRef(made)
    return listed


@kernel
def owner_of_root(root: Object, view: Object) -> Object:
    """For any other object at the root of a chain of views. `view` is the last of those views, or None."""
    for candidate in (root, view):
        known = new_reference(known_owner(int(candidate)))
        if known != 0 and as_owner(known).form != layout.DESCRIBED_OWNER and check_owner(known):
            return known
        c.Py_DecRef(known)
    return call_with_two(bindings().adopt_owner, root, view)


@kernel
def owner_of_host_storage(storage: Object) -> Object:
    """The same with no Python, which a fresh tensor has no time for."""
    if type_of(storage) != bindings().storage_type:
        return owner_of_root(storage, bindings().none)
    known, extent = known_owner(int(storage)), scratch(Extent)
    locate_storage(storage, extent)
    if known != 0 and as_owner(known).start == extent.start and as_owner(known).end == extent.end:
        return new_reference(known)
    if known != 0:
        return owner_of_root(storage, bindings().none)
    if not 0 < extent.start < extent.end < layout.HOST_LIMIT // 2:
        return new_reference(bindings().unknown_owner)
    return observe(storage, layout.STORAGE_OWNER, extent.start, extent.end, bindings().none)


@builtin
def follow_views(value: Object, view: Object, is_needed: int) -> OwnerObject:
    """`view` is the array or memoryview that led to `value`, or None."""
    names = bindings()
    while is_instance(value, names.plain_array_type):
        array = at(ArrayFields, value)
        if has_any(array.flags, layout.ARRAY_OWNS_DATA) and array.mem_handler != 0:
            return owner_of_array(value)
        view, value = value, array.base or names.none
    kind = type_of(value)
    is_ownerless = kind == names.bytes_type or kind == names.bytearray_type or value == names.none
    # A memoryview of such an object is usually made for one call, so observing it would cost more than it saves.
    is_passing = view == names.none or (type_of(view) == names.memoryview_type and not is_needed)
    if kind in (names.lease_type, names.block_type) or (is_ownerless and is_passing):
        return new_reference(names.unknown_owner)
    if kind == names.memoryview_type:
        below = c.PyObject_GetAttr(value, names.name_obj)
        if below == 0:  # The view that an array was made from has been released.
            c.PyErr_Clear()
            return new_reference(names.unknown_owner)
        owner = follow_views(below, value, is_needed or view != names.none)
    elif is_instance(value, names.tensor_type):
        below = storage_of(value)
        owner = owner_of_root(below, names.none) if below != 0 else 0
    else:
        return owner_of_root(value, view)
    c.Py_DecRef(below)
    return owner


@builtin
def find_owner(value: Object, start: int, end: int, is_needed: int) -> OwnerObject:
    """The owner of these bytes of an object, or else the unknown owner. Python code may run in here."""
    found = follow_views(value, bindings().none, is_needed)
    if found == 0 or (as_owner(found).start <= start and end <= as_owner(found).end):
        return found
    c.Py_DecRef(found)
    return new_reference(bindings().unknown_owner)


@kernel
def array_data_ends(inner: ArrayHandler, data: int) -> bool:
    """Ends the array's owner. Returns True if its memory is on loan, in which case the last loan frees it."""
    # After the interpreter's end, a C++ destructor may still drop an array. No cache is open by then.
    value = new_reference(known_owner(data)) if c.Py_IsInitialized() else 0
    if value == 0:
        return False
    owner = as_owner(value)
    if owner.is_guarded:
        forget_owner(data)
        owner.is_guarded = 0
    end_owner_of_memory(value, True)
    is_lent = owner.loans != 0
    owner.allocator = address_of(inner) if is_lent else 0
    c.Py_DecRef(value)
    return is_lent


@entry_point
def end_loan(loan: Object, arguments: int, count: int, names: Object) -> Object:
    """An ArrayLoan's `__del__`."""
    owner = as_owner(at(HandleFields, loan).owner)
    if address_of(owner) != 0:
        owner.loans -= 1
        if owner.loans == 0 and owner.allocator != 0:
            inner = at(ArrayHandler, owner.allocator)
            call(inner.free, inner.context, owner.start, owner.end - owner.start)
    return new_reference(bindings().none)


# The four functions of our wrapper of a numpy allocator, whose context is the allocator that it wraps.


@entry_point
def array_malloc(inner: ArrayHandler, nbytes: int) -> int:
    return call(inner.malloc, inner.context, nbytes, 0)


@entry_point
def array_calloc(inner: ArrayHandler, count: int, nbytes: int) -> int:
    return call(inner.calloc, inner.context, count, nbytes)


@entry_point
def array_realloc(inner: ArrayHandler, data: int, nbytes: int) -> int:
    known = new_reference(known_owner(data)) if c.Py_IsInitialized() else 0
    if known == 0:
        return call(inner.realloc, inner.context, data, nbytes)
    # If the old place turns out to be on loan, the array moves out of it. That must not fail once its owner has ended.
    owner, moved = as_owner(known), call(inner.malloc, inner.context, nbytes, 0)
    if moved != 0 and array_data_ends(inner, data):
        c.memcpy(moved, data, min(nbytes, owner.end - data))
    elif moved != 0:
        call(inner.free, inner.context, moved, nbytes)
        moved = call(inner.realloc, inner.context, data, nbytes)
    c.Py_DecRef(known)
    return moved


@entry_point
def array_free(inner: ArrayHandler, data: int, nbytes: int) -> None:
    if not array_data_ends(inner, data):
        call(inner.free, inner.context, data, nbytes)


@kernel
def report_if_moved(value: OwnerObject, cache: Cache, ticket: Ticket) -> None:
    """Called as a registration ends. A holder cannot stop every way of resizing an array or a storage."""
    owner, form = as_owner(value), as_owner(value).form
    # Until its owner has ended, a storage's fields can be read, so its weak reference need not be asked.
    is_readable = form == layout.STORAGE_OWNER and owner.number > 0 and bindings().storage_offset != 0
    if is_readable and has_same_extent(owner, Object(owner.key)):
        return
    if (form == layout.ARRAY_OWNER or form == layout.STORAGE_OWNER) and not check_owner(value):
        lock()
        if is_held(ticket):
            damage_record(slot_of(ticket), True)
            cache.has_work |= layout.WORK_NOW
        unlock()
