"""An allocation from a pool, from the runtime or from a heap."""

import errno
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from leakcheck._spi import counted
from mpool._base.errors import MpoolError, RegistrationError
from mpool._cache.cache import Cache
from mpool._cache.segments import Segment, held_segments, only_segment
from mpool._heap import views
from mpool._heap.arena import Arena
from mpool._heap.borrowed import BorrowedArena
from mpool._heap.lease import Lease
from mpool._heap.renewing import holds_for
from mpool._heap.sharing import SharedBlock, share
from mpool._native.handles import Handle
from mpool._native.loader import native

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

Shape = int | Sequence[int]


class _ByPool(Mapping[str, Any]):
    """Looked up on demand, so that one unloaded transport does not hide the others' keys."""

    def __init__(self, block: "Block", keys: bool) -> None:
        self._block, self._keys = block, keys
        self._caches: dict[str, Cache] = {cache.name: cache for cache in block._parent.chunk_of(block).holds}
        if self._caches and not any(cache.table.open for cache in self._caches.values()):
            raise next(iter(self._caches.values())).revoked()

    def __getitem__(self, name: str) -> Any:
        cache, block = self._caches[name], self._block
        chunk = block._parent.chunk_of(block)
        holds = chunk.holds_under(cache, holds_for(chunk, cache, block), block._address, block._nbytes)
        segments = held_segments(cache, holds)
        return only_segment(cache, segments).key if self._keys else segments

    def __contains__(self, name: object) -> bool:
        return name in self._caches

    def __iter__(self) -> Iterator[str]:
        return iter(self._caches)

    def __len__(self) -> int:
        return len(self._caches)

    def __repr__(self) -> str:
        def shown(name: str) -> str:
            try:
                return repr(self[name])
            except MpoolError as error:
                return f"<{type(error).__name__}>"

        return "{" + ", ".join(f"{name!r}: {shown(name)}" for name in self) + "}"


class Block(Handle):
    """Registered memory from an `alloc`. It supports the buffer protocol and DLPack.

    A `with` frees it at its end, and dropping it without a free is a leak. After the free, asking for its keys or for
    a view raises `InvalidFreeError`.
    """

    __slots__ = ("__weakref__",)
    _parent: Arena

    def __init__(self) -> None:
        raise TypeError("a Block comes from the `alloc` of a Runtime, a Pool or a Heap")

    @property
    def address(self) -> int:
        """Its first byte. Once this is read, a lost block is reported as only possibly lost, since C may hold it."""
        return native.read_address(self)

    @property
    def nbytes(self) -> int:
        """Its size, as it was asked for."""
        return self._nbytes

    @property
    def keys(self) -> Mapping[str, Any]:
        """Its key in each pool, by the pool's name. The key of an unloaded transport raises `TransportGoneError`."""
        return _ByPool(self, keys=True)

    @property
    def segments(self) -> Mapping[str, tuple[Segment, ...]]:
        """By pool name, the regions that hold it: one, unless it is larger than the device's cap."""
        return _ByPool(self, keys=False)

    @property
    def key(self) -> Any:
        """The transport's key. Raises `RegistrationError` unless the block is one segment of one pool."""
        keys = self.keys
        if len(keys) != 1:
            raise RegistrationError(
                f"this block is registered with {counted(len(keys), 'pool')}, not one: use .keys[name]",
                status=errno.EINVAL,
            )
        chunk = self._parent.chunk_of(self)
        losses, key = chunk.table.losses, keys[next(iter(keys))]
        chunk.remember_key(key, losses)
        return key

    @property
    def offset(self) -> int:
        """For a block of a `Heap`: how far it lies into the heap's memory, with each extension after the last."""
        if not isinstance(self._parent, BorrowedArena):
            raise AttributeError(
                f"only a block of a heap over your own memory has an offset, and this is of {self._parent.name}"
            )
        return self._parent.offset_of(self._address)

    def view(self) -> memoryview:
        """Returns its bytes. Like every view, this keeps them from reuse, even after the block is freed."""
        return memoryview(self)

    def array(self, dtype: "DTypeLike" = "uint8", shape: Shape | None = None) -> "NDArray[Any]":
        """Returns the whole block as a flat numpy array, or its start as one of `shape`."""
        import numpy

        item = views.numpy_type(dtype)
        exporter: Any = views.exporter_of(self)
        return numpy.ndarray(views.fitted(shape, item, self._nbytes), item, exporter)

    def tensor(self, dtype: Any, shape: Shape | None = None) -> Any:
        """Returns the whole block as a flat torch tensor of a torch `dtype`, or its start as one of `shape`."""
        dimensions = views.fitted(shape, views.torch_type(dtype), self._nbytes)
        return views.tensor_of(Lease.of(self, is_view=True), dtype, dimensions)

    if TYPE_CHECKING:  # Compiled code serves the buffer protocol.

        def __buffer__(self, flags: int, /) -> memoryview: ...

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "NDArray[Any]":
        """numpy asks for this after the buffer was refused, and would otherwise make an array of one object."""
        return self.array().astype("uint8" if dtype is None else dtype, copy=bool(copy))

    def __dlpack__(self, **options: Any) -> Any:
        return views.dlpack_capsule(Lease.of(self, is_view=True), options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return views.dlpack_device(self._parent.memory)

    def share(self) -> SharedBlock:
        """Returns what another process needs to map it. Raises `MpoolError` unless the setting `shared` is on."""
        return share(self._parent.chunk_of(self).mapping, self._address, self._nbytes)

    def free(self, *, after: object = None) -> None:
        """Frees it. Its memory is reused once its views and registrations are gone too.

        `after` is a CUDA event, a future, a `btl.Transfer`, or a function that returns whether it is done. The memory
        also waits for that. A second free raises `InvalidFreeError`.
        """
        self._parent.free(self, sys._getframe(1), after)

    def set_aside(self) -> None:
        """Frees it, but keeps its memory from everyone until `return_to_pool`: a late transfer may still land."""
        self._parent.set_aside(self, sys._getframe(1))

    def return_to_pool(self) -> None:
        """Lets the memory of a block that was set aside be reused. Raises `InvalidFreeError` for any other block."""
        self._parent.take_back(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._parent.is_live(self):
            self._parent.free(self, sys._getframe(1))

    def __repr__(self) -> str:
        state = "" if self._parent.is_live(self) else ", freed"
        return f"<mpool.Block of {self._nbytes} bytes at {self._address:#x} from {self._parent.name}{state}>"


def after_free(block: Block) -> None:
    """The compiled `free` calls this when it has left work for Python."""
    block._parent.do_deferred_work()
