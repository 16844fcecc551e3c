"""Owners: knowing that an object's memory is the same allocation as before, and seeing it end, with no system call.

The problem. An address proves nothing, since numpy and torch reuse a freed one at once. Nor does an object's identity:
a storage that is resized to zero and back keeps its object, address and size, and has new pages. And we must not keep
the object alive, or change what the program may do with it. A weak reference alone makes `ndarray.resize` fail.

The solution. The owner is the object at the root of a chain of views, whose end frees the memory. It gets an `Owner`
record, with a number that is never used again, and each sort of owner is observed in its own way:

- An array that owns its data has an allocator slot. We point it at a wrapper, which sees the resize and the free.
- A torch storage gets a weak reference, and the methods that move it are shadowed. See `storages`.
- Any other buffer gets a weak reference. Where the root takes none, as `bytes` does not, the view that exports it does.

Every use also checks that a storage or a buffer still has its address and size. The kernels in `cache.owners` do the
lookups. They call `adopt` here for an object that they have not seen.
"""

import ctypes
import mmap
from collections.abc import Iterator
from itertools import islice
from typing import Any

from mpool._freshness import storages
from mpool._freshness.buffers import OwnMemory, describe, imported_class
from mpool._freshness.foreign import tensor_reader
from mpool._native import layout
from mpool._native.cpython import capsule_pointer, immortal, new_capsule
from mpool._native.handles import Owner
from mpool._native.layout import ARRAY_OWNS_DATA, ArrayFields, ArrayHandler
from mpool._native.loader import native, symbol_address

HANDLER_CAPSULE = b"mem_handler"
# An object with one of these can shrink and grow back unseen, and so have new pages at the same address and size.
_RESIZING_METHODS = ("resize", "extend", "truncate")
_CHECKED_IN_A_SWEEP = 64

RAW = Owner()  # Stands for no object: the request is by address.
UNKNOWN = Owner()  # Stands for an object whose owner cannot be observed.
UNKNOWN._number = layout.UNKNOWN_OWNER

live_owners: dict[int, Owner] = {}
array_handlers: dict[object, object] = {}
_unswept: Iterator[Owner] = iter(())


class ArrayLoan(OwnMemory):
    """Keeps an array's memory in place without referring to the array, which can still be resized or freed."""

    __slots__ = ()


def keeper_of_memory(handle: object) -> object:
    """What keeps a registration's memory in place after its release, and disturbs the program least."""
    owner = getattr(handle, "_owner", UNKNOWN)
    if owner._form != layout.ARRAY_OWNER:
        return getattr(handle, "_kept", None)
    loan = ArrayLoan()
    if is_known(owner):
        native.begin_loan(loan, owner)
    return loan


def is_known(owner: Owner) -> bool:
    return owner._number > 0


def memory_of(owner: Owner) -> str:
    return getattr(owner, "_memory", "host")


def owner_of(value: object, address: int, nbytes: int, memory: str) -> Owner:
    """The owner of an object's memory, if these bytes lie within it."""
    if address + nbytes >= layout.HOST_LIMIT // 2:
        return UNKNOWN
    owner = native.find_owner(value, address, address + nbytes, True)
    return owner if memory_of(owner) == memory else UNKNOWN


def wrap_array_handler(capsule: object) -> None:
    """Makes our wrapper of a numpy allocator. Arrays may use it until the process ends, so neither is ever freed."""
    inner = capsule_pointer(capsule, HANDLER_CAPSULE)
    functions = (symbol_address(f"array_{name}") for name in ("malloc", "calloc", "realloc", "free"))
    outer = ArrayHandler(ArrayHandler.from_address(inner).name_and_version, inner, *functions)
    wrapper = new_capsule(ctypes.addressof(outer), HANDLER_CAPSULE, None)
    immortal((capsule, outer, wrapper, HANDLER_CAPSULE))
    array_handlers[wrapper] = wrapper
    array_handlers.setdefault(capsule, wrapper)


