"""Sizes as people write and read them."""

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def parse_size(text: str) -> int:
    """Reads 4096, 4_096, 0x1000, 4k, 4 KiB or 1.5MB. Every unit is a power of 1024."""
    import re

    plain = text.strip().lower().replace("_", "")
    if re.fullmatch(r"0x[0-9a-f]{1,16}", plain):
        return int(plain, 16)
    match = re.fullmatch(r"([0-9]{1,20})(?:\.([0-9]{1,20}))?\s*(?:([kmgt])(?:i?b|i)?|b|bytes?)?", plain)
    if not match or (match[2] and not match[3]):
        raise ValueError(f"{text[:60]!r} is not a size; write one such as 4096, 4k, 4 KiB or 0x1000")
    fraction = match[2] or ""
    return int((int(match[1] + fraction) << 10 * " kmgt".index(match[3] or " ")) // 10 ** len(fraction))


def format_size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{nbytes / (1 << 10 * power):.2f}".rstrip("0").rstrip(".") + f" {_UNITS[power]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
