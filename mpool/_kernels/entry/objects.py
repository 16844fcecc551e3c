"""Where the bytes are of an object that `register` is given: a buffer, a torch tensor or a Block.

`mpool._api.asked` does the same for every sort of object, and raises the errors. So these kernels only say whether they
could tell. Python code may run in them.
"""

from btl import Access
from leakcheck._spi import I64, Struct, c_struct
from mpool._kernels.cache import owners
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, bindings, call, load, scratch
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import new_reference, type_of
from mpool._kernels.core.bits import has_all, has_any, low_half
from mpool._kernels.core.externals import PYBUF_ANY_CONTIGUOUS, PYBUF_STRIDES, PyBuffer
from mpool._kernels.entry.handles import new_lease
from mpool._native import layout
from mpool._native.layout import (
    ArrayFields,
    BufferFacts,
    Cache,
    DLTensor,
    HandleFields,
    Heap,
    Object,
    OwnerFields,
    Reach,
)

READ_ACCESS = int(Access.REMOTE_READ)
FULL_ACCESS = int(Access.ALL)
DLPACK_CPU, DLPACK_COMPLEX = 1, 5
DTYPE_KIND = 24
BOOLEAN, INTEGER, UNSIGNED, FLOAT, COMPLEX = b"biufc"
LONGEST_REACH = 1 << 62


@c_struct
class Target(Struct):
    """What is to be registered. The two references are its own."""

    address: I64
    nbytes: I64
    start: I64  # The range to cover: the same bytes, or the entire base.
    end: I64
    allowed: I64  # The access that the memory allows.
    is_in_order: I64  # The bytes are known to be the object's elements, from first to last.
    kept: Object  # 0 for a raw range.
    owner: Object


@kernel
def fills_its_range(ndim: int, shape: int, strides: int, unit: int, itemsize: int) -> bool:
    """Whether each axis steps over exactly the axes whose steps are shorter."""
    for axis in range(0, 8 * ndim, 8):
        step, filled = abs(load(strides + axis)), itemsize
        for other in range(0, 8 * ndim, 8):
            if abs(load(strides + other)) < step + (other < axis):
                filled *= load(shape + other)
        if load(shape + axis) > 1 and step * unit != filled:
            return False
    return True


@builtin
def measure(ndim: int, shape: int, strides: int, unit: int, itemsize: int, reach: Reach) -> None:
    """`shape` and `strides` are the addresses of arrays. A stride counts `unit` bytes. No strides mean C's order."""
    low, high, filled, is_in_order, is_empty, is_possible = 0, itemsize, itemsize, True, False, True
    for axis in range(ndim - 1, -1, -1):
        size = load(shape + 8 * axis)
        stride = load(strides + 8 * axis) * unit if strides != 0 else filled
        if size != 1:
            is_empty |= size == 0
            is_in_order &= stride == filled
            low, high = low + min((size - 1) * stride, 0), high + max((size - 1) * stride, 0)
            is_possible &= size > 0 and max(float(size) * abs(float(stride)), high - low) < LONGEST_REACH
            filled *= size
    reach.offset = 0 if is_empty else low
    reach.nbytes = 0 if is_empty else high - low if is_possible else -1
    reach.is_in_order = is_empty or is_in_order
    reach.is_dense = is_empty or is_in_order or fills_its_range(ndim, shape, strides, unit, itemsize)


@builtin
def keep_buffer(value: Object, with_gaps: int, facts: BufferFacts) -> Object:
    """What keeps a buffer where it is: an array itself, else a memoryview. None for other objects.

    With gaps, `facts` gets the range from its lowest byte to its highest.
    """
    view, flags = scratch(PyBuffer), PYBUF_STRIDES if with_gaps else PYBUF_ANY_CONTIGUOUS
    if not c.PyObject_CheckBuffer(value) or c.PyObject_GetBuffer(value, view, flags) != 0:
        c.PyErr_Clear()
        return new_reference(bindings().none)
    facts.address, facts.nbytes, facts.readonly = view.buf, view.len, view.readonly
    if with_gaps:
        reach = scratch(Reach)
        measure(view.ndim, view.shape, view.strides, 1, view.itemsize, reach)
        facts.address, facts.nbytes = view.buf + reach.offset, reach.nbytes
    is_array = type_of(value) == bindings().array_type
    kept = new_reference(value) if is_array else c.PyMemoryView_FromObject(value)
    c.PyBuffer_Release(view)
    return kept


@inlined
def set_bytes(target: Target, address: int, nbytes: int, allowed: int) -> None:
    target.address = target.start = address
    target.nbytes = nbytes
    target.end = address + nbytes
    target.allowed = allowed


@inlined
def cover_owner(target: Target) -> None:
    target.start = owners.as_owner(target.owner).start
    target.end = owners.as_owner(target.owner).end


