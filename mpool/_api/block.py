"""An allocation from a pool or from the runtime."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from mpool._base.errors import MpoolError
from mpool._cache.cache import Cache
from mpool._cache.index import region_of
from mpool._cache.segments import Segment, held_segments, only_key
from mpool._heap.arena import Arena
from mpool._heap.lease import Lease
from mpool._heap.sharing import SharedBlock, share
from mpool._native.handles import Handle
from mpool._native.loader import native

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


class _ByPool(Mapping[str, Any]):
    """Looked up on demand, so that one unloaded transport does not hide the others' keys."""

    def __init__(self, block: "Block", keys: bool) -> None:
        self._block, self._keys = block, keys
        self._caches: dict[str, Cache] = {cache.name: cache for cache in block._parent.chunk_of(block).holds}
        if self._caches and not any(cache.table.open for cache in self._caches.values()):
            raise next(iter(self._caches.values())).revoked()

    def __getitem__(self, name: str) -> Any:
        cache, block = self._caches[name], self._block
        holds = block._parent.chunk_of(block).holds[cache]
        if len(holds) > 1 and cache.table.open:
            start, end, region = block._address, block._address + block._nbytes, cache.tables.region
            holds = [
                hold
                for hold in holds
                if region(region_of(hold)).start < end and region(region_of(hold)).end > start
            ]
        segments = held_segments(cache, holds)
        return only_key(cache, segments) if self._keys else segments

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
    """Registered memory, until it is freed. Dropping it instead is a leak. A context manager."""

    __slots__ = ("__weakref__",)
    _parent: Arena

    def __init__(self) -> None:
        raise TypeError("a Block comes from Runtime.alloc or Pool.alloc")

    @property
    def address(self) -> int:
        """Once this is read, a lost block is only possibly lost: C may hold it."""
        return native.read_address(self)

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def keys(self) -> Mapping[str, Any]:
        """By pool name. A revoked key raises TransportGoneError."""
        return _ByPool(self, keys=True)

    @property
    def segments(self) -> Mapping[str, tuple[Segment, ...]]:
        """By pool name, the regions that hold it: one, unless it is larger than the device's cap."""
        return _ByPool(self, keys=False)

    def view(self) -> memoryview:
        return memoryview(self.array())  # type: ignore[arg-type, unused-ignore]

    def array(
        self, dtype: "DTypeLike" = "uint8", shape: int | tuple[int, ...] | None = None
    ) -> "NDArray[Any]":
        """The whole block as a flat array, or its start as one of `shape`."""
        import numpy

        item = numpy.dtype(dtype)
        if item.hasobject or not item.itemsize:
            raise TypeError(f"a block holds plain bytes, so it cannot be an array of {item}")
        octets = numpy.asarray(Lease.of(self, is_view=True))
        dimensions = (-1,) if shape is None else tuple(numpy.atleast_1d(shape).tolist())
        needed = item.itemsize * int(numpy.prod(dimensions, dtype=object))
        if min(dimensions, default=0) >= 0 and needed > self._nbytes:
            raise ValueError(
                f"shape {shape} of {item} needs {needed} bytes, and the block has {self._nbytes}"
            )
        if needed < 0 and self._nbytes % item.itemsize:
            raise ValueError(f"a block of {self._nbytes} bytes is no whole number of {item}; give a shape")
        return (octets if needed < 0 else octets[:needed]).view(item).reshape(dimensions)

    def share(self) -> SharedBlock:
        """What another process of the same user needs to map it. Needs the setting `shared`."""
        return share(self._parent.chunk_of(self).mapping, self._address, self._nbytes)

    def free(self) -> None:
        """Its memory is reused once its views and registrations are gone too. A second free raises."""
        self._parent.free(self, sys._getframe(1))

    def set_aside(self) -> None:
        """Frees it, but keeps its memory from everyone until `return_to_pool`: a late transfer may still land."""
        self._parent.set_aside(self, sys._getframe(1))

    def return_to_pool(self) -> None:
        """Ends `set_aside`."""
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
