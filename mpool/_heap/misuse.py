"""Reporting misuse of blocks, in valgrind's words."""

import ctypes
from typing import NoReturn

from leakcheck._spi import BLOCK, KIND_MASK
from mpool._base.errors import InvalidFreeError
from mpool._native.functions import HeapAddress
from mpool._native.layout import POISON_BYTE, RED_ZONE_BYTE
from mpool._native.loader import native
from mpool._state.context import Context

INVALID_FREE = "Invalid free() / delete / delete[] / realloc()"
MISMATCHED_FREE = "Mismatched free() / delete / delete []"


def locate(address: int, start: int, nbytes: int, is_freed: bool) -> str:
    if address < start:
        place = f"{start - address:,} bytes before"
    elif address >= start + nbytes:
        place = f"{address - start - nbytes:,} bytes after"
    else:
        place = f"{address - start:,} bytes inside"
    verb = "free'd" if is_freed else "alloc'd"
    return f"Address {address:#x} is {place} a block of size {nbytes:,} {verb}"


def refuse_free(
    context: Context, site: int, detail: str, message: str = INVALID_FREE, allocated: int = 0, freed: int = 0
) -> NoReturn:
    if context.tables.inherited:
        raise InvalidFreeError(f"{message}\n {detail}")
    raise InvalidFreeError(
        context.scope.error(
            "invalid-free", message, site=site, detail=detail, allocated=allocated, freed=freed
        )
    )


def report_damage(context: Context, heap: HeapAddress, index: int, site: int) -> bool:
    """Records a write to a block's red zones or poison, if there was one, and paints them again."""
    if not (address := native.first_damage(heap, index)):
        return False
    record = context.tables.records.record(index)
    start, nbytes, is_freed = record.address, record.nbytes, (record.state & KIND_MASK) != BLOCK
    allocated, freed = record.site, record.end_site
    if address < start:
        intact, end = RED_ZONE_BYTE, start
    elif address < start + nbytes:
        intact, end = POISON_BYTE, start + nbytes
    else:
        intact, end = RED_ZONE_BYTE, start + nbytes + native.rear_zone_bytes(heap, index)
    written = ctypes.string_at(address, min(end - address, 1 << 16)).partition(bytes([intact]))[0]
    native.paint(heap, index)
    message, detail = (
        f"Invalid write of size {max(len(written), 1)}",
        locate(address, start, nbytes, is_freed),
    )
    context.scope.error("invalid-write", message, site=site, detail=detail, allocated=allocated, freed=freed)
    return True
