"""The checking mode's patterns: red zones around a block, and poison in a freed one."""

from mpool._kernels.compiler.decorators import builtin, kernel
from mpool._kernels.compiler.intrinsics import load_byte
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import record_at
from mpool._kernels.core.bits import has_any
from mpool._kernels.heap.spans import span_of_record
from mpool._native.layout import GUARDED, POISON_BYTE, POISONED, RED_ZONE_BYTE, TAIL_GUARDED, Heap


@builtin
def rear_zone_bytes(heap: Heap, index: int) -> int:
    record = record_at(index)
    if not has_any(record.state, TAIL_GUARDED):
        return heap.red_zone * has_any(record.state, GUARDED)
    span = span_of_record(index)
    return min(heap.red_zone, span.start + span.nbytes - record.address - record.nbytes)


@builtin
def paint(heap: Heap, index: int) -> None:
    record = record_at(index)
    if has_any(record.state, GUARDED):
        c.memset(record.address - heap.red_zone, RED_ZONE_BYTE, heap.red_zone)
    if has_any(record.state, GUARDED | TAIL_GUARDED):
        c.memset(record.address + record.nbytes, RED_ZONE_BYTE, rear_zone_bytes(heap, index))
    if has_any(record.state, POISONED):
        c.memset(record.address, POISON_BYTE, record.nbytes)


@kernel
def first_other_byte(address: int, nbytes: int, byte: int) -> int:
    # Memory that equals itself shifted by one is all one byte, and libc compares fastest.
    if load_byte(address) == byte and c.memcmp(address, address + 1, nbytes - 1) == 0:
        return 0
    for candidate in range(address, address + nbytes):
        if load_byte(candidate) != byte:
            return candidate
    return 0


@builtin
def first_damage(heap: Heap, index: int) -> int:
    """The address of a byte that was written and should not have been, or 0."""
    record = record_at(index)
    damage = 0
    if has_any(record.state, POISONED):
        damage = first_other_byte(record.address, record.nbytes, POISON_BYTE)
    if has_any(record.state, GUARDED | TAIL_GUARDED):
        rear = rear_zone_bytes(heap, index)
        damage = damage or first_other_byte(record.address + record.nbytes, rear, RED_ZONE_BYTE)
    if has_any(record.state, GUARDED):
        damage = damage or first_other_byte(record.address - heap.red_zone, heap.red_zone, RED_ZONE_BYTE)
    return damage
