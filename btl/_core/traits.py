"""A device's traits: which values each may have, and its normal form. `Device` gives their defaults."""

import _thread
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Protocol, TypedDict

from btl._core.bits import align_down, is_aligned, is_integer
from btl._core.errors import did_you_mean
from btl._core.regions import MEMORY_KINDS, Access

THREADING_LEVELS = ("caller", "serialized", "concurrent")
CAPABILITIES = ("rma", "network", "transfers", "revocation")
ADDRESSING_MODES = ("virtual", "offset")
MODES = ("local_key", "provider_key", "mapped", "no_overlap", "by_address", "writable")
PROGRESS_MODES = ("manual", "auto")


class Lock(Protocol):
    def acquire(self, blocking: bool = ..., timeout: float = ...) -> bool: ...
    def release(self) -> None: ...


def _lock(value: Any) -> object:
    is_lock = (
        hasattr(value, "acquire") and hasattr(value, "release") and not isinstance(value, _thread.LockType)
    )
    if not (value is None or is_lock):
        raise ValueError("a reentrant lock, such as a threading.RLock, or None")
    return value


def _integer(value: Any, least: int) -> int:
    if not is_integer(value) or operator.index(value) < least:
        raise ValueError(f"an integer of at least {least}")
    return operator.index(value)


def _cap(value: Any) -> int | None:
    try:
        return None if value is None else _integer(value, 1)
    except ValueError:
        raise ValueError("a positive integer, or None for no cap") from None


def _alignment(value: Any) -> int:
    alignment = _integer(value, 1)
    if alignment.bit_count() != 1:
        raise ValueError("a power of two")
    return alignment


def _flag(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def _access(value: Any) -> Access:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value <= Access.ALL:
        raise ValueError("a combination of btl.Access flags")
    return Access(value)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _memory(value: Any) -> tuple[str, ...]:
    kinds = _as_tuple(value)
    if not kinds or any(kind not in MEMORY_KINDS for kind in kinds):
        raise ValueError("'host', 'cuda' or a tuple of both")
    return tuple(kind for kind in MEMORY_KINDS if kind in kinds)


def _some_of(choices: tuple[str, ...]) -> Callable[[Any], tuple[str, ...]]:
    def normalise(value: Any) -> tuple[str, ...]:
        words = _as_tuple(value)
        if any(word not in choices for word in words):
            raise ValueError(f"a tuple of some of {choices}")
        return tuple(word for word in choices if word in words)

    return normalise


def _one_of(*choices: str | None) -> Callable[[Any], object]:
    def normalise(value: Any) -> object:
        if value not in choices:
            raise ValueError(f"one of {choices}")
        return value

    return normalise


def _device_name(value: Any) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable()):
        raise ValueError("a string of printable characters")
    return value


# Each function returns its trait's normal form, or raises ValueError with what the trait must be.
TRAITS: Mapping[str, Callable[[Any], object]] = {
    "alignment": _alignment,
    "overlap": _flag,
    "max_region_bytes": _cap,
    "max_regions": _cap,
    "access": _access,
    "memory": _memory,
    "threading": _one_of(*THREADING_LEVELS),
    "by_address": _flag,
    "keep_idle": _flag,
    "needs_writable": _flag,
}
_OTHER_TRAITS: Mapping[str, Callable[[Any], object]] = {
    "capabilities": _some_of(CAPABILITIES),
    "addressing": _one_of(*ADDRESSING_MODES, None),
    "modes": _some_of(MODES),
    "progress": _one_of(*PROGRESS_MODES),
    "max_transfer_bytes": _cap,
    "lock": _lock,
}
_ATTRIBUTES = {
    "name": _device_name,
    "active_ports": lambda value: _integer(value, 0),
    **TRAITS,
    **_OTHER_TRAITS,
}


class Traits(TypedDict, total=False):
    """The same, for a type checker. A test keeps the two in step."""

    alignment: int
    overlap: bool
    max_region_bytes: int | None
    max_regions: int | None
    access: Access
    memory: str | Iterable[str]
    threading: Literal["caller", "serialized", "concurrent"]
    by_address: bool
    keep_idle: bool
    needs_writable: bool
    capabilities: str | Iterable[str]
    addressing: Literal["virtual", "offset"] | None
    modes: str | Iterable[str]
    progress: Literal["manual", "auto"]
    max_transfer_bytes: int | None
    lock: Lock | None


def refuse_unknown_traits(names: Iterable[str]) -> None:
    known = [*TRAITS, *_OTHER_TRAITS]
    for name in names:
        if name not in known:
            raise TypeError(
                f"unknown trait {name!r}.{did_you_mean(name, known)} The traits are {', '.join(known)}."
            )


def _is_given(device: Any, trait: str) -> bool:
    """Whether the device or a subclass sets the trait. The last class that does is `Device`, with the default."""
    return trait in vars(device) or sum(trait in vars(cls) for cls in type(device).__mro__) > 1


def _apply_by_address(device: Any) -> None:
    if device.overlap and _is_given(device, "overlap"):
        raise ValueError(
            f"device {device.name!r}: overlap must be False with by_address, since an address cannot tell "
            "overlapping regions apart"
        )
    for trait, implied in (("overlap", False), ("alignment", 1)):
        if not _is_given(device, trait):
            setattr(device, trait, implied)


def check_traits(device: Any) -> None:
    """Put a device's name, ports and traits in normal form, in place, or raise ValueError."""
    for attribute, normalise in _ATTRIBUTES.items():
        given = getattr(device, attribute)
        try:
            normal = normalise(given)
        except ValueError as wanted:
            raise ValueError(f"device {device.name!r}: {attribute} must be {wanted}, not {given!r}") from None
        # A trait may be a read-only property, which is fine while it is already normal.
        if type(normal) is not type(given) or normal != given:
            setattr(device, attribute, normal)
    if device.by_address:
        _apply_by_address(device)
    if (cap := device.max_region_bytes) is not None and not is_aligned(cap, device.alignment):
        if cap < device.alignment:
            raise ValueError(
                f"device {device.name!r}: max_region_bytes ({cap}) is below alignment ({device.alignment}), "
                "so nothing could be registered"
            )
        device.max_region_bytes = align_down(cap, device.alignment)
