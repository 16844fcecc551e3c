"""Sizes and counts as people write and read them. Every option, setting and scenario uses this grammar."""

import re

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_BITS_PER_UNIT = 10


def parse_size(text: str) -> int:
    """Reads 4096, 4_096, 0x1000, 4k, 4 KiB or 1.5MB. Every unit is a power of 1024.

    A fraction of a byte is dropped, but without a unit a fraction is refused: "1.5" is probably a mistake.
    """
    plain = text.strip().lower().replace("_", "")
    if re.fullmatch(r"0x[0-9a-f]{1,16}", plain):
        return int(plain, 16)
    match = re.fullmatch(r"([0-9]{1,20})(?:\.([0-9]{1,20}))?\s*(?:([kmgt])(?:i?b|i)?|b|bytes?)?", plain)
    if not match or (match[2] and not match[3]):
        raise ValueError(f"{text[:60]!r} is not a size; write one such as 4096, 4k, 4 KiB or 0x1000")
    whole, fraction, unit = match[1], match[2] or "", match[3] or " "
    unit_bytes = 1 << (_BITS_PER_UNIT * " kmgt".index(unit))
    return int(int(whole + fraction) * unit_bytes // 10 ** len(fraction))


def format_size(nbytes: int) -> str:
    """Writes a size in the largest unit that it fills, to two decimals at most, as in "1.5 MiB"."""
    power = min(max(nbytes.bit_length() - 1, 0) // _BITS_PER_UNIT, len(_UNITS) - 1)
    number = f"{nbytes / (1 << (_BITS_PER_UNIT * power)):.2f}".rstrip("0").rstrip(".")
    return f"{number} {_UNITS[power]}"


def counted(count: int, noun: str) -> str:
    """Writes "1 block" or "2,048 blocks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
