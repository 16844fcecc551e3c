"""Names for the arithmetic on addresses and on sets of flags."""

import os
from collections.abc import Mapping
from typing import Any

PAGE = os.sysconf("SC_PAGE_SIZE")
ADDRESS_LIMIT = 1 << 64  # The first value that no longer fits a pointer or a size_t.


def is_integer(value: object) -> bool:
    """numpy's integers are, and True and False are not."""
    return hasattr(value, "__index__") and not isinstance(value, bool)


def is_aligned(number: int, alignment: int) -> bool:
    return number % alignment == 0


def align_down(number: int, alignment: int) -> int:
    return number - (number % alignment)


def align_up(number: int, alignment: int) -> int:
    return align_down(number + alignment - 1, alignment)


def has_all(flags: int, wanted: int) -> bool:
    """Whether every bit of `wanted` is set in `flags`."""
    return (int(flags) & int(wanted)) == wanted


def has_any(flags: int, wanted: int) -> bool:
    """Whether at least one bit of `wanted` is set in `flags`."""
    return (int(flags) & int(wanted)) != 0


def translate_flags(flags: int, table: Mapping[Any, int]) -> int:
    """Turn our flags into a library's. `table` maps each of our flags to the library's bits for it."""
    translated = 0
    for ours, theirs in table.items():
        if has_all(flags, ours):
            translated |= theirs
    return translated
