"""What pins, and a device that goes by address, must know of a storage. `mpool._freshness.storages` explains."""

from mpool._kernels.cache import owners
from mpool._kernels.compiler.decorators import builtin, entry_point, inlined, kernel
from mpool._kernels.compiler.intrinsics import at, bindings, call, scratch
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import new_reference
from mpool._kernels.core.callbacks import RaisedError, postpone_error, take_error
from mpool._native import layout
from mpool._native.layout import AnyObject, ArrayClosure, ArrayHandler, OwnerFields, OwnerObject


@inlined
def has_known_fields(owner: OwnerFields) -> bool:
    return (
        owner.form == layout.STORAGE_OWNER
        and owner.number > 0
        and owner.memory == 0
        and bindings().storage_offset != 0
    )


@builtin
def owner_of_whole(value: OwnerObject) -> AnyObject:
    """That of the array under a storage from `torch.from_numpy`, or else the same. Its object must be alive."""
    owner, known = owners.as_owner(value), bindings()
    if owner.below == 0 and has_known_fields(owner):
        fields = owners.fields_of(owner.key)
        if (
            fields.deleter == known.closure_deleter
            and at(ArrayClosure, fields.context).code == known.array_closure
        ):
            below = owners.find_owner(at(ArrayClosure, fields.context).array, owner.start, owner.end, True)
            earlier, owner.below = owner.below, below
            c.Py_DecRef(earlier)
            if below == 0:  # Such as by Ctrl-C, which must not be lost.
                error = scratch(RaisedError)
                take_error(error)
                postpone_error(value, error)
    return new_reference(owner.below if owner.below != 0 and owners.check_owner(owner.below) else value)


@kernel
def guard_storage(value: OwnerObject) -> None:
    owner, known = owners.as_owner(value), bindings()
    if has_known_fields(owner):
        fields = owners.fields_of(owner.key)
        is_plain = fields.deleter == known.storage_deleter or fields.deleter == known.our_deleter
        if is_plain and fields.context == owner.start and owners.list_owner(owner.start, value):
            fields.deleter, owner.is_guarded = known.our_deleter, 1
        c.PyErr_Clear()


@entry_point
def free_storage(data: int) -> None:
    """Our deleter. torch calls it on any thread, and takes the GIL in its own deleter for `from_numpy` too."""
    is_lent = False
    if c.Py_IsInitialized():
        state = c.PyGILState_Ensure()
        is_lent = owners.array_data_ends(at(ArrayHandler, bindings().storage_allocator), data)
        c.PyGILState_Release(state)
    if not is_lent:
        call(bindings().storage_deleter, data, 0, 0)


@entry_point
def free_lent_storage(unused: int, data: int, nbytes: int) -> None:
    call(bindings().storage_deleter, data, 0, 0)


@kernel
def owner_for_addresses(value: OwnerObject) -> int:
    """The identity of the owner whose whole allocation such a device is given."""
    if not owners.as_owner(value).is_guarded:
        guard_storage(value)
    whole = owner_of_whole(value)
    c.Py_DecRef(whole)  # It is `value`, or is kept by that.
    return int(whole)
