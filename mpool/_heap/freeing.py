"""`free(block_or_address)`: finding the block that is meant, or saying why there is none."""

from types import FrameType

from mpool._base.request import integer
from mpool._heap.allocator import Allocator
from mpool._heap.arena import Arena
from mpool._heap.chunk import Chunk
from mpool._heap.misuse import MISMATCHED_FREE, refuse_free
from mpool._native.handles import Handle
from mpool._native.loader import native


def _innermost_chunk(allocators: list[Allocator], address: int) -> Chunk[Arena] | None:
    chunks = (arena.chunk_at(address) for allocator in allocators for arena in allocator.arenas[:])
    return max(filter(None, chunks), key=lambda chunk: chunk.serial, default=None)


def _identify(allocators: list[Allocator], target: object) -> tuple[Arena, int] | None:
    """The arena and the address of the live block that is meant. None if `free` would refuse it."""
    arena = getattr(target, "_parent", None)
    if isinstance(target, Handle) and isinstance(arena, Arena):
        is_ours = any(arena.family is allocator.arenas for allocator in allocators)
        return (arena, target._address) if is_ours and arena.is_live(target) else None
    address = integer(target, "a block or its address")
    chunk = _innermost_chunk(allocators, address)
    return (chunk.arena, address) if chunk and chunk.arena.can_free(chunk, address) else None


def free_many(
    name: str, allocators: list[Allocator], targets: list[object], frame: FrameType, after: object
) -> None:
    """Frees none unless it can free all."""
    context, seen = allocators[0].context, set()
    for target in targets:
        if (block := _identify(allocators, target)) is None:
            return free(name, allocators, target, frame, None)  # It raises, and says why.
        if block in seen:
            site = context.site_of(frame)
            refuse_free(context, site, f"Address {block[1]:#x} is given twice to one free_many")
        seen.add(block)
    for target in targets:
        free(name, allocators, target, frame, after)


def free(name: str, allocators: list[Allocator], target: object, frame: FrameType, after: object) -> None:
    """`allocators` are those whose blocks may be freed through `name`."""
    context, arena = allocators[0].context, getattr(target, "_parent", None)
    if isinstance(target, Handle) and isinstance(arena, Arena):
        if any(arena.family is allocator.arenas for allocator in allocators):
            return arena.free(target, frame, after)
        address, allocated = target._address, target._site
    else:
        address, allocated = integer(target, "a block or its address"), 0
        if chunk := _innermost_chunk(allocators, address):
            return chunk.arena.free_address(chunk, address, frame, after)
        chunk = None if context.tables.inherited else native.chunk_at(address)
        arena = chunk.arena if chunk else None
    site = context.site_of(frame)
    if arena is None:
        refuse_free(context, site, f"Address {address:#x} is not stack'd, malloc'd or (recently) free'd")
    owner = arena.name if arena.context is context else f"{arena.name} of another runtime"
    detail = f"Address {address:#x} belongs to {owner}, not to {name}"
    allocated = allocated if arena.tables is context.tables else 0
    refuse_free(context, site, detail, message=MISMATCHED_FREE, allocated=allocated)
