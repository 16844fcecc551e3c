"""Allocating and freeing without entering Python, by the same rules as `methods`."""

from mpool._kernels.compiler.decorators import CInt, builtin, entry_point, inlined
from mpool._kernels.compiler.intrinsics import address_of, at, bindings, scratch, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import argument, call_with_two, new_reference, region_at, type_of
from mpool._kernels.core.callbacks import call_aside
from mpool._kernels.core.externals import PYBUF_ANY_CONTIGUOUS, PYBUF_WRITABLE, PyBuffer
from mpool._kernels.core.polls import poll_if_due
from mpool._kernels.core.sites import site_of
from mpool._kernels.core.tickets import record_of, slot_of
from mpool._kernels.entry.arguments import (
    DECLINED,
    TAKES_ALIGNMENT,
    TAKES_LABEL,
    TAKES_PERMANENT,
    TAKES_TIMEOUT,
    Keywords,
    or_python,
    read_keywords,
    size_argument,
)
from mpool._kernels.entry.handles import bind_block, free_block, leave_work_to_next_call
from mpool._kernels.heap.blocks import is_full
from mpool._kernels.heap.checking import first_damage
from mpool._kernels.heap.spans import chunk_of_record
from mpool._native.layout import (
    DAMAGED,
    NO_ROOM,
    AnyObject,
    Cache,
    FrontendFields,
    HandleFields,
    HandleObject,
    Heap,
    Object,
)

BLOCK_KEYWORDS = TAKES_ALIGNMENT | TAKES_LABEL | TAKES_PERMANENT | TAKES_TIMEOUT
HEAP_IS_FULL = -2  # In place of a result, like DECLINED.


@inlined
def heap_of(this: Object) -> Heap:
    return at(Heap, at(FrontendFields, this).heap_table)


@inlined
def fast_heap(this: Object) -> bool:
    return address_of(heap_of(this)) != 0 and heap_of(this).fast_path != 0


@inlined
def new_block(this: Object, kind: Object, nbytes: int, keywords: Keywords, site: int) -> Object:
    """A Block or an AutomaticBlock with its memory; 0 with an exception set; DECLINED; or HEAP_IS_FULL."""
    value = c.PyType_GenericAlloc(kind, 0) if site >= 0 else 0
    if value == 0:
        return 0
    heap, result = heap_of(this), Object(DECLINED)
    if fast_heap(this) and not heap.has_work and 0 < nbytes <= heap.largest:
        arena = at(FrontendFields, this).heap
        ticket = bind_block(
            value, arena, heap, nbytes, keywords.alignment, heap.margin, keywords.flags, site, keywords.label
        )
        if ticket > 0:
            return value
        if ticket == NO_ROOM and not keywords.may_wait and is_full(heap, nbytes):
            result = HEAP_IS_FULL
    c.Py_DecRef(value)
    return result


@inlined
def calling_site(this: Object) -> int:
    return site_of(c.PyEval_GetFrame(), heap_of(this).num_callers)


@inlined
def serve_alloc(this: Object, arguments: int, count: int, names: Object) -> Object:
    keywords = scratch(Keywords)
    if not poll_if_due():
        return 0
    if count != 1 or not fast_heap(this) or not read_keywords(arguments, 1, names, BLOCK_KEYWORDS, keywords):
        return DECLINED
    return new_block(
        this, bindings().block_type, size_argument(argument(arguments, 0)), keywords, calling_site(this)
    )


@entry_point
def heap_alloc(this: Object, arguments: int, count: int, names: Object) -> Object:
    result = serve_alloc(this, arguments, count, names)
    result = DECLINED if result == HEAP_IS_FULL else result
    return or_python(result, bindings().heap_alloc, this, arguments, count, names)


@entry_point
def heap_try_alloc(this: Object, arguments: int, count: int, names: Object) -> Object:
    result = serve_alloc(this, arguments, count, names)
    if result == HEAP_IS_FULL:
        return new_reference(bindings().none)
    return or_python(result, bindings().heap_try_alloc, this, arguments, count, names)


@builtin
def extend_blocks(
    this: Object, sizes: Object, blocks: Object, alignment: int, flags: int, site: int, label: int
) -> None:
    """Appends a block for each size that has none yet, and stops at the first that needs Python."""
    keywords = scratch(Keywords)
    keywords.alignment = alignment
    keywords.flags = flags
    keywords.label = label
    for position in range(c.PyList_Size(blocks), c.PyList_Size(sizes)):
        nbytes = size_argument(c.PyList_GetItem(sizes, position))
        block = new_block(this, bindings().block_type, nbytes, keywords, site)
        if block <= 0:
            c.PyErr_Clear()
            return
        c.PyList_Append(blocks, block)
        c.Py_DecRef(block)


