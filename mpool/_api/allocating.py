"""The calls that a Runtime, a Pool and a Heap share: each has a heap of blocks."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, SupportsIndex

from mpool._api.block import Block, Shape
from mpool._base.errors import LimitError
from mpool._heap import arrays, freeing
from mpool._heap.allocator import Allocator, checked_size
from mpool._native.handles import Frontend
from mpool._native.loader import native


class Allocating(Frontend):
    """Blocks from a runtime are registered with every usable pool, and those from a pool or its heaps with that one."""

    _allocator: Allocator

    def _freeable(self) -> tuple[str, list[Allocator]]:
        """What errors call this, and the allocators whose blocks may be freed through it."""
        return self._allocator.name, [self._allocator]

    def alloc(
        self,
        nbytes: int,
        *,
        alignment: int = 64,
        permanent: bool = False,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Block:
        """Returns a block of registered memory.

        - `alignment` is a power of two.
        - `permanent` says that it is meant to last until `finalize`, and is no leak.
        - `timeout` is how many seconds to wait for room at a limit, before `LimitError` is raised.
        - `label` is a short string that reports and the inventory show.
        """
        block, wanted = Block.__new__(Block), self._allocator.wanted(alignment, permanent, timeout, label)
        self._allocator.alloc(block, checked_size(nbytes), wanted, sys._getframe(1))
        return block

    def try_alloc(
        self,
        nbytes: int,
        *,
        alignment: int = 64,
        permanent: bool = False,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Block | None:
        """Like `alloc`, but returns `None` where that raises `LimitError`."""
        block, wanted = Block.__new__(Block), self._allocator.wanted(alignment, permanent, timeout, label)
        try:
            self._allocator.alloc(block, checked_size(nbytes), wanted, sys._getframe(1))
        except LimitError:
            return None
        return block

    def alloc_many(
        self,
        sizes: Iterable[SupportsIndex],
        *,
        alignment: int = 64,
        permanent: bool = False,
        timeout: float | None = None,
        label: str | None = None,
    ) -> list[Block]:
        """Like `alloc`, but returns a block for each size. If it raises, it has allocated none."""
        wanted = self._allocator.wanted(alignment, permanent, timeout, label)
        native.count_call()
        return self._allocator.alloc_many(Block, list(sizes), wanted, sys._getframe(1))

    def free(self, block_or_address: Block | int, *, after: object = None) -> None:
        """Frees one of its blocks, as `Block.free` does.

        A second, interior or foreign free raises `InvalidFreeError`, and changes nothing.
        """
        freeing.free(*self._freeable(), block_or_address, sys._getframe(1), after)

    def free_many(self, blocks: Iterable[Block | int], *, after: object = None) -> None:
        """Frees all of these blocks or addresses, or else none: one that `free` would refuse raises."""
        targets: list[Any] = list(blocks)
        frame, context = sys._getframe(1), self._allocator.context
        if targets and after is None and native.free_plain_blocks(self, targets, context.site_of(frame)):
            targets[0]._parent.do_deferred_work()
        else:
            freeing.free_many(*self._freeable(), targets, frame, after)

    def empty(
        self,
        shape: Shape,
        dtype: Any,
        *,
        alignment: int = 64,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Any:
        """Returns an uninitialized numpy array in registered memory, or a torch tensor if `dtype` is torch's.

        Its memory goes back with its last view, so it needs no `free` and is no leak. The options are those of `alloc`.
        """
        wanted = self._allocator.wanted(alignment, False, timeout, label)
        return arrays.empty(self._allocator, shape, dtype, wanted, sys._getframe(1))

    def numpy_allocator(
        self, min_bytes: int = 16384, *, label: str | None = None
    ) -> AbstractContextManager[None]:
        """Returns a context manager, within which numpy's new arrays of `min_bytes` or more are as if from `empty`.

        At a limit, an array gets ordinary memory instead.
        """
        return arrays.numpy_allocator(self._allocator, min_bytes, label)
