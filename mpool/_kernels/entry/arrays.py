"""`empty`, and our numpy allocator. `mpool._heap.arrays` explains them.

An array owns its data, as any other does. `Bindings.pooled_arrays` keeps that data's block until numpy frees it.
"""

import ctypes
from typing import Annotated, Any

from leakcheck._spi import I64, PERMANENT, Struct, c_struct
from mpool._kernels.compiler.decorators import builtin, entry_point, inlined, kernel
from mpool._kernels.compiler.intrinsics import (
    address_of,
    at,
    bindings,
    call,
    call_with_eight,
    highest_bit,
    scratch,
    store,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import argument, new_reference, type_of
from mpool._kernels.core.bits import has_any
from mpool._kernels.core.callbacks import RaisedError, ask_aside, postpone_error, take_error
from mpool._kernels.core.polls import poll_if_due
from mpool._kernels.entry.arguments import (
    DECLINED,
    TAKES_ALIGNMENT,
    TAKES_DTYPE,
    TAKES_LABEL,
    TAKES_TIMEOUT,
    Keywords,
    or_python,
    read_keywords,
    size_argument,
)
from mpool._kernels.entry.block_methods import calling_site, fast_heap, heap_of, new_block
from mpool._native import layout
from mpool._native.layout import ArrayFields, ArrayHandler, HandleFields, Object

MOST_DIMENSIONS = 64
TUPLE_SUBCLASS = 1 << 26
C_ARRAY = 0x501  # numpy's flags for an array that is contiguous, aligned and writeable.


@c_struct
class Shape(Struct):
    ndim: I64
    sizes: Annotated[Any, ctypes.c_int64 * MOST_DIMENSIONS]


@c_struct
class Found(Struct):
    value: Object


@kernel
def read_shape(value: Object, itemsize: int, shape: Shape) -> int:
    """Returns the bytes that an integer or a tuple of them stands for. 0 if there are none, or it is unusual."""
    is_tuple = has_any(c.PyType_GetFlags(type_of(value)), TUPLE_SUBCLASS)
    shape.ndim = c.PyTuple_Size(value) if is_tuple else 1
    if shape.ndim > MOST_DIMENSIONS:
        return 0
    nbytes = itemsize
    for axis in range(shape.ndim):
        size = size_argument(c.PyTuple_GetItem(value, axis) if is_tuple else value)
        if size == 0 or highest_bit(size) + highest_bit(nbytes) > highest_bit(layout.LARGEST_BLOCK):
            return 0
        store(shape.address_of_sizes + 8 * axis, size)
        nbytes *= size
    return nbytes


@kernel
def keep_for_array(block: Object) -> bool:
    earlier = bindings().newest_pooled
    if earlier != 0:
        key = c.PyLong_FromLongLong(at(HandleFields, earlier).address)
        is_kept = key != 0 and c.PyDict_SetItem(bindings().pooled_arrays, key, earlier) == 0
        c.Py_DecRef(key)
        if not is_kept:
            return False
    bindings().newest_pooled = new_reference(block)
    c.Py_DecRef(earlier)
    return True


@kernel
def block_of_array(data: int, is_taken: bool) -> Object:
    """A new reference, or 0 if the data is not a heap's. With `is_taken`, the array keeps the block no longer."""
    block = bindings().newest_pooled
    if block != 0 and at(HandleFields, block).address == data:
        if is_taken:
            bindings().newest_pooled = 0
        return block if is_taken else new_reference(block)
    key = c.PyLong_FromLongLong(data)
    block = new_reference(c.PyDict_GetItem(bindings().pooled_arrays, key)) if key != 0 else 0
    if block != 0 and is_taken:
        c.PyDict_DelItem(bindings().pooled_arrays, key)
    c.Py_DecRef(key)
    return block


@kernel
def new_array(block: Object, item_type: Object, shape: Shape) -> Object:
    known, data = bindings(), at(HandleFields, block).address
    sizes, descr, kind = shape.address_of_sizes, int(new_reference(item_type)), int(known.array_type)
    array = Object(call_with_eight(known.new_array, kind, descr, shape.ndim, sizes, 0, data, C_ARRAY, 0))
    if array == 0 or not keep_for_array(block):
        c.Py_DecRef(array)
        return 0
    at(ArrayFields, array).flags |= layout.ARRAY_OWNS_DATA
    at(ArrayFields, array).mem_handler = new_reference(known.pooled_handler)
    return array


@builtin
def array_over(block: Object, item_type: Object, dimensions: Object) -> Object:
    """An array that owns an AutomaticBlock. Python has checked that the dimensions fit it."""
    shape = scratch(Shape)
    read_shape(dimensions, 1, shape)
    return new_array(block, item_type, shape)


@c_struct
class TensorArguments(Struct):
    block: Object
    dtype: Object
    shape: Object


@inlined
def new_automatic_block(this: Object, nbytes: int, keywords: Keywords) -> Object:
    """Returns as `new_block` does."""
    keywords.flags = PERMANENT | layout.AUTOMATIC_BLOCK
    block = new_block(this, bindings().automatic_type, nbytes, keywords, calling_site(this))
    if block > 0:
        at(HandleFields, block).kept = new_reference(this)
    return block


@kernel
def serve_empty(this: Object, arguments: int, count: int, names: Object) -> Object:
    keywords, shape = scratch(Keywords), scratch(Shape)
    taken = TAKES_ALIGNMENT | TAKES_LABEL | TAKES_TIMEOUT | (TAKES_DTYPE * (count == 1))
    if not poll_if_due():
        return 0
    if not (1 <= count <= 2 and fast_heap(this) and read_keywords(arguments, count, names, taken, keywords)):
        return DECLINED
    dtype = argument(arguments, 1) if count == 2 else keywords.dtype
    facts = c.PyDict_GetItem(bindings().item_types, dtype) if dtype != 0 else 0
    if facts == 0 or not fast_heap(this) or heap_of(this).on_device:
        return DECLINED
    nbytes = read_shape(argument(arguments, 0), c.PyLong_AsLongLong(c.PyTuple_GetItem(facts, 0)), shape)
    block = new_automatic_block(this, nbytes, keywords)
    if block <= 0:
        return Object(DECLINED) if block != 0 else 0
    item_type = c.PyTuple_GetItem(facts, 1)
    if item_type != bindings().none:
        # Two dtypes can be equal and still differ, as in their metadata.
        result = new_array(block, dtype if type_of(dtype) == type_of(item_type) else item_type, shape)
    else:
        given = scratch(TensorArguments)
        given.block = block
        given.dtype = dtype
        given.shape = argument(arguments, 0)
        result = c.PyObject_Vectorcall(bindings().tensor_over, address_of(given), 3, 0)
    c.Py_DecRef(block)
    return result


@entry_point
def heap_empty(this: Object, arguments: int, count: int, names: Object) -> Object:
    result = serve_empty(this, arguments, count, names)
    return or_python(result, bindings().heap_empty, this, arguments, count, names)


@kernel
def data_from(source: Object, nbytes: int) -> int:
    """New data for an array, or 0. `source` has a heap as its `kept`, and a label as its `flags`."""
    this, block = at(HandleFields, source).kept, DECLINED
    if fast_heap(this) and c.PyErr_Occurred() == 0:
        keywords = scratch(Keywords)
        keywords.alignment = layout.MIN_ALIGNMENT
        keywords.label = at(HandleFields, source).flags
        block = new_automatic_block(this, nbytes, keywords)
        if block == 0:
            error = scratch(RaisedError)
            take_error(error)
            postpone_error(bindings().make_array_room, error)
    if block == DECLINED:
        block = ask_aside(bindings().make_array_room, source, nbytes, False)
    if block <= 0:
        return 0
    data = at(HandleFields, block).address if block != bindings().none and keep_for_array(block) else 0
    c.Py_DecRef(block)
    return data


@kernel
def data_in_context(nbytes: int) -> int:
    """New data from the heap that `numpy_allocator` chose, or 0. numpy does not always hold the GIL."""
    if not c.Py_IsInitialized():
        return 0
    state, found, data = c.PyGILState_Ensure(), scratch(Found), 0
    c.PyContextVar_Get(bindings().array_source, bindings().none, found.address_of_value)
    if found.value != bindings().none and nbytes >= at(HandleFields, found.value).nbytes:
        data = data_from(found.value, nbytes)
    c.Py_DecRef(found.value)
    c.PyGILState_Release(state)
    return data


# The four functions of our numpy allocator, whose context is numpy's own.


@entry_point
def pooled_malloc(ordinary: ArrayHandler, nbytes: int) -> int:
    return data_in_context(nbytes) or call(ordinary.malloc, ordinary.context, nbytes, 0)


@entry_point
def pooled_calloc(ordinary: ArrayHandler, count: int, itemsize: int) -> int:
    data = data_in_context(count * itemsize)  # numpy has checked that this does not overflow.
    return (
        c.memset(data, 0, count * itemsize)
        if data != 0
        else call(ordinary.calloc, ordinary.context, count, itemsize)
    )


@entry_point
def pooled_realloc(ordinary: ArrayHandler, data: int, nbytes: int) -> int:
    if not c.Py_IsInitialized():
        return 0
    state = c.PyGILState_Ensure()
    block = block_of_array(data, False)
    if block != 0:
        moved = data_from(block, nbytes) or call(ordinary.malloc, ordinary.context, nbytes, 0)
        if moved != 0:
            c.memcpy(moved, data, min(nbytes, at(HandleFields, block).nbytes))
            c.Py_DecRef(block_of_array(data, True))
        c.Py_DecRef(block)
    else:
        # We are not told how many bytes it had, so numpy resizes it first.
        moved = call(ordinary.realloc, ordinary.context, data, nbytes)
        pooled = data_in_context(nbytes) if moved != 0 else 0
        if pooled != 0:
            c.memcpy(pooled, moved, nbytes)
            call(ordinary.free, ordinary.context, moved, nbytes)
            moved = pooled
    c.PyGILState_Release(state)
    return moved


@entry_point
def pooled_free(ordinary: ArrayHandler, data: int, nbytes: int) -> None:
    if not c.Py_IsInitialized():  # The process is ending, and whose data this is cannot be looked up.
        return
    state = c.PyGILState_Ensure()
    block = block_of_array(data, True)
    c.Py_DecRef(block)
    c.PyGILState_Release(state)
    if block == 0:
        call(ordinary.free, ordinary.context, data, nbytes)
