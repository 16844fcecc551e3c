"""The getters of a Registration that is one region of host memory. Each hands any other to its Python getter."""

from mpool._kernels.cache.keys import key_of, memo_for, remember
from mpool._kernels.cache.owners import ask_tensor
from mpool._kernels.compiler.decorators import builtin, inlined
from mpool._kernels.compiler.intrinsics import at, bindings, store
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import call_method, new_reference, new_tuple, node_at, region_at, type_of
from mpool._kernels.core.bits import has_any
from mpool._kernels.core.records import is_held
from mpool._kernels.core.tickets import hold_of, index_of, record_of
from mpool._native import layout
from mpool._native.layout import (
    AnyObject,
    ArrayFields,
    Cache,
    HandleFields,
    HandleObject,
    Object,
    RegionIndex,
)

IS_TUPLE = 1 << 26


@inlined
def only_region(value: HandleObject) -> RegionIndex:
    """0 if it has several, or no key."""
    handle = at(HandleFields, value)
    cache = at(Cache, handle.table)
    if handle.ticket == 0 or not cache.open or not is_held(handle.ticket):
        return 0
    index = index_of(hold_of(handle.ticket))
    is_stale_pin = has_any(record_of(handle.ticket).state, layout.PINNED) and not has_any(
        region_at(index).state, layout.VALID
    )
    return index if region_at(index).cache == cache.number and not is_stale_pin else 0


@builtin
def registration_key(value: HandleObject) -> AnyObject:
    index = only_region(value)
    return key_of(index) if index != 0 else c.PyObject_CallOneArg(bindings().registration_key, value)


@builtin
def registration_generation(value: HandleObject) -> AnyObject:
    index = only_region(value)
    if index == 0:
        return c.PyObject_CallOneArg(bindings().registration_generation, value)
    return c.PyLong_FromLongLong(node_at(index).serial)


@builtin
def registration_offset(value: HandleObject) -> AnyObject:
    index = only_region(value)
    if index == 0:
        return c.PyObject_CallOneArg(bindings().registration_offset, value)
    return c.PyLong_FromLongLong(at(HandleFields, value).address - region_at(index).start)


@builtin
def registration_address(value: HandleObject) -> AnyObject:
    if at(HandleFields, value).address >= layout.HOST_LIMIT:
        return c.PyObject_CallOneArg(bindings().registration_address, value)
    return c.PyLong_FromLongLong(at(HandleFields, value).address)


@builtin
def registration_segments(value: HandleObject) -> AnyObject:
    index = only_region(value)
    start, end, serial = region_at(index).start, region_at(index).end, node_at(index).serial
    if index == 0 or start >= layout.HOST_LIMIT:
        return c.PyObject_CallOneArg(bindings().registration_segments, value)
    if memo_for(serial).serial == serial and memo_for(serial).segments != 0:
        return new_reference(memo_for(serial).segments)
    is_numbers = (region_at(index).state & layout.KEY_FORM) != layout.OBJECT_KEY
    key = key_of(index)
    segment = new_tuple(bindings().segment_type, 3) if key != 0 else 0
    if segment == 0:
        c.Py_DecRef(key)
        return 0
    c.PyTuple_SetItem(segment, 0, c.PyLong_FromLongLong(start))
    c.PyTuple_SetItem(segment, 1, c.PyLong_FromLongLong(end - start))
    c.PyTuple_SetItem(segment, 2, key)
    generation = c.PyLong_FromLongLong(serial)
    is_set = generation != 0 and c.PyObject_SetAttr(segment, bindings().name_generation, generation) == 0
    c.Py_DecRef(generation)
    segments = c.PyTuple_New(1) if is_set else 0
    if segments == 0:
        c.Py_DecRef(segment)
    else:
        c.PyTuple_SetItem(segments, 0, segment)
        if is_numbers:
            remember(serial, key, segments)
    return segments


@inlined
def is_negative_view(kept: Object) -> bool:
    """DLPack does not say. A `kept` that is a tuple has a tensor first. An exception counts as yes, and stays set."""
    if kept == 0 or not has_any(c.PyType_GetFlags(type_of(kept)), IS_TUPLE):
        return False
    answer = ask_tensor(c.PyTuple_GetItem(kept, 0), bindings().tensor_is_neg, bindings().name_is_neg)
    c.Py_DecRef(answer)
    return answer != bindings().false


@builtin
def registration_runs(value: HandleObject) -> AnyObject:
    handle = at(HandleFields, value)
    is_plain = handle.is_one_run != 0 and bindings().one_run != 0 and handle.address < layout.HOST_LIMIT
    if not is_plain or only_region(value) == 0 or is_negative_view(handle.kept):
        return c.PyObject_CallOneArg(bindings().registration_runs, value) if c.PyErr_Occurred() == 0 else 0
    runs = call_method(bindings().name_copy, bindings().one_run, 0, 0)
    if runs != 0:
        store(at(ArrayFields, runs).data, handle.address)
        store(at(ArrayFields, runs).data + 8, handle.nbytes)
    return runs


@builtin
def has_record(value: HandleObject) -> int:
    """A part of a pin has only a copy of the ticket, so the record must be asked."""
    return is_held(at(HandleFields, value).ticket)
