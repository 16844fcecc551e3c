"""`btl.Simulated`: its options, and opening and closing its devices and its backend."""

import errno as errnos
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Unpack

from btl._core import contract
from btl._core.contract import Component, Device
from btl._core.errors import UnavailableError
from btl._core.regions import Key
from btl._core.registry import make
from btl._core.traits import THREADING_LEVELS, TRAITS, Traits, check_traits, refuse_unknown_traits
from btl._transports.simulated.device import SimulatedDevice
from btl._transports.simulated.referee import Call, Referee, Region

_DEFAULT_LAYOUT = MappingProxyType({"hca0": 2, "hca1": 0})
_FALLIBLE_CALLS = ("open", "register", "deregister", "close")
_FOR_OWNERS = "_keeps_idle_for_owners"


def _smaller_cap(ours: int | None, theirs: int | None) -> int | None:
    return min(ours, theirs) if ours and theirs else ours or theirs


# Where both the user and the backend give a trait, these pick the value that satisfies both.
_STRICTER: Mapping[str, Callable[[Any, Any], Any]] = {
    "alignment": max,
    "overlap": min,
    "max_region_bytes": _smaller_cap,
    "max_regions": _smaller_cap,
    "access": lambda ours, theirs: ours & theirs,
    "memory": lambda ours, theirs: tuple(kind for kind in ours if kind in theirs),
    "threading": lambda ours, theirs: min(ours, theirs, key=THREADING_LEVELS.index),
    "by_address": max,
    "keep_idle": min,
    "needs_writable": max,
}


