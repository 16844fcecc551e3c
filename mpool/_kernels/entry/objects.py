"""Where the bytes are of an object that `register` is given: a buffer, a torch tensor or a Block.

`mpool._api.asked` does the same for every sort of object, and raises the errors. So these kernels only say whether they
could tell. Python code may run in them.
"""

from btl import Access
from leakcheck._spi import I32, I64, Struct, layout
from mpool._kernels.cache.owners import (
    as_owner,
    find_owner,
    is_instance,
    owner_of_root,
    storage_of,
)
from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, at, bindings, call, load, scratch
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import new_reference, type_of
from mpool._kernels.core.bits import has_all, has_any, low_half
from mpool._kernels.core.externals import PYBUF_ANY_CONTIGUOUS, PYBUF_STRIDES, PyBuffer
from mpool._kernels.entry.handles import new_lease
from mpool._native.layout import (
    ARRAY_IS_CONTIGUOUS,
    ARRAY_IS_WRITABLE,
    ARRAY_OWNER,
    ARRAY_OWNS_DATA,
    STORAGE_OWNER,
    ArrayFields,
    BufferFacts,
    HandleFields,
    Heap,
    Object,
    OwnerFields,
)

READ_ACCESS = int(Access.REMOTE_READ)
FULL_ACCESS = int(Access.ALL)
DLPACK_CPU = 1


@layout
class Target(Struct):
    """What is to be registered. The two references are its own."""

    address: I64
    nbytes: I64
    start: I64  # The range to cover: the same bytes, or the entire base.
    end: I64
    allowed: I64  # The access that the memory allows.
    kept: Object  # 0 for a raw range.
    owner: Object


@layout
class DLTensor(Struct):
    data: I64
    device_type: I32
    device_id: I32
    ndim: I32
    dtype: I32  # From the lowest byte: the code, the bits, and two bytes of lanes.
    shape: I64
    strides: I64
    byte_offset: I64


@inlined
def keep_exporter(value: Object, view: PyBuffer, facts: BufferFacts) -> Object:
    facts.readonly = view.readonly
    is_array = type_of(value) == bindings().array_type
    kept = new_reference(value) if is_array else c.PyMemoryView_FromObject(value)
    c.PyBuffer_Release(view)
    return kept


@builtin
def keep_buffer(value: Object, facts: BufferFacts) -> Object:
    """What keeps a contiguous buffer where it is: an array itself, else a memoryview. None for other objects."""
    view = scratch(PyBuffer)
    if not c.PyObject_CheckBuffer(value) or c.PyObject_GetBuffer(value, view, PYBUF_ANY_CONTIGUOUS) != 0:
        c.PyErr_Clear()
        return new_reference(bindings().none)
    facts.address = view.buf
    facts.nbytes = view.len
    return keep_exporter(value, view, facts)


@builtin
def keep_strided_buffer(value: Object, facts: BufferFacts) -> Object:
    """The same for a buffer with gaps. `facts` gets the range from its lowest byte to its highest."""
    view = scratch(PyBuffer)
    if not c.PyObject_CheckBuffer(value) or c.PyObject_GetBuffer(value, view, PYBUF_STRIDES) != 0:
        c.PyErr_Clear()
        return new_reference(bindings().none)
    low, high = view.buf, view.buf + view.itemsize
    for axis in range(view.ndim):
        reach = (load(view.shape + 8 * axis) - 1) * load(view.strides + 8 * axis)
        low, high = low + min(reach, 0), high + max(reach, 0)
    facts.address = low
    facts.nbytes = high - low if view.len != 0 else 0
    return keep_exporter(value, view, facts)


@inlined
def set_bytes(target: Target, address: int, nbytes: int, allowed: int) -> None:
    target.address = target.start = address
    target.nbytes = nbytes
    target.end = address + nbytes
    target.allowed = allowed


@inlined
def cover_owner(target: Target) -> None:
    target.start = as_owner(target.owner).start
    target.end = as_owner(target.owner).end


@kernel
def is_view_of_plain_array(value: Object, owner: OwnerFields) -> bool:
    """Whether its base is the owner itself, and asks for nothing that the view does not."""
    if type_of(value) != bindings().plain_array_type or owner.form != ARRAY_OWNER:
        return False
    root = at(ArrayFields, at(ArrayFields, value).base or value)
    return (
        root.type == bindings().plain_array_type
        and has_all(root.flags, ARRAY_OWNS_DATA | ARRAY_IS_WRITABLE)
        and has_any(root.flags, ARRAY_IS_CONTIGUOUS)
    )


@inlined
def read_buffer(value: Object, is_whole: bool, needs_owner: bool, target: Target) -> bool:
    facts = scratch(BufferFacts)
    target.kept = keep_strided_buffer(value, facts) if is_whole else keep_buffer(value, facts)
    if target.kept == 0 or facts.nbytes <= 0:
        return False
    set_bytes(target, facts.address, facts.nbytes, READ_ACCESS if facts.readonly else FULL_ACCESS)
    target.owner = find_owner(value, target.start, target.end, needs_owner)
    if target.owner == 0 or not is_whole:
        return target.owner != 0
    cover_owner(target)
    return is_view_of_plain_array(value, as_owner(target.owner))


@inlined
def elements_spanned(tensor: DLTensor, may_have_gaps: bool) -> int:
    """From its first element to its last, since torch has no negative strides. 0 if it is empty, or if it is not in
    C's order and may have no gaps."""
    spanned = filled = 1
    for axis in range(tensor.ndim - 1, -1, -1):
        size = load(tensor.shape + 8 * axis)
        stride = load(tensor.strides + 8 * axis) if tensor.strides != 0 else filled
        if size == 0 or not (may_have_gaps or size == 1 or stride == filled):
            return 0
        spanned += (size - 1) * stride
        filled *= size
    return spanned


@kernel
def read_tensor(value: Object, is_whole: bool, target: Target) -> bool:
    """Through DLPack's exchange API, which gives in one C call what takes six of torch's methods."""
    tensor = scratch(DLTensor)
    if (
        bindings().read_tensor == 0
        or low_half(call(bindings().read_tensor, value, address_of(tensor), 0)) != 0
    ):
        return False
    bits = ((tensor.dtype >> 8) & 0xFF) * ((tensor.dtype >> 16) & 0xFFFF)
    nbytes = elements_spanned(tensor, is_whole) * (bits // 8)
    if tensor.device_type != DLPACK_CPU or bits % 8 != 0 or nbytes <= 0:
        return False
    set_bytes(target, tensor.data + tensor.byte_offset, nbytes, FULL_ACCESS)
    storage = storage_of(value)
    target.kept = c.PyTuple_New(2) if storage != 0 else 0
    if target.kept == 0:
        c.Py_DecRef(storage)
        return False
    c.PyTuple_SetItem(target.kept, 0, new_reference(value))
    c.PyTuple_SetItem(target.kept, 1, storage)  # The storage too, since `tensor.set_` would let it go.
    target.owner = owner_of_root(storage, bindings().none)
    owner = as_owner(target.owner)
    if (
        target.owner == 0
        or owner.form != STORAGE_OWNER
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
    if kind != bindings().array_type and is_instance(value, bindings().tensor_type):
        return read_tensor(value, is_whole, target)
    return read_buffer(value, is_whole, needs_owner, target)
