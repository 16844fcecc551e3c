"""Rounding to a multiple."""

import os

PAGE = os.sysconf("SC_PAGE_SIZE")


def align_down(value: int, multiple: int) -> int:
    return value - value % multiple


def align_up(value: int, multiple: int) -> int:
    return value + (-value % multiple)


def aligned_range(start: int, end: int, multiple: int) -> tuple[int, int]:
    """The smallest range of whole multiples that covers this one."""
    return start - start % multiple, end + (-end % multiple)


def is_power_of_two(value: int) -> bool:
    return value > 0 and value.bit_count() == 1
