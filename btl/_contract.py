"""What a transport is: a component that opens devices, and devices that register memory."""

import enum
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

PAGE = os.sysconf("SC_PAGE_SIZE")
MEMORY_KINDS = ("host", "cuda")
THREADING_LEVELS = ("caller", "serialized", "concurrent")
CAPABILITIES = ("rma", "network", "transfers", "revocation")
ADDRESSING_MODES = ("virtual", "offset")
MODES = ("local_key", "provider_key", "mapped", "no_overlap", "writable")
PROGRESS_MODES = ("manual", "auto")


class Access(enum.IntFlag):
    """What a device may do to a region, besides reading it locally."""

    NONE = 0
    LOCAL_WRITE = 1
    REMOTE_READ = 2
    REMOTE_WRITE = 4
    REMOTE_ATOMIC = 8
    ALL = 15


class Request(NamedTuple):
    """A range to register, aligned as the device asks. `memory` is "host" or "cuda:N"."""

    address: int
    nbytes: int
    access: Access
    memory: str = "host"


class Key(NamedTuple):
    """What names a region: to this process, to a peer, and to the transport itself."""

    local: int = 0
    remote: int = 0
    handle: int = 0


class Device:
    """One adapter. Set its traits as attributes, or pass them to `__init__`, which need not be called."""

    name: str = "0"
    active_ports: int = 1

    alignment: int = PAGE
    overlap: bool = True
    max_region_bytes: int | None = None
    max_regions: int | None = None
    access: Access = Access.ALL
    memory: tuple[str, ...] = ("host",)
    threading: str = "caller"
    keep_idle: bool = True
    needs_writable: bool = False

    # What it offers to peers. Only hints look at these.
    capabilities: tuple[str, ...] = ()
    addressing: str | None = None
    modes: tuple[str, ...] = ()
    progress: str = "auto"
    max_transfer_bytes: int | None = None

    def __init__(self, name: str = "0", *, active_ports: int = 1, **traits: Any) -> None:
        refuse_unknown_traits(traits)
        self.name = name
        self.active_ports = active_ports
        for trait, value in traits.items():
            setattr(self, trait, value)
        check_traits(self)

    def register(self, request: Request) -> Any:
        """Return a key, which is any object. On failure, raise and leave nothing registered."""
        raise NotImplementedError(f"{type(self).__name__} does not define register(request)")

    def deregister(self, key: Any) -> None:
        """Called once for each key that `register` returned."""
        raise NotImplementedError(f"{type(self).__name__} does not define deregister(key)")

    def close(self) -> None:
        """Called after the last deregister, and before the component closes."""


class Component:
    """A loadable transport. Its last user runs the `on_close` callbacks, closes the devices, and then calls
    `close` and, if nothing failed, `unload`."""

    name: str
    _devices_in_use: Sequence[Device] | None = None

    def probe(self) -> None:
        """Raise `UnavailableError` if `open` is sure to fail. It must be quick, and start no library."""

    def open(self) -> Sequence[Device]:
        """Return the devices, or raise `UnavailableError`. May be called again after `close`."""
        raise NotImplementedError(f"{type(self).__name__} does not define open()")

    def close(self) -> None:
        """Give back what `open` took."""

    def unload(self) -> None:
        """Remove the transport's code from the process."""

    def after_fork(self) -> None:
        """In a forked child: close inherited descriptors and forget state, never calling the transport."""

    def on_close(self, callback: Callable[[], object]) -> None:
        """Have `callback()` run once, while the devices are still open. The newest runs first."""
        if not callable(callback):
            raise TypeError(f"on_close needs a function, not {callback!r}")
        vars(self).setdefault("_close_callbacks", []).append(callback)


def take_close_callbacks(component: Component) -> list[Callable[[], object]]:
    """Remove and return the component's `on_close` callbacks, newest first."""
    return list(reversed(vars(component).pop("_close_callbacks", ())))


def set_devices_in_use(component: Component, devices: Sequence[Device] | None) -> None:
    """Record the devices of a component that the caller holds open, or None once it lets go.

    `btl.query` describes these devices, so that it does not open and close the component under its user.
    """
    vars(component)["_devices_in_use"] = devices


def devices_in_use(component: Component) -> Sequence[Device] | None:
    """The devices last given to `set_devices_in_use`, or None if nobody holds the component open."""
    return vars(component).get("_devices_in_use")


def resume_deregister_of(device: Device) -> Callable[[Any], None] | None:
    """The device's method that finishes an interrupted `deregister(key)`, or None if it has none.

    Only a device that can tell a second deregister of a key from the first defines `_resume_deregister`.
    """
    return getattr(device, "_resume_deregister", None)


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


def _integer(value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"an integer of at least {least}")
    return operator.index(value)


def _cap(value: Any) -> int | None:
    try:
        return None if value is None else _integer(value, 1)
    except ValueError:
        raise ValueError("a positive integer, or None for no cap") from None


def _alignment(value: Any) -> int:
    alignment = _integer(value, 1)
    if alignment & (alignment - 1):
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
    "keep_idle": _flag,
    "needs_writable": _flag,
}
_OFFERS: Mapping[str, Callable[[Any], object]] = {
    "capabilities": _some_of(CAPABILITIES),
    "addressing": _one_of(*ADDRESSING_MODES, None),
    "modes": _some_of(MODES),
    "progress": _one_of(*PROGRESS_MODES),
    "max_transfer_bytes": _cap,
}
_ATTRIBUTES: Mapping[str, Callable[[Any], object]] = {
    "name": _device_name,
    "active_ports": lambda value: _integer(value, 0),
    **TRAITS,
    **_OFFERS,
}


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no choice is near."""
    import difflib

    near = difflib.get_close_matches(word[:100].lower(), list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def refuse_unknown_traits(names: Iterable[str]) -> None:
    known = [*TRAITS, *_OFFERS]
    for name in names:
        if name not in known:
            raise TypeError(
                f"unknown trait {name!r}.{did_you_mean(name, known)} The traits are {', '.join(known)}."
            )


def check_traits(device: Device) -> None:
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
    if (cap := device.max_region_bytes) is not None and cap % device.alignment:
        if cap < device.alignment:
            raise ValueError(
                f"device {device.name!r}: max_region_bytes ({cap}) is below alignment ({device.alignment}), "
                "so nothing could be registered"
            )
        device.max_region_bytes = cap - cap % device.alignment


def checked_devices(component: Component, opened: object) -> list[Device]:
    """What `open` returned, as a list. Raises ValueError unless it is devices, each with a name of its own."""
    devices = list(opened) if isinstance(opened, Iterable) else None
    if devices is None or not all(isinstance(device, Device) for device in devices):
        raise ValueError(
            f"{component.name}: open() must return a list of btl.Device objects, not {devices or opened!r:.80}"
        )
    if len({device.name for device in devices}) < len(devices):
        raise ValueError(f"{component.name}: open() gave two devices of the same name")
    return devices


def check_range(address: int, nbytes: int) -> None:
    """Refuse what C would wrap around or truncate."""
    if address < 0 or nbytes <= 0 or address + nbytes >= 1 << 64:
        raise ValueError(f"{nbytes} bytes at {address:#x} is an empty or overflowing range")


def check_component_name(name: object) -> str:
    """Refuse a name that would be ambiguous in a selection (`^a,b`) or a pool's name (`a:0`)."""
    if not (isinstance(name, str) and name and name.isprintable()) or any(mark in name for mark in " ,:^"):
        raise ValueError(
            f"a transport's name must be printable text with no space, ',', ':' or '^', not {name!r}"
        )
    return name
