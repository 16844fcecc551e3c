"""The lock, the tables' accessors, and small services of the interpreter."""

from leakcheck._spi import RECORDS_OFFSET, Record, RecordTableHeader
from mpool._kernels.compiler.assertions import CHECKED, require
from mpool._kernels.compiler.decorators import builtin, drops_lock, inlined, kernel, takes_lock
from mpool._kernels.compiler.intrinsics import (
    address_of,
    at,
    bindings,
    item,
    load,
    load32,
    scratch,
    store,
    tables,
    this_thread,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core.externals import ArgumentPair, ObjectHead, __errno_location
from mpool._native.layout import Node, Object, Region, RegionIndex, RegionNote


@inlined
def require_lock() -> None:
    require(tables().lock_holder == this_thread(), "this thread holds the lock")


@inlined
def require_no_lock() -> None:
    require(
        tables().lock_holder != this_thread(),
        "the lock is not held while locking, allocating or running Python",
    )


@takes_lock
@inlined
def lock() -> None:
    require_no_lock()
    c.pthread_mutex_lock(tables().address_of_lock)
    if CHECKED:
        tables().lock_holder = this_thread()


@drops_lock
@inlined
def unlock() -> None:
    require_lock()
    if CHECKED:
        tables().lock_holder = 0
    c.pthread_mutex_unlock(tables().address_of_lock)


@inlined
def region_at(index: RegionIndex) -> Region:
    return item(Region, tables().regions, int(index))


@inlined
def node_at(index: RegionIndex) -> Node:
    return item(Node, tables().nodes, int(index))


@inlined
def note_at(index: RegionIndex) -> RegionNote:
    return item(RegionNote, tables().region_notes, int(index))


@inlined
def records_header() -> RecordTableHeader:
    return at(RecordTableHeader, tables().records)


@inlined
def record_at(index: int) -> Record:
    return item(Record, tables().records + RECORDS_OFFSET, index)


@inlined
def type_of(value: Object) -> Object:
    return at(ObjectHead, value).type


@inlined
def argument(arguments: int, position: int) -> Object:
    return Object(load(arguments + 8 * position))


@inlined
def new_reference(value: Object) -> Object:
    c.Py_IncRef(value)
    return value


@kernel
def append_int(items: Object, value: int) -> None:
    require_no_lock()
    number = c.PyLong_FromLongLong(value)
    c.PyList_Append(items, number)
    c.Py_DecRef(number)


@kernel
def call_with_two(function: Object, first: Object, second: Object) -> Object:
    require_no_lock()
    arguments = scratch(ArgumentPair)
    arguments.first = first
    arguments.second = second
    return c.PyObject_Vectorcall(function, address_of(arguments), 2, 0)


@kernel
def ask(function: Object, value: Object, number: int) -> int:
    """Calls `function(value, number)`. Returns its integer, 0 for None, or -1 with an exception set."""
    boxed = c.PyLong_FromLongLong(number)
    result = call_with_two(function, value, boxed) if boxed != 0 else 0
    answer = -1 if result == 0 else 0 if result == bindings().none else c.PyLong_AsLongLong(result)
    c.Py_DecRef(boxed)
    c.Py_DecRef(result)
    return answer


@kernel
def call_method(name: Object, value: Object, first: Object, second: Object) -> Object:
    """An argument that is 0 is left out."""
    require_no_lock()
    arguments = scratch(ArgumentPair)
    arguments.first = value
    arguments.second = first
    arguments.third = second
    return c.PyObject_VectorcallMethod(name, address_of(arguments), 1 + (first != 0) + (second != 0), 0)


@kernel
def is_tracing() -> bool:
    answer = c.PyObject_CallNoArgs(bindings().is_tracing)
    c.Py_DecRef(answer)
    return answer == bindings().true


@kernel
def new_tuple(tuple_type: Object, length: int) -> Object:
    """An instance of a subclass of tuple, whose items the caller must set. 0 with an exception set, on failure."""
    require_no_lock()
    value = c.PyType_GenericAlloc(tuple_type, length)
    if value != 0 and bindings().tuple_hash_offset != 0:
        store(int(value) + bindings().tuple_hash_offset, -1)
    return value


@inlined
def last_errno() -> int:
    return load32(__errno_location())


@inlined
def owner_link(index: RegionIndex) -> int:
    """The address of the word that says which owner a region was made for."""
    return tables().region_owners + 8 * int(index)


@kernel
def wake_reaper() -> None:
    """The lock is held. A semaphore is no descriptor, so the program cannot close it."""
    if not tables().reaper_is_woken:
        tables().reaper_is_woken = 1
        c.sem_post(tables().address_of_reaper_semaphore)


@builtin
def rearm_reaper() -> None:
    """The reaper calls this before it looks for work, so that any work that it then misses wakes it again."""
    lock()
    tables().reaper_is_woken = 0
    unlock()


@kernel
def ask_for_tidying() -> None:
    """The lock is held. Some watch may have become needless, and the reaper will look soon."""
    if not tables().watches_need_tidying:
        tables().watches_need_tidying = 1
        wake_reaper()