def _arrays_lie_as_declared(ndarray: Any) -> bool:
    if ndarray.__basicsize__ < ctypes.sizeof(ArrayFields):
        return False
    array = ndarray(8, "u1")
    view = array[1:]
    whole, part = ArrayFields.from_address(id(array)), ArrayFields.from_address(id(view))
    return (
        (whole.data, part.data, whole.base or 0, part.base)
        == (array.ctypes.data, view.ctypes.data, 0, id(array))
        and (whole.flags, part.flags) == (array.flags.num, view.flags.num)
        and bool(whole.flags & ARRAY_OWNS_DATA and whole.mem_handler and not part.mem_handler)
    )


def learn_type_of(value: object) -> bool:
    """Tells the kernels of numpy or torch, at the first object from either. Returns whether they now know more."""
    bindings = native.bindings
    if not bindings.array_type and isinstance(value, ndarray := imported_class("numpy", "ndarray")):
        # Both are set with no call in between, where Ctrl-C could leave only the first.
        bindings.plain_array_type, bindings.array_type = (
            id(ndarray) if _arrays_lie_as_declared(ndarray) else 0,
            immortal(ndarray),
        )
    elif not bindings.tensor_type and isinstance(value, tensor := imported_class("torch", "Tensor")):
        bindings.tensor_storage, bindings.tensor_is_neg = map(
            immortal, (tensor.untyped_storage, tensor.is_neg)
        )
        bindings.read_tensor, bindings.tensor_type = tensor_reader(tensor), immortal(tensor)
    known = [bindings.plain_array_type, bindings.tensor_type]
    return any(id(base) in known for base in type(value).__mro__)


def _form_of(value: Any, *, is_view: bool) -> int:
    if isinstance(value, imported_class("torch", "UntypedStorage")):
        return layout.STORAGE_OWNER
    if not (is_view or isinstance(value, mmap.mmap)) and any(
        hasattr(value, name) for name in _RESIZING_METHODS
    ):
        return 0
    try:
        memoryview(value).release()
    except TypeError:
        return layout.DESCRIBED_OWNER
    except ValueError:  # numpy exports some types, such as dates, only without their format.
        pass
    return layout.BUFFER_OWNER


def _observe(value: Any, *, is_view: bool) -> Owner | None:
    if not type(value).__weakrefoffset__ or not (form := _form_of(value, is_view=is_view)):
        return None
    try:
        address, nbytes, _, memory, _ = describe(value)
    except (TypeError, ValueError):
        return None
    if not address or address + nbytes >= layout.HOST_LIMIT // 2:
        return None
    known = live_owners.get(id(value))
    if known is not None and (known._start, known._end, memory_of(known)) == (
        address,
        address + nbytes,
        memory,
    ):
        return known
    if form == layout.STORAGE_OWNER:
        storages.observe_moves(live_owners)
    return native.observe(value, form, address, address + nbytes, None if memory == "host" else memory)


def adopt(root: Any, view: Any) -> Owner:
    """Begins to observe the root of a chain of views, or else the last view of it, which may be None."""
    if learn_type_of(root):
        return native.follow_views(root, view, True)
    # Device arrays, such as CuPy's, chain their views as numpy's do.
    while hasattr(root, "__cuda_array_interface__") and type(getattr(root, "base", None)) is type(root):
        root = getattr(root, "base", None)
    return _observe(root, is_view=False) or _observe(view, is_view=True) or UNKNOWN


def owner_of_outermost_array(value: Any) -> Owner:
    """For an array over a heap's block, whose memory has no owner of its own."""
    ndarray = imported_class("numpy", "ndarray")
    while isinstance(value, ndarray) and isinstance(value.base, ndarray):
        value = value.base
    return (isinstance(value, ndarray) and _observe(value, is_view=True)) or UNKNOWN


def sweep() -> None:
    """Checks some more of the owners, in turn, and ends those that were closed or moved unseen."""
    global _unswept
    owners = list(islice(_unswept, _CHECKED_IN_A_SWEEP))
    if not owners:
        _unswept = iter(list(live_owners.values()))
        owners = list(islice(_unswept, _CHECKED_IN_A_SWEEP))
    for owner in owners:
        if owner._has_regions:
            native.check_owner(owner)
