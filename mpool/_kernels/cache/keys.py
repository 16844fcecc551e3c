"""Keys live in the region itself where they fit, so that C can read them and no object is kept for each."""

from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, bindings, item, store
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import new_reference, new_tuple, node_at, region_at, type_of
from mpool._native import layout
from mpool._native.layout import AnyObject, KeyMemo, Object, Region, RegionIndex, RegionOut


@kernel
def store_key(region: Region, key: Object) -> int:
    """Returns the form that it took."""
    is_struct = type_of(key) == bindings().key_type
    for field in range(3):
        value = c.PyTuple_GetItem(key, field) if is_struct else key
        is_int = type_of(value) == bindings().int_type
        if is_int:
            store(region.address_of_key_local + 8 * field, c.PyLong_AsUnsignedLongLong(value))
        if not is_int or c.PyErr_Occurred() != 0:
            c.PyErr_Clear()
            region.key_local = int(new_reference(key))
            return layout.OBJECT_KEY
    return layout.STRUCT_KEY if is_struct else layout.INTEGER_KEY


@inlined
def memo_for(serial: int) -> KeyMemo:
    return item(KeyMemo, bindings().address_of_key_memos, serial % layout.MEMO_SLOTS)


@kernel
def remember(serial: int, key: Object, segments: Object) -> None:
    """It takes references of its own. Dropping the earlier objects, which hold only numbers, runs no code."""
    memo = memo_for(serial)
    earlier = (memo.key, memo.segments)
    memo.serial, memo.key, memo.segments = serial, new_reference(key), new_reference(segments)
    for each in earlier:
        c.Py_DecRef(each)


@builtin
def key_of(index: RegionIndex) -> AnyObject:
    region, serial = region_at(index), node_at(index).serial
    if (region.state & layout.KEY_FORM) == layout.OBJECT_KEY:
        return new_reference(Object(region.key_local))
    if (region.state & layout.KEY_FORM) == layout.INTEGER_KEY:
        return c.PyLong_FromUnsignedLongLong(region.key_local)
    if memo_for(serial).serial == serial and serial != 0:
        return new_reference(memo_for(serial).key)
    # Read before the tuple is made: that may collect garbage, and so let another thread take the region.
    fields = (region.key_local, region.key_remote, region.key_handle)
    key = new_tuple(bindings().key_type, 3)
    if key != 0:
        c.PyTuple_SetItem(key, 0, c.PyLong_FromUnsignedLongLong(fields[0]))
        c.PyTuple_SetItem(key, 1, c.PyLong_FromUnsignedLongLong(fields[1]))
        c.PyTuple_SetItem(key, 2, c.PyLong_FromUnsignedLongLong(fields[2]))
        remember(serial, key, 0)
    return key


@inlined
def describe(region: Region, out: RegionOut) -> None:
    """For a C caller, who may have given no place to write to."""
    if address_of(out) != 0:
        out.base = region.start
        out.nbytes = region.end - region.start
        out.key_local = region.key_local
        out.key_remote = region.key_remote
        out.key_handle = region.key_handle
