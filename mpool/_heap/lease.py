"""Leases: what keeps a block's memory from reuse while a view or a registration still refers to it."""

from mpool._freshness.buffers import OwnMemory
from mpool._native.handles import Handle
from mpool._native.layout import VIEW_LEASE
from mpool._native.loader import native


class Lease(OwnMemory):
    """While one is alive, its block is neither reused nor unmapped, even if it was freed.

    Its finalizer is a kernel, which a KeyboardInterrupt cannot cut short.
    """

    __slots__ = ()

    @classmethod
    def of(cls, block: Handle, *, is_view: bool = False) -> "Lease":
        """Raises InvalidFreeError if the block was freed. With `is_view`, outliving the block is a warning."""
        share = VIEW_LEASE if is_view else 1
        if isinstance(lease := native.new_lease(block, share), Lease):
            return lease
        arena, lease = block._parent, cls()  # It was freed, or else it has outlived its heap.
        lease._parts = arena.chunk_of(block).mapping
        lease._leases = share
        native.begin_lease(lease, block)
        if not arena.is_live(block):  # Another thread freed it just before.
            arena.chunk_of(block)
        return lease

    @property
    def memory(self) -> str:
        return str(self._parent._parent.memory)


class AutomaticBlock(OwnMemory):
    """The block behind an array or a tensor from `empty`. Its finalizer, a kernel, frees it.

    Its record is permanent, so it is no leak. `_kept` is the runtime, pool or heap that it came from.
    """

    __slots__ = ()

    @property
    def memory(self) -> str:
        return str(self._parent.memory)