class Simulated(Component):
    """A transport for tests, which checks its caller and fails on request.

    `devices` maps each name to its active ports, and each has the `traits` and room for `capacity_bytes`. With a
    `backend`, regions are really pinned through that transport, and `backend_device` is its device.

    A call that breaks the contract is added to `violations`, and raises `TransportError` if it cannot go on.
    `registers` and `deregisters` count the successful calls, and `failures` the others by name. `loaded` is true from
    `open` to `unload`. If you set `before_call`, it is given each call before that takes effect.
    """

    before_call: Callable[[Call], object] | None = None
    backend_device: Device | None = None
    registers = deregisters = 0
    failures: Counter[str]
    violations: list[str]
    loaded = False

    def __init__(
        self,
        name: str,
        devices: Mapping[str, int] = _DEFAULT_LAYOUT,
        *,
        backend: str | Component | None = None,
        capacity_bytes: int | None = None,
        max_calls: int | None = 100_000,
        **traits: Unpack[Traits],
    ) -> None:
        self.name = contract.check_component_name(name)
        if not isinstance(devices, Mapping):
            raise TypeError(f"devices maps names to active ports, as in {{'hca0': 2}}, not {devices!r}")
        if not isinstance(backend, str | Component | None):
            raise TypeError(f"backend must be a transport's name or a btl.Component, not {backend!r}")
        for option, value in (("capacity_bytes", capacity_bytes), ("max_calls", max_calls)):
            if value is not None and not (isinstance(value, int) and value >= 0):
                raise ValueError(f"{option} must be an integer of at least 0, or None, not {value!r}")
        refuse_unknown_traits(traits)
        self._layout = {
            device: Device(device, active_ports=ports).active_ports for device, ports in devices.items()
        }
        normal = Device(**traits) if traits else None
        implied = ("overlap", "alignment") if normal and normal.by_address else ()
        self._traits = {trait: getattr(normal, trait) for trait in (*traits, *implied)}
        self._backend = make(backend) if isinstance(backend, str) else backend
        self._capacity_bytes = capacity_bytes
        self.failures, self.violations = Counter(), []
        self._referee = Referee(self, max_calls)
        self._devices: list[SimulatedDevice] | None = None  # None unless open.

    @property
    def calls(self) -> list[Call]:
        """The last `max_calls` calls, oldest first, failed ones too."""
        with self._referee.lock:
            return list(self._referee.calls)

    @property
    def live(self) -> list[Region]:
        """The regions that were registered and not deregistered, oldest first."""
        with self._referee.lock:
            return list(self._referee.live.values())

    def fail(self, device: str | None, call: str, errno: int | str, nth: int = 1) -> None:
        """Make the nth such call from now fail, once. `device` is `None` for the component's open or close."""
        if call not in _FALLIBLE_CALLS:
            raise ValueError(f"the call must be one of {', '.join(_FALLIBLE_CALLS)}, not {call!r}")
        if device not in self._layout and not (device is None and call in ("open", "close")):
            raise ValueError(
                f"{self.name} has no device {device!r}; it has {', '.join(self._layout) or 'none'}"
            )
        number = getattr(errnos, errno.upper(), None) if isinstance(errno, str) else errno
        if not isinstance(number, int) or number <= 0:
            raise ValueError(f"errno must be a positive number or a name such as 'ENOMEM', not {errno!r}")
        if not isinstance(nth, int) or nth < 1:
            raise ValueError(f"nth counts from 1, so it cannot be {nth!r}")
        self._referee.plan_fault(call, None if call == "open" else device, number, nth)

    def note_freed(self, address: int, nbytes: int, *, memory: str = "host") -> None:
        """Say that the program has freed this memory. What `by_address` devices still have there is now stale."""
        with self._referee.lock:
            for device in self._devices or ():
                if device.by_address:
                    self._referee.stale.update(each.key for each in device.touching(address, nbytes, memory))

    def use(self, device: str, address: int, nbytes: int, *, memory: str = "host") -> Region | None:
        """Look a range up as a `by_address` device does for a transfer. Return its region, or `None`.

        It is a violation if the range touches a stale region, or lies only partly in one.
        """
        with self._referee.lock:
            for each in self._devices or ():
                if each.name == device and each.by_address:
                    return each.use(address, nbytes, memory)
        raise ValueError(f"{self.name} has no open device {device!r} with by_address")

    def open(self) -> Sequence[Device]:
        with self._referee.call("open"), self._referee.lock:
            traits = self._traits if self._backend is None else self._open_backend(self._backend)
            still_open = {device.name: device for device in self._devices or () if not device.is_closed}
            self._devices = [
                still_open.get(name)
                or SimulatedDevice(self._referee, name, ports, traits, self._capacity_bytes)
                for name, ports in self._layout.items()
            ]
            self._referee.is_open = self.loaded = True
            return list(self._devices)

    def _open_backend(self, backend: Component) -> dict[str, Any]:
        """Open the backend, and return the traits that satisfy both it and the user."""
        devices = backend.open()
        try:
            if not devices:
                raise ValueError("it has no device")
            check_traits(devices[0])
            traits = {trait: getattr(devices[0], trait) for trait in TRAITS}
            for trait in traits.keys() & self._traits.keys():
                traits[trait] = _STRICTER[trait](self._traits[trait], traits[trait])
            normal = Device(**traits)
            if len(self._layout) > 1 and not devices[0].overlap:
                raise ValueError("it forbids overlap, so it can stand behind one device only")
        except ValueError as error:
            backend.close()
            backend.unload()
            raise UnavailableError(f"{self.name} cannot pin through {backend.name}: {error}") from None
        self.backend_device = devices[0]
        traits = self._traits | {trait: getattr(normal, trait) for trait in TRAITS}
        is_allowed = self._traits.get("keep_idle", True) or self._traits.get(_FOR_OWNERS, False)
        return traits | {_FOR_OWNERS: is_allowed and contract.keeps_idle_for_owners(devices[0])}

    def close(self) -> None:
        with self._referee.call("close"), self._referee.lock:
            for device in self._devices or ():
                device.mark_closed()
            backend_device, self.backend_device, self._devices = self.backend_device, None, None
            self._referee.is_open = False
            if self._backend and backend_device:
                for callback in contract.take_close_callbacks(self._backend):
                    callback()
                backend_device.close()
                self._backend.close()

    def unload(self) -> None:
        with self._referee.call("unload"), self._referee.lock:
            self.loaded = False
            if self._backend:
                self._backend.unload()

    def after_fork(self) -> None:
        self._referee.forget()
        for device in self._devices or ():
            device.is_closed = True
        self._devices = self.backend_device = None
        self.failures = Counter()
        self.loaded = False
        if self._backend:
            self._backend.after_fork()


def keep_idle_for_owners(simulated: Simulated) -> None:
    """Make it like mlock, whose regions can stay idle until their owners end, though `keep_idle` is False."""
    vars(simulated)["_traits"][_FOR_OWNERS] = True


def lasting_deregister_failures(simulated: Simulated) -> int:
    """Count the regions whose deregister was tried, and has not succeeded."""
    referee: Referee = vars(simulated)["_referee"]
    return len(referee.failed_deregisters)


def live_region(simulated: Simulated, key: Key) -> Region | None:
    """Return the region that the key names, or None if it was deregistered."""
    referee: Referee = vars(simulated)["_referee"]
    return referee.live.get(key)
