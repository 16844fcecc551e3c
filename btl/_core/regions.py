"""The values that describe a region: its range, access and kind of memory, and the key that names it."""

import enum
from typing import NamedTuple

from btl._core.bits import ADDRESS_LIMIT

MEMORY_KINDS = ("host", "cuda")


class Access(enum.IntFlag):
    """What a device may do to a region, besides reading it locally."""

    NONE = 0
    LOCAL_WRITE = 1
    REMOTE_READ = 2
    REMOTE_WRITE = 4
    REMOTE_ATOMIC = 8
    ALL = 15


class Request(NamedTuple):
    """A range to register, aligned as the device asks. `memory` is `"host"` or `"cuda:N"`."""

    address: int
    nbytes: int
    access: Access
    memory: str = "host"


class Key(NamedTuple):
    """A region's names: `local` in this process (lkey), `remote` for a peer (rkey), `handle` for the transport."""

    local: int = 0
    remote: int = 0
    handle: int = 0


def parse_memory(text: object) -> str:
    """The normal form of "host", "cuda:N" or "cuda", which means "cuda:0". Anything else is a ValueError."""
    if text == "host":
        return "host"
    if text == "cuda":
        return "cuda:0"
    kind, _, number = text.partition(":") if isinstance(text, str) else ("", "", "")
    # The number must fit the 32 bits of btl_request.memory_id.
    if kind != "cuda" or not number.isdecimal() or len(number) > 10 or int(number) >= (1 << 32):
        raise ValueError(f"memory must be 'host' or 'cuda:N', not {text!r:.80}")
    return f"cuda:{int(number)}"


def split_memory(text: object) -> tuple[str, int]:
    """The kind of memory and its device's number, which is 0 for "host"."""
    kind, _, number = parse_memory(text).partition(":")
    return kind, int(number or 0)


def check_range(address: int, nbytes: int) -> None:
    """Refuse a range that is empty, or that C would wrap around or truncate."""
    if address < 0 or nbytes <= 0 or address + nbytes >= ADDRESS_LIMIT:
        raise ValueError(f"{nbytes} bytes at {address:#x} is an empty or overflowing range")
