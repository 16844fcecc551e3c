"""What the checks work with: the transport under test, memory to offer it, and the kernel's view of both."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import btl
from btl._spi import PAGE, check_component_name, check_traits, checked_devices, make, take_close_callbacks
from leakcheck._spi import format_size
from mpool._base.alignment import align_up
from mpool._heap.mapping import Mapping
from mpool._tools.common.python_transport import import_transport, refuse_python_file
from mpool._transport.failures import describe, is_exhaustion

# Some kernels unpin about a second late, and a thread that was told to end may take a moment.
_SETTLING_SECONDS = 2.0


class Fault(Exception):
    """The transport broke the contract."""


class Untestable(Exception):
    """The check does not apply, or this machine's limits do not allow it."""


class Remark(Exception):
    """The transport did something that the contract allows, but that its author should know of."""


def _nixl() -> btl.Component:
    """A transport over an agent of its own, which listens only on loopback unless the user has named adapters."""
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    for package in filter(find_spec, ("nixl", "nixl_cu12", "nixl_cu13")):
        nixl = import_module(package)
        return btl.Nixl(nixl.nixl_agent("conform", nixl.nixl_agent_config(enable_prog_thread=False)))
    raise btl.UnavailableError("NIXL is not installed. Run `pip install nixl`.")


def load(target: str, options: str) -> btl.Component:
    """`target` is a name, `module:object` or the path of a library."""
    refuse_python_file(target)
    if options and target in ("nixl", *btl.names()):
        raise btl.UnavailableError("--options is for a native transport, given as the path of a .so")
    if target == "nixl" and target not in btl.names():
        return _nixl()
    if options or "/" in target:
        return btl.from_library(target, options=options)
    return import_transport(target) if ":" in target else make(target)


@contextlib.contextmanager
def must_succeed(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Fault(f"{what} failed: {describe(error)}") from error


def settled(excess: Callable[[], int]) -> int:
    """Waits a little for `excess` to fall to zero, and returns what is left of it."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while (left := excess()) > 0 and time.monotonic() < deadline:
        time.sleep(0.02)
    return max(left, 0)


class Probe:
    """One open device. Its memory comes in units that suit the device's alignment."""

    def __init__(self, device: btl.Device) -> None:
        self.device = device
        self.unit = max(device.alignment, PAGE)
        self.size = min(self.unit, device.max_region_bytes or self.unit)
        self._mappings: list[Mapping] = []

    def memory(self, nbytes: int) -> int:
        """Maps memory at an odd multiple of the unit, so that it is no better aligned than the device asks."""
        length = align_up(nbytes, PAGE)
        self._mappings.append(Mapping(length, alignment=2 * self.unit, skew=self.unit))
        return self._mappings[-1].start

    def forget_memory(self) -> None:
        """Unmaps what the last call of `memory` mapped."""
        self._mappings.pop()

    def room_for(self, wanted: int) -> int:
        return min(wanted, self.device.max_regions or wanted)

    def attempt(self, address: int, nbytes: int, access: btl.Access | None = None) -> Any:
        return self.device.register(
            btl.Request(address, nbytes, self.device.access if access is None else access)
        )

    def register(self, address: int, nbytes: int, what: str = "", access: btl.Access | None = None) -> Any:
        try:
            return self.attempt(address, nbytes, access)
        except Exception as error:
            message = f"register of {what or format_size(nbytes)} failed: {describe(error)}"
            raise (Untestable if is_exhaustion(error) else Fault)(message) from error

    def deregister(self, key: Any, what: str = "a registered key") -> None:
        with must_succeed(f"deregister of {what}"):
            self.device.deregister(key)

    def round_trip(self) -> None:
        self.deregister(self.register(self.memory(self.size), self.size))


class Bench:
    def __init__(self, component: btl.Component) -> None:
        self.component = component
        self.devices: list[btl.Device] = []

    def open(self) -> None:
        try:
            opened = self.component.open()
        except btl.UnavailableError:
            raise
        except Exception as error:
            raise Fault(f"open failed: {describe(error)}") from error
        try:
            check_component_name(getattr(self.component, "name", None))
            self.devices = checked_devices(self.component, opened)
            for device in self.devices:
                check_traits(device)
        except ValueError as error:
            raise Fault(str(error)) from None

    def probes(self) -> list[Probe]:
        return [Probe(device) for device in self.devices if "host" in device.memory]

    def close(self) -> None:
        for callback in take_close_callbacks(self.component):
            with must_succeed("an on_close callback"):
                callback()
        for device in reversed(self.devices):
            with must_succeed(f"close of device {device.name}"):
                device.close()
        with must_succeed("close"):
            self.component.close()

    def unload(self) -> None:
        with must_succeed("unload"):
            self.component.unload()

    def use_once(self) -> None:
        self.open()
        for probe in self.probes():
            with contextlib.suppress(Untestable):
                probe.round_trip()
        self.close()
