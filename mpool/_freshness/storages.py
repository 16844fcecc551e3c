"""Seeing a torch storage move, by shadowing the methods of its class that move it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from mpool._freshness.buffers import imported_class
from mpool._native.cpython import immortal
from mpool._native.handles import Owner
from mpool._native.loader import native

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


def observe_moves(owners: Mapping[int, Owner]) -> None:
    """`owners` has those of the storages that we know, by their identity."""
    if not (bindings := native.bindings).storage_nbytes:
        cls = imported_class("torch", "UntypedStorage")
        for name in _MOVING_METHODS:
            if hasattr(cls, name):
                setattr(cls, name, _shadow(cls, name, owners))
        bindings.storage_data_ptr = immortal(cls.data_ptr)
        bindings.storage_nbytes, bindings.storage_type = immortal(cls.nbytes), immortal(cls)
