"""Keys live in the region itself where they fit, so that C can read them and no object is kept for each."""

from mpool._kernels.compiler.decorators import builtin, inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, bindings, store
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import new_reference, new_tuple, region_at, type_of
from mpool._native import layout
from mpool._native.layout import AnyObject, Object, Region, RegionIndex, RegionOut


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


@builtin
def key_of(index: RegionIndex) -> AnyObject:
    region = region_at(index)
    if (region.state & layout.KEY_FORM) == layout.OBJECT_KEY:
        return new_reference(Object(region.key_local))
    if (region.state & layout.KEY_FORM) == layout.INTEGER_KEY:
        return c.PyLong_FromUnsignedLongLong(region.key_local)
    # Read before the tuple is made: that may collect garbage, and so let another thread take the region.
    fields = (region.key_local, region.key_remote, region.key_handle)
    key = new_tuple(bindings().key_type, 3)
    if key != 0:
        c.PyTuple_SetItem(key, 0, c.PyLong_FromUnsignedLongLong(fields[0]))
        c.PyTuple_SetItem(key, 1, c.PyLong_FromUnsignedLongLong(fields[1]))
        c.PyTuple_SetItem(key, 2, c.PyLong_FromUnsignedLongLong(fields[2]))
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
