"""What a transport is: a component that opens devices, and devices that register memory."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

from btl._core.bits import PAGE
from btl._core.regions import Access, Request
from btl._core.traits import Lock, Traits, check_traits, refuse_unknown_traits


class Device:
    """One adapter of a transport. A subclass defines `register` and `deregister`.

    Set its traits as attributes, or pass them to `__init__`, which need not be called.
    """

    name: str = "0"
    active_ports: int = 1

    alignment: int = PAGE
    overlap: bool = True
    max_region_bytes: int | None = None
    max_regions: int | None = None
    access: Access = Access.ALL
    memory: tuple[str, ...] = ("host",)
    threading: str = "caller"
    # It finds a region by its address. This implies no overlap, and an alignment of 1 unless one is given.
    by_address: bool = False
    keep_idle: bool = True
    needs_writable: bool = False
    lock: Lock | None = None  # The transport's own reentrant lock. It is then held around every call.

    # These say what the device offers to peers. Only hints and `Endpoint` look at them.
    capabilities: tuple[str, ...] = ()
    addressing: str | None = None
    modes: tuple[str, ...] = ()
    progress: str = "auto"
    max_transfer_bytes: int | None = None

    def __init__(self, name: str = "0", *, active_ports: int = 1, **traits: Unpack[Traits]) -> None:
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
        """Undo one registration. It is called once for each key that `register` returned.

        After a failure with EAGAIN or EINTR, which must leave the region registered, it is called again.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define deregister(key)")

    def close(self) -> None:
        """Release the device. It is called after the last deregister, and before the component closes."""


class Component:
    """A loadable transport. A subclass sets `name` and defines `open`.

    Its last user runs the `on_close` callbacks, closes the devices, and then calls `close` and, if nothing failed,
    `unload`.
    """

    name: str

    def probe(self) -> None:
        """Raise `UnavailableError` if `open` is sure to fail. It must be quick, and start no library."""

    def open(self) -> Sequence[Device]:
        """Return the devices, or raise `UnavailableError`. It may be called again after `close`."""
        raise NotImplementedError(f"{type(self).__name__} does not define open()")

    def close(self) -> None:
        """Give back what `open` took."""

    def unload(self) -> None:
        """Remove the transport's code from the process."""

    def after_fork(self) -> None:
        """Close inherited descriptors and forget state, in a forked child. It must not call the transport."""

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


def charges_the_user(device: Device) -> bool:
    """Whether Linux counts its pins against RLIMIT_MEMLOCK across all of a user's processes, by the whole huge page."""
    return getattr(device, "_charges_the_user", False)


def is_shipped(device: Device) -> bool:
    """Whether it is one of this package's, whose locks the program never holds."""
    return type(device).__module__.startswith("btl._transports.")


def is_charged(device: Device) -> bool | None:
    """Whether Linux counts its pins against RLIMIT_MEMLOCK at all. None if only Linux's own count can tell."""
    return charges_the_user(device) or getattr(device, "_is_charged", None)


def keeps_idle_for_owners(device: Device) -> bool:
    """Whether a region may stay idle until the object that it was made for ends, even if `keep_idle` is False."""
    return device.keep_idle or getattr(device, "_keeps_idle_for_owners", False)


def resume_deregister_of(device: Device) -> Callable[[Any], None] | None:
    """The device's method that finishes an interrupted `deregister(key)`, or None if it has none.

    Only a device that can tell a second deregister of a key from the first defines `_resume_deregister`.
    """
    return getattr(device, "_resume_deregister", None)


def checked_devices(component: Component, opened: object) -> list[Device]:
    """Turn what `open` returned into a list. Raise ValueError unless it holds devices with distinct names."""
    devices = list(opened) if isinstance(opened, Iterable) else None
    if devices is None or not all(isinstance(device, Device) for device in devices):
        raise ValueError(
            f"{component.name}: open() must return a list of btl.Device objects, not {devices or opened!r:.80}"
        )
    if len({device.name for device in devices}) < len(devices):
        raise ValueError(f"{component.name}: open() gave two devices of the same name")
    return devices


def check_component_name(name: object) -> str:
    """Refuse a name that would be ambiguous in a selection (`^a,b`) or a pool's name (`a:0`)."""
    if not (isinstance(name, str) and name and name.isprintable()) or any(mark in name for mark in " ,:^"):
        raise ValueError(
            f"a transport's name must be printable text with no space, ',', ':' or '^', not {name!r}"
        )
    return name