@inlined
def is_plain_to_free(handle: HandleFields) -> bool:
    """Whether it is live, and Python has no damage to report and no registration to wait for."""
    heap, index = at(Heap, handle.table), slot_of(handle.ticket)
    is_lent_to_numpy = Object(handle.type) == bindings().block_type and handle.parts != 0
    if index == 0 or not heap.fast_path or is_lent_to_numpy:
        return False
    chunk = chunk_of_record(index)
    may_be_registered = tables().block_holds | chunk.exposed | (handle.leases * heap.checking)
    return not (may_be_registered | chunk.has_marks or (heap.checking and first_damage(heap, index) != 0))


@builtin
def free_plain_blocks(this: Object, blocks: Object, site: int) -> int:
    """Frees all of a list in one step, if they are distinct, plain blocks of the current arena. Else it frees none."""
    count, marked = c.PyList_Size(blocks), 0
    while marked < count:
        handle = at(HandleFields, c.PyList_GetItem(blocks, marked))
        is_ours = Object(handle.type) == bindings().block_type and handle.table == address_of(heap_of(this))
        if not is_ours or handle.flags or not is_plain_to_free(handle):
            break
        handle.flags = 1  # So that a block that is listed twice is noticed.
        marked += 1
    for position in range(marked):
        at(HandleFields, c.PyList_GetItem(blocks, position)).flags = 0
        if marked == count:
            free_block(c.PyList_GetItem(blocks, position), site, 0)
    return marked == count


@inlined
def try_free(value: Object) -> Object:
    handle = at(HandleFields, value)
    heap = at(Heap, handle.table)
    if handle.ticket == 0 or not heap.fast_path:
        return DECLINED
    site = site_of(c.PyEval_GetFrame(), heap.num_callers)
    if site < 0:
        return 0
    if not is_plain_to_free(handle):
        return DECLINED
    free_block(value, site, 0)
    if heap.has_work:
        return c.PyObject_CallOneArg(bindings().after_free, value)
    return new_reference(bindings().none)


@entry_point
def block_free(value: Object, arguments: int, count: int, names: Object) -> Object:
    result = try_free(value) if (count | int(names)) == 0 else DECLINED
    return or_python(result, bindings().block_free, value, arguments, count, names)


@entry_point
def block_exit(value: Object, arguments: int, count: int, names: Object) -> Object:
    return or_python(try_free(value), bindings().block_exit, value, arguments, count, names)


@entry_point
def end_automatic(value: Object, arguments: int, count: int, names: Object) -> Object:
    """An AutomaticBlock's `__del__`. In checking mode Python frees it, and notes where."""
    handle = at(HandleFields, value)
    heap = at(Heap, handle.table)
    if handle.ticket != 0 and heap.open:
        if not heap.checking and is_plain_to_free(handle):
            free_block(value, 0, 0)
        else:
            call_aside(bindings().free_automatic, value, 0, True)
        leave_work_to_next_call(heap)
    return new_reference(bindings().none)


@entry_point
def get_buffer(value: Object, view: PyBuffer, flags: CInt) -> int:
    """The buffer protocol of blocks and leases. A block exports through a lease, which its consumer keeps."""
    handle = at(HandleFields, value)
    if type_of(value) == bindings().block_type or at(Heap, handle.table).on_device:
        is_ndarrays = flags == PYBUF_ANY_CONTIGUOUS | PYBUF_WRITABLE
        exporter = call_with_two(
            bindings().exporter_of, value, bindings().true if is_ndarrays else bindings().false
        )
    else:
        exporter = new_reference(value)
    if exporter == 0:
        view.obj = 0
        return -1
    status = c.PyBuffer_FillInfo(view, exporter, handle.address, handle.nbytes, 0, flags)
    c.Py_DecRef(exporter)
    return status


@entry_point
def release_buffer(value: Object, view: PyBuffer) -> None:
    """It has nothing to do. But `numpy.frombuffer` keeps a buffer only if its exporter has such a function."""
    return


@builtin
def block_key(value: HandleObject) -> AnyObject:
    """The getter of `Block.key`."""
    handle = at(HandleFields, value)
    if handle.ticket != 0 and at(Heap, handle.table).open:
        chunk = chunk_of_record(slot_of(handle.ticket))
        cache = at(Cache, chunk.key_cache)
        is_usable = chunk.key != 0 and not (chunk.is_stale or record_of(handle.ticket).state & DAMAGED)
        if is_usable and cache.open and region_at(chunk.key_region).cache == cache.number:
            return new_reference(chunk.key)
    return c.PyObject_CallOneArg(bindings().block_key, value)
