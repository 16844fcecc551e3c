"""Named tests of flags, the fields of `Region.state`, and alignment to a power of two."""

from mpool._kernels.compiler.decorators import inlined
from mpool._native.layout import HOLDERS, KIND_BITS, KIND_SHIFT, PHASE, VALID


@inlined
def align_down(value: int, alignment: int) -> int:
    return value & -alignment


@inlined
def align_up(value: int, alignment: int) -> int:
    return (value + alignment - 1) & -alignment


@inlined
def has_any(word: int, flags: int) -> bool:
    return (word & flags) != 0


@inlined
def has_all(word: int, flags: int) -> bool:
    return (word & flags) == flags


@inlined
def has_bit(mask: int, number: int) -> bool:
    return ((mask >> number) & 1) != 0


@inlined
def kind_of(state: int) -> int:
    return (state >> KIND_SHIFT) & KIND_BITS


@inlined
def phase_of(state: int) -> int:
    return state & PHASE


@inlined
def is_idle(state: int) -> bool:
    """Whether a lookup may find the region, and nobody holds it."""
    return (state & (VALID | HOLDERS)) == VALID


@inlined
def low_half(word: int) -> int:
    """The `int` that a C function returned, which fills only half of its register."""
    return (word << 32) >> 32
