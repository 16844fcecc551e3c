"""`free(block_or_address)`: finding the block that is meant, or saying why there is none."""

from types import FrameType

from mpool._allocator import Allocator
from mpool._arena import Arena
from mpool._block import Block
from mpool._context import Context
from mpool._misuse import MISMATCHED_FREE, refuse_free
from mpool._native.loader import native
from mpool._request import integer


def _site(context: Context, frame: FrameType) -> int:
    return 0 if context.process.inherited else int(native.site_of(frame, context.settings.num_callers))


def free(
    context: Context, name: str, allocators: list[Allocator], target: Block | int, frame: FrameType
) -> None:
    """`allocators` are those whose blocks may be freed through `name`."""
    address = target._address if isinstance(target, Block) else integer(target, "a block or its address")
    arena: Arena | None = target._owner if isinstance(target, Block) else None
    allocated = target._site if isinstance(target, Block) else 0
    if arena is None:
        ours = [arena for allocator in allocators for arena in allocator.arenas[:]]
        for arena in ours:
            if chunk := arena.chunk_at(address):
                return arena.free_address(chunk, address, frame)
        arena = next((chunk.arena for chunk in context.process.chunks_touching(address, address + 1)), None)
    elif isinstance(target, Block) and arena.allocator in allocators:
        return arena.free(target, frame)
    if arena is None:
        refuse_free(
            context,
            _site(context, frame),
            f"Address {address:#x} is not stack'd, malloc'd or (recently) free'd",
        )
    owner = arena.name if arena.context is context else f"{arena.name} of another runtime"
    refuse_free(
        context,
        _site(context, frame),
        f"Address {address:#x} belongs to {owner}, not to {name}",
        message=MISMATCHED_FREE,
        allocated=allocated if arena.process is context.process else 0,
    )
