"""The kernels call these for a runtime that is being recorded. Each takes a handle and a number."""

import ctypes
from typing import Any

from leakcheck._spi import PERMANENT
from mpool._heap.allocator import RUNTIME_NAME
from mpool._native.layout import INDEX_MASK, Request


def registered(handle: Any, address: int) -> None:
    cache, request = handle._parent, Request.from_address(address)
    if observer := cache.context.observer:
        cover = cache.from_index(request.start)[0], request.end - request.start
        owner = ctypes.cast(request.owner, ctypes.py_object).value
        observer.registered(cache.name, handle, request.site, [cover], cache.options_of(request), owner)


def released(handle: Any, _: int) -> None:
    if observer := handle._parent.context.observer:
        observer.released(handle)


def allocated(block: Any, alignment: int) -> None:
    arena = block._parent
    if observer := arena.context.observer:
        is_permanent = bool(arena.tables.records.record(block._ticket & INDEX_MASK).state & PERMANENT)
        observer.allocated(None if arena.name == RUNTIME_NAME else arena.name, block, alignment, is_permanent)


def freed(block: Any, _: int) -> None:
    if observer := block._parent.context.observer:
        observer.freed(block)