@kernel
def is_view_of_plain_array(value: Object, owner: OwnerFields) -> bool:
    """Whether its base is the owner itself, and asks for nothing that the view does not."""
    if type_of(value) != bindings().plain_array_type or owner.form != layout.ARRAY_OWNER:
        return False
    root = at(ArrayFields, at(ArrayFields, value).base or value)
    return (
        Object(root.type) == bindings().plain_array_type
        and has_all(root.flags, layout.ARRAY_OWNS_DATA | layout.ARRAY_IS_WRITABLE)
        and has_any(root.flags, layout.ARRAY_IS_CONTIGUOUS)
    )


@inlined
def holds_numbers(array: Object) -> bool:
    """By its dtype's `kind`. Any other array may hold pointers to Python objects."""
    return load(at(ArrayFields, array).descr + DTYPE_KIND) & 0xFF in (
        BOOLEAN,
        INTEGER,
        UNSIGNED,
        FLOAT,
        COMPLEX,
    )


@inlined
def read_buffer(value: Object, is_whole: bool, needs_owner: bool, target: Target) -> bool:
    facts = scratch(BufferFacts)
    target.kept = keep_buffer(value, is_whole, facts)
    if target.kept == 0 or facts.nbytes <= 0:
        return False
    set_bytes(target, facts.address, facts.nbytes, READ_ACCESS if facts.readonly else FULL_ACCESS)
    is_array = type_of(value) == bindings().plain_array_type
    target.is_in_order = (
        is_array and has_any(at(ArrayFields, value).flags, layout.ARRAY_IS_IN_ORDER) and holds_numbers(value)
    )
    target.owner = owners.find_owner(value, target.start, target.end, needs_owner)
    if target.owner == 0 or not is_whole:
        return target.owner != 0
    cover_owner(target)
    return is_view_of_plain_array(value, owners.as_owner(target.owner))


@kernel
def read_tensor(value: Object, is_whole: bool, target: Target) -> bool:
    """Through DLPack's exchange API, which gives in one C call what takes six of torch's methods."""
    tensor = scratch(DLTensor)
    if (
        bindings().read_tensor == 0
        or low_half(call(bindings().read_tensor, int(value), address_of(tensor), 0)) != 0
    ):
        return False
    bits, reach = tensor.bits * tensor.lanes, scratch(Reach)
    measure(tensor.ndim, tensor.shape, tensor.strides, bits // 8, bits // 8, reach)
    if (
        tensor.device_type != DLPACK_CPU
        or bits % 8 != 0
        or reach.nbytes <= 0
        or not (is_whole or reach.is_dense)
    ):
        return False
    set_bytes(target, tensor.data + tensor.byte_offset + reach.offset, reach.nbytes, FULL_ACCESS)
    target.is_in_order = reach.is_in_order and tensor.code != DLPACK_COMPLEX  # That may be a conjugate view.
    storage = owners.storage_of(value)
    target.kept = c.PyTuple_New(2) if storage != 0 else 0
    if target.kept == 0:
        c.Py_DecRef(storage)
        return False
    c.PyTuple_SetItem(target.kept, 0, new_reference(value))
    c.PyTuple_SetItem(target.kept, 1, storage)  # The storage too, since `tensor.set_` would let it go.
    target.owner = owners.owner_of_host_storage(storage)
    owner = owners.as_owner(target.owner)
    if (
        target.owner == 0
        or owner.form != layout.STORAGE_OWNER
        or target.start < owner.start
        or target.end > owner.end
    ):
        return False
    if is_whole:
        cover_owner(target)
    return True


@kernel
def read_block(value: Object, target: Target) -> bool:
    block = at(HandleFields, value)
    target.kept = new_lease(value, 1)
    if target.kept == 0 or target.kept == bindings().none or at(Heap, block.table).on_device:
        return False
    set_bytes(target, block.address, block.nbytes, FULL_ACCESS)
    target.owner = new_reference(bindings().unknown_owner)
    return True


@inlined
def read_object(value: Object, is_whole: bool, needs_owner: bool, target: Target) -> bool:
    """If it fails, an exception may be set. The caller drops the target's references in either case."""
    kind = type_of(value)
    if kind == bindings().block_type:
        return read_block(value, target)
    if kind != bindings().array_type and owners.is_instance(value, bindings().tensor_type):
        return read_tensor(value, is_whole, target)
    return read_buffer(value, is_whole, needs_owner, target)


@inlined
def read_for(cache: Cache, value: Object, is_whole: bool, has_own_mode: bool, target: Target) -> bool:
    """The same for a request to this cache. An exception is left set only if it is not about the object."""
    if read_object(value, is_whole, (cache.needs_owners != 0) | has_own_mode, target):
        # A by_address device needs the whole allocation, which only Python can find for most buffers.
        is_block = type_of(value) == bindings().block_type
        return not cache.by_address or is_block or owners.ends_before_its_memory(target.owner) != 0
    if c.PyErr_Occurred() != 0 and c.PyErr_ExceptionMatches(bindings().refusal_types):
        c.PyErr_Clear()  # Python will say what is wrong with it, in its own words.
    return False
