"""The lock, the tables' accessors, and small services of the interpreter."""

from leakcheck._spi import RECORDS_OFFSET, BookHeader, Record
from mpool._kernels import externals as c
from mpool._kernels.externals import ArgumentPair, ObjectHead
from mpool._kernels.intrinsics import address_of, at, bindings, inlined, item, kernel, scratch, world
from mpool._native.layout import Node, Object, Region


@inlined
def lock() -> None:
    c.pthread_mutex_lock(world().address_of_lock)


@inlined
def unlock() -> None:
    c.pthread_mutex_unlock(world().address_of_lock)


@inlined
def region_at(index: int) -> Region:
    return item(Region, world().regions, index)


@inlined
def node_at(index: int) -> Node:
    return item(Node, world().nodes, index)


@inlined
def book() -> BookHeader:
    return at(BookHeader, world().book)


@inlined
def record_at(index: int) -> Record:
    return item(Record, world().book + RECORDS_OFFSET, index)


@inlined
def type_of(value: Object) -> Object:
    return at(ObjectHead, value).type


@inlined
def new_reference(value: Object) -> Object:
    c.Py_IncRef(value)
    return value


@kernel
def append_int(items: Object, value: int) -> None:
    number = c.PyLong_FromLongLong(value)
    c.PyList_Append(items, number)
    c.Py_DecRef(number)


@kernel
def call_with_two(function: Object, first: Object, second: Object) -> Object:
    arguments = scratch(ArgumentPair)
    arguments.first = first
    arguments.second = second
    return c.PyObject_Vectorcall(function, address_of(arguments), 2, 0)


@kernel
def is_tracing() -> bool:
    answer = c.PyObject_CallNoArgs(bindings().is_tracing)
    c.Py_DecRef(answer)
    return answer == bindings().true
