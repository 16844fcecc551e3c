"""What a device that goes by address must know of a torch storage. `mpool._freshness.storages` explains."""

from mpool._kernels.cache import owners
from mpool._kernels.compiler.decorators import builtin, entry_point, kernel
from mpool._kernels.compiler.intrinsics import at, bindings, call
from mpool._kernels.core import externals as c
from mpool._native.layout import STORAGE_OWNER, ArrayClosure, ArrayHandler, OwnerObject


@kernel
def examine_storage(value: OwnerObject) -> None:
    """The caller keeps the owner's object alive. A failure leaves the owner as it was."""
    owner, known = owners.as_owner(value), bindings()
    owner.is_examined = 1
    if owner.form != STORAGE_OWNER or owner.number <= 0 or owner.memory != 0 or known.storage_offset == 0:
        return
    fields = owners.fields_of(owner.key)
    is_plain = fields.deleter == known.storage_deleter or fields.deleter == known.our_deleter
    if is_plain and fields.context == owner.start and owners.list_owner(owner.start, value):
        fields.deleter, owner.is_guarded = known.our_deleter, 1
    elif (
        fields.deleter == known.closure_deleter
        and at(ArrayClosure, fields.context).code == known.array_closure
    ):
        owner.below = owners.find_owner(at(ArrayClosure, fields.context).array, owner.start, owner.end, True)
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


@builtin
def owner_for_addresses(value: OwnerObject) -> int:
    """The identity of the owner whose whole allocation such a device is given."""
    owner = owners.as_owner(value)
    if not owner.is_examined:
        examine_storage(value)
    return int(owner.below if owner.below != 0 and owners.check_owner(owner.below) else value)
