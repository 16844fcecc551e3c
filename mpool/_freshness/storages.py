"""Seeing a torch storage move.

The methods of its class that move it are shadowed. But torch also moves a storage from C++, as when a tensor grows. A
device that goes by address would then use the old region for whatever is allocated there next. So for such a device, a
storage of torch's plain allocator gets our deleter, which does what our wrapper of numpy's allocator does. And one
from `torch.from_numpy` is followed to its array, since other tensors may be windows of the same one.

torch publishes none of these fields, so they are used only if samples show them to lie as `layout` declares.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from mpool._freshness.buffers import imported_class
from mpool._native.cpython import immortal
from mpool._native.handles import Owner
from mpool._native.layout import ArrayClosure, ArrayHandler, StorageFields
from mpool._native.loader import native, symbol_address

_SHARING_METHODS = ("_share_fd_cpu_", "_share_filename_cpu_")  # `share_memory_` and a queue call one of them.
_MOVING_METHODS = ("resize_", "_resize_with_addr_", "_swap_data_ptr_", *_SHARING_METHODS)

# Each says whether a registration needs an owner to stay where it is. The cache, which is a higher layer, adds one.
holder_checks: list[Callable[[Owner, bool], bool]] = []


def _shadow(cls: type, name: str, owners: Mapping[int, Owner]) -> Callable[..., Any]:
    original = getattr(cls, name)

    @functools.wraps(original)
    def method(storage: Any, /, *arguments: Any, **keywords: Any) -> Any:
        moving = [
            (each, owner)
            for each in (storage, *arguments, *keywords.values())  # A swap moves its argument too.
            if (owner := owners.get(id(each))) and not (name in _SHARING_METHODS and each.is_shared())
        ]
        for each, owner in moving:
            owns_its_memory = each.resizable() or each.is_shared()
            if native.check_owner(owner) and any(
                is_held(owner, owns_its_memory) for is_held in holder_checks
            ):
                raise BufferError(
                    "this storage is registered, so it cannot be resized or moved to shared memory: a transfer could "
                    "still use its old place. Release its registrations first."
                )
        for _, owner in moving:
            native.end_owner(owner)
        return original(storage, *arguments, **keywords)

    return method


def _learn_layout(torch: Any) -> None:
    bindings, sample = native.bindings, torch.UntypedStorage(12345)
    words = (ctypes.c_int64 * (type(sample).__basicsize__ // 8)).from_address(id(sample))[:]
    if getattr(sample, "_cdata", None) not in words:
        return
    fields = StorageFields.from_address(sample._cdata)
    if (fields.data, fields.context, fields.nbytes) != (sample.data_ptr(), sample.data_ptr(), 12345):
        return
    immortal(allocator := ArrayHandler(free=symbol_address("free_lent_storage")))
    bindings.storage_allocator = ctypes.addressof(allocator)
    bindings.storage_deleter, bindings.our_deleter = fields.deleter, symbol_address("free_storage")
    with contextlib.suppress(KeyError, RuntimeError):  # torch can run without numpy.
        array = sys.modules["numpy"].empty(8)
        window = torch.from_numpy(array).untyped_storage()
        fields = StorageFields.from_address(window._cdata)
        closure = ArrayClosure.from_address(fields.context or fields.data)
        if closure.data == fields.data and closure.array == id(array):
            bindings.array_closure, bindings.closure_deleter = closure.code, fields.deleter
    bindings.storage_offset = 8 * words.index(sample._cdata)


def observe_moves(owners: Mapping[int, Owner]) -> None:
    """`owners` has those of the storages that we know, by their identity."""
    if not (bindings := native.bindings).storage_nbytes:
        cls = imported_class("torch", "UntypedStorage")
        for name in _MOVING_METHODS:
            if hasattr(cls, name):
                setattr(cls, name, _shadow(cls, name, owners))
        _learn_layout(sys.modules["torch"])
        bindings.storage_data_ptr = immortal(cls.data_ptr)
        bindings.storage_nbytes, bindings.storage_type = immortal(cls.nbytes), immortal(cls)
