"""Checking what a caller asks to register."""

import errno
import operator
from typing import Any, NamedTuple

import btl
from mpool._base.errors import RegistrationError
from mpool._base.settings import CACHE_MODES, convert

_ALL = int(btl.Access.ALL)
_WRITES = _ALL & ~int(btl.Access.REMOTE_READ)


class Options(NamedTuple):
    access: int
    cache: str
    permanent: bool
    granule: int | None
    memory: str
    label: int = 0  # For its records.
    refusals: int = 0  # How often the device has refused it already.
    is_pin: bool = False  # Then it shares no region that a neighbour's end could make stale.


def integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r:.80}")
    return operator.index(value)


def checked_range(address: Any, nbytes: Any) -> tuple[int, int]:
    address, nbytes = integer(address, "address"), integer(nbytes, "nbytes")
    if nbytes <= 0:
        raise ValueError(f"a range must have at least one byte, not {nbytes}")
    if address < 0 or address + nbytes >= (1 << 64):
        raise ValueError(f"{nbytes} bytes at {address:#x} overflow the address space")
    return address, nbytes


def _names(access: int) -> str:
    return btl.Access(access).name or "NONE"


def checked_access(pool: str, device_access: int, access: Any, readonly: bool) -> int:
    if access is None:
        return device_access & ~_WRITES if readonly else device_access
    asked = int(integer(access, "access"))
    if not 0 <= asked <= _ALL:
        raise ValueError(f"access must be a combination of btl.Access flags, not {access!r}")
    if asked & ~device_access:
        raise RegistrationError(
            f"{pool} supports {_names(device_access)}, but {_names(asked)} was requested", status=errno.EACCES
        )
    if readonly and asked & _WRITES:
        raise RegistrationError(
            f"the buffer is read-only, so it cannot be registered for {_names(asked & _WRITES)}",
            status=errno.EACCES,
        )
    return asked


def checked_granule(granule: Any) -> int | None:
    if granule is not None and integer(granule, "granule") <= 0:
        raise ValueError(f"granule must be positive, not {granule}")
    return None if granule is None else int(granule)


def checked_mode(cache: Any, default: str) -> str:
    if cache is None:
        return default
    return cache if type(cache) is str and cache in CACHE_MODES else str(convert("cache", cache))
