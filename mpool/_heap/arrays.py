"""Arrays and tensors that are born in a heap: `empty` and `numpy_allocator`.

Each has an AutomaticBlock, which frees itself with its last reference. A tensor's storage holds that reference. An
array cannot, because numpy resizes only an array that has no base. So the array owns its data, its allocator is ours,
and `pooled_arrays` holds the block until numpy frees the data. There is one such allocator in the process, since
arrays use it for as long as they live. A context variable tells it which heap new arrays are to come from.

When such an array is registered, `mpool._freshness.owners` wraps our allocator as it would any other.
"""

import contextlib
import ctypes
import math
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any

from leakcheck._spi import PERMANENT
from mpool._base.errors import MpoolError
from mpool._base.interrupts import call_into
from mpool._base.request import integer
from mpool._freshness.owners import HANDLER_CAPSULE
from mpool._heap import views
from mpool._heap.allocator import Allocator, Wanted, checked_size
from mpool._heap.lease import AutomaticBlock
from mpool._native.cpython import capsule_pointer, immortal, new_capsule
from mpool._native.handles import Handle
from mpool._native.layout import AUTOMATIC_BLOCK, MIN_ALIGNMENT, ArrayHandler
from mpool._native.loader import native, symbol_address

# Places in the table of numpy's C functions. They are part of its binary interface.
_NEW_FROM_DESCR, _SET_HANDLER, _DEFAULT_HANDLER = 94, 304, 306
_HANDLER_NAME_AND_VERSION = b"mpool".ljust(127, b"\0") + b"\1"
_MOST_ITEM_TYPES = 256
_MOST_DIMENSIONS = 64

pooled_arrays: dict[int, AutomaticBlock] = {}
item_types: dict[object, tuple[int, object]] = {}
array_source = ContextVar[Handle | None]("mpool.numpy_allocator", default=None)


@cache
def _numpy_allocator() -> tuple[object, Callable[[object], object]]:
    """Tells the kernels of numpy. Returns our allocator, and numpy's function that swaps the current one."""
    import numpy

    native.find_owner(numpy.empty(1), 0, 0, False)  # At their first array, the kernels check its layout.
    if not native.bindings.plain_array_type:
        raise MpoolError(f"numpy {numpy.__version__} lays out its arrays in a way that mpool does not know")
    core: Any = numpy.empty
    functions = ctypes.cast(
        capsule_pointer(vars(core.__self__)["_ARRAY_API"], None), ctypes.POINTER(ctypes.c_size_t)
    )
    ordinary = ctypes.py_object.from_address(functions[_DEFAULT_HANDLER]).value
    handler = ArrayHandler(
        (ctypes.c_int64 * 16).from_buffer_copy(_HANDLER_NAME_AND_VERSION),
        capsule_pointer(ordinary, HANDLER_CAPSULE),
        *(symbol_address(f"pooled_{name}") for name in ("malloc", "calloc", "realloc", "free")),
    )
    capsule = new_capsule(ctypes.addressof(handler), HANDLER_CAPSULE, None)
    immortal((handler, HANDLER_CAPSULE))
    native.bindings.new_array, native.bindings.pooled_handler = functions[_NEW_FROM_DESCR], immortal(capsule)
    return capsule, ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(functions[_SET_HANDLER])


def _automatic_block(
    allocator: Allocator, nbytes: int, wanted: Wanted, frame: FrameType | None
) -> AutomaticBlock:
    block = AutomaticBlock()
    block._kept = allocator.frontend
    allocator.alloc(block, checked_size(nbytes), wanted._replace(flags=PERMANENT | AUTOMATIC_BLOCK), frame)
    return block


def empty(allocator: Allocator, shape: Any, dtype: Any, wanted: Wanted, frame: FrameType) -> Any:
    is_tensor, dimensions = views.is_torch_type(dtype), views.dimensions_of(shape)
    item = views.torch_type(dtype) if is_tensor else views.numpy_type(dtype)
    if min(dimensions, default=0) < 0 or len(dimensions) > _MOST_DIMENSIONS:
        raise ValueError(
            f"a shape has up to {_MOST_DIMENSIONS} sizes, none of them negative, not {shape!r:.80}"
        )
    if not is_tensor:
        views.require_host(allocator.memory, TypeError)
        _numpy_allocator()
    if len(item_types) < _MOST_ITEM_TYPES and (is_tensor or item is dtype or type(dtype) in (str, type)):
        item_types.setdefault(dtype, (item.itemsize, None if is_tensor else item))
    nbytes = item.itemsize * math.prod(dimensions)
    if not nbytes and is_tensor:
        return sys.modules["torch"].empty(
            dimensions, dtype=item, device=allocator.memory.replace("host", "cpu")
        )
    if not nbytes:
        return sys.modules["numpy"].empty(dimensions, item)
    block = _automatic_block(allocator, nbytes, wanted, frame)
    return (
        views.tensor_of(block, item, dimensions) if is_tensor else native.array_over(block, item, dimensions)
    )


def make_array_room(source: Handle, nbytes: int) -> AutomaticBlock | None:
    """Our numpy allocator calls this when it needs Python. With None, the array gets ordinary memory."""
    frontend: Any = source._kept
    token = array_source.set(None)  # A transport may make arrays too, while it registers the new chunk.
    try:
        wanted = Wanted(MIN_ALIGNMENT, 0, source._flags, None)
        return _automatic_block(frontend._allocator, nbytes, wanted, sys._getframe().f_back)
    except (MpoolError, ValueError):
        return None
    finally:
        array_source.reset(token)


@contextlib.contextmanager
def numpy_allocator(allocator: Allocator, min_bytes: Any, label: Any) -> Iterator[None]:
    if not 0 <= integer(min_bytes, "min_bytes") < 1 << 63:
        raise ValueError(f"min_bytes must be a size, not {min_bytes}")
    views.require_host(allocator.memory, TypeError)
    allocator.usable_caches()  # This raises if there can be no new blocks.
    native.count_call()  # Our allocator cannot poll the waits itself, since numpy takes no exception from it.
    source = Handle()
    source._kept, source._nbytes = allocator.frontend, max(int(min_bytes), 1)
    source._flags = allocator.context.tables.ledger.names.label(label)
    ours, swap_allocator = _numpy_allocator()
    earlier_source = array_source.get()
    earlier: list[object] = []
    try:
        array_source.set(source)
        call_into(earlier, swap_allocator, ours)
        yield
    finally:
        array_source.set(earlier_source)
        if earlier:
            swap_allocator(earlier[0])
