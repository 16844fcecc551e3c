"""A transport with any layout of devices and ports, which keeps its own books and fails on request."""

import bisect
import contextlib
import errno as errnos
import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from ._contract import (
    THREADING_LEVELS,
    TRAITS,
    Access,
    Component,
    Device,
    Key,
    Request,
    check_component_name,
    check_traits,
    refuse_unknown_traits,
    split_memory,
    take_close_callbacks,
)
from ._errors import TransportError, UnavailableError, describe_errno, from_errno
from ._registry import make

_FOUNDING_LAYOUT = MappingProxyType({"hca0": 2, "hca1": 0})
_FALLIBLE_CALLS = ("open", "register", "deregister", "close")
_MAX_VIOLATIONS = 1000

# Each field of a key is its serial, so keys also tell which region is the older.
next_serial = itertools.count(1).__next__


class Call(NamedTuple):
    """`device` is None for the component's own calls. `thread` is `threading.get_ident()`."""

    name: str
    device: str | None
    address: int
    nbytes: int
    thread: int


class Region(NamedTuple):
    device: str
    address: int
    nbytes: int
    access: Access
    memory: str
    key: Key
    backend_key: Any


def _smaller_cap(ours: int | None, theirs: int | None) -> int | None:
    return min(ours, theirs) if ours and theirs else ours or theirs


# For a trait that both the user and the backend give: the value that satisfies both.
_STRICTER: Mapping[str, Callable[[Any, Any], Any]] = {
    "alignment": max,
    "overlap": min,
    "max_region_bytes": _smaller_cap,
    "max_regions": _smaller_cap,
    "access": lambda ours, theirs: ours & theirs,
    "memory": lambda ours, theirs: tuple(kind for kind in ours if kind in theirs),
    "threading": lambda ours, theirs: min(ours, theirs, key=THREADING_LEVELS.index),
    "keep_idle": min,
    "needs_writable": max,
}


class _SimulatedDevice(Device):
    def __init__(self, owner: "Simulated", name: str, ports: int, traits: Mapping[str, Any]) -> None:
        vars(self).update(traits, name=name, active_ports=ports)  # All checked already, and in normal form.
        self._owner = owner
        self._closed = False
        self._regions: dict[Key, Region] = {}
        self._never_deregistered: set[Key] = set()
        self._spans: list[tuple[str, int, int]] = []  # Sorted; kept only where overlap is forbidden.
        self._bytes = 0

    def register(self, request: Request) -> Key:
        owner = self._owner
        address, nbytes, access, memory = request
        with owner._call("register", self, address, nbytes), owner._lock:
            if objection := self._objection(request):
                raise owner._violation(
                    f"register of {nbytes} bytes at {address:#x} on {self.name}: {objection}"
                )
            what = f"{owner.name}:{self.name} cannot register {nbytes} bytes at {address:#x}"
            if self.max_regions is not None and len(self._regions) >= self.max_regions:
                raise from_errno(what, errnos.ENOSPC, f"It holds at most {self.max_regions} regions.")
            if owner._capacity_bytes is not None and self._bytes + nbytes > owner._capacity_bytes:
                raise from_errno(what, errnos.ENOMEM, f"It holds at most {owner._capacity_bytes} bytes.")
            backend_key = owner.backend_device.register(request) if owner.backend_device else None
            serial = next_serial()
            key = Key(serial, serial, serial)
            self._regions[key] = owner._live[key] = Region(
                self.name, address, nbytes, access, memory, key, backend_key
            )
            self._bytes += nbytes
            owner.registers += 1
            self._never_deregistered.add(key)
            if not self.overlap:
                bisect.insort(self._spans, (memory, address, address + nbytes))
            return key

    def _objection(self, request: Request) -> str | None:
        address, nbytes, access, memory = request
        if address < 0 or nbytes <= 0 or address + nbytes > 1 << 64:
            return "the range is empty or overflows"
        if (address | nbytes) % self.alignment:
            return f"it is not aligned to {self.alignment}"
        if self.max_region_bytes is not None and nbytes > self.max_region_bytes:
            return f"it is past max_region_bytes ({self.max_region_bytes})"
        if int(access) & ~int(self.access):
            return f"access {access!r} was requested, and {self.access!r} is supported"
        try:
            kind, _ = split_memory(memory)
        except ValueError as error:
            return str(error)
        if kind not in self.memory:
            return f"memory {memory!r} was requested, and {self.memory} is supported"
        if before := bisect.bisect_left(self._spans, (memory, address + nbytes)):
            its_memory, start, end = self._spans[before - 1]
            if its_memory == memory and end > address:
                return f"it overlaps the region at {start:#x}"
        return None

    def deregister(self, key: Key) -> None:
        owner = self._owner
        known = self._regions.get(key) if isinstance(key, Key) else None
        if known:
            self._never_deregistered.discard(key)
        address, nbytes = (known.address, known.nbytes) if known else (0, 0)
        with owner._call("deregister", self, address, nbytes), owner._lock:
            if not known or key not in self._regions:
                raise owner._violation(
                    f"deregister on {self.name} of {key!r}, unknown or already deregistered"
                )
            if owner.backend_device:
                owner.backend_device.deregister(known.backend_key)
            del self._regions[key], owner._live[key]
            self._bytes -= nbytes
            owner.deregisters += 1
            if not self.overlap:
                del self._spans[bisect.bisect_left(self._spans, (known.memory, address))]

    def close(self) -> None:
        with self._owner._call("close", self), self._owner._lock:
            self._shut()

    def _shut(self) -> None:
        # A region whose deregister failed is not the caller's fault.
        if self._never_deregistered and not self._closed:
            self._owner._violation(f"close of {self.name} with {len(self._never_deregistered)} live regions")
        self._closed = True


class Simulated(Component):
    """`devices` maps each name to its active ports. With a `backend`, regions are really pinned through it.

    A call that breaks the contract is added to `violations`, and raises `TransportError` if it cannot go on.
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
        devices: Mapping[str, int] = _FOUNDING_LAYOUT,
        *,
        backend: str | Component | None = None,
        capacity_bytes: int | None = None,
        max_calls: int | None = 100_000,
        **traits: Any,
    ) -> None:
        self.name = check_component_name(name)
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
        self._traits = {trait: getattr(normal, trait) for trait in traits}
        self._backend = make(backend) if isinstance(backend, str) else backend
        self._capacity_bytes = capacity_bytes
        self.failures, self.violations = Counter(), []

        # Guards the books, and serialises the backend. It is not held while `before_call` runs.
        self._lock = threading.RLock()
        self._calls: deque[Call] = deque(maxlen=max_calls)
        self._live: dict[Key, Region] = {}
        self._devices: list[_SimulatedDevice] | None = None  # None unless open.
        self._in_flight: dict[object, Call] = {}
        self._seen: Counter[tuple[str, str | None]] = Counter()
        self._faults: dict[tuple[str, str | None, int], int] = {}

    @property
    def calls(self) -> list[Call]:
        """The last `max_calls` calls, oldest first, failed ones too."""
        with self._lock:
            return list(self._calls)

    @property
    def live(self) -> list[Region]:
        """The regions that were registered and not deregistered, oldest first."""
        with self._lock:
            return list(self._live.values())

    def fail(self, device: str | None, call: str, errno: int | str, nth: int = 1) -> None:
        """Make the nth such call from now fail, once. `device` is None for the component's open or close."""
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
        target = (call, None if call == "open" else device)
        with self._lock:
            self._faults[(*target, self._seen[target] + nth)] = number

    def _violation(self, text: str, status: int = errnos.EINVAL) -> TransportError:
        if len(self.violations) < _MAX_VIOLATIONS:
            self.violations.append(text)
        return TransportError(f"{self.name}: {text}", status=status)

    def _check_order(self, call: Call, device: _SimulatedDevice | None) -> None:
        what = f"{call.name} on {call.device or 'the component'}"
        if call.name != "open" and not self.loaded:
            raise self._violation(f"{what} after unload", errnos.ENODEV)
        if device._closed if device else call.name == "close" and self._devices is None:
            raise self._violation(f"{what} after close", errnos.ENODEV)
        if call.name == "unload" and self._devices is not None:
            self._violation("unload before close")
        for other in list(self._in_flight.values()):
            if device is None or other.device is None:
                self._violation(f"{what} while {other.name} is in flight")
            elif other.device == call.device and (device.threading != "concurrent" or call.name == "close"):
                self._violation(f"{what} while {other.name} is in flight (threading={device.threading!r})")

    @contextlib.contextmanager
    def _call(
        self, name: str, device: _SimulatedDevice | None = None, address: int = 0, nbytes: int = 0
    ) -> Iterator[None]:
        call = Call(name, device.name if device else None, address, nbytes, threading.get_ident())
        token, target = object(), (name, call.device)
        try:
            with self._lock:
                self._calls.append(call)
                self._check_order(call, device)
                self._in_flight[token] = call
                self._seen[target] += 1
                fault = self._faults.pop((*target, self._seen[target]), None)
            if self.before_call is not None:
                self.before_call(call)
            if fault and name == "open":
                message = f"{self.name} is unavailable: injected failure of open: {describe_errno(fault)}"
                raise UnavailableError(message, status=fault)
            if fault:
                where = f"{self.name}:{device.name}" if device else self.name
                raise from_errno(f"{where}: injected failure of {name}", fault)
            yield
        except BaseException:
            self.failures[name] += 1
            raise
        finally:
            self._in_flight.pop(token, None)

    def open(self) -> Sequence[Device]:
        with self._call("open"), self._lock:
            traits = self._traits if self._backend is None else self._open_backend(self._backend)
            still_open = {device.name: device for device in self._devices or () if not device._closed}
            self._devices = [
                still_open.get(name) or _SimulatedDevice(self, name, ports, traits)
                for name, ports in self._layout.items()
            ]
            self.loaded = True
            return list(self._devices)

    def _open_backend(self, backend: Component) -> dict[str, Any]:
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
        return self._traits | {trait: getattr(normal, trait) for trait in TRAITS}

    def close(self) -> None:
        with self._call("close"), self._lock:
            for device in self._devices or ():
                device._shut()
            backend_device, self.backend_device, self._devices = self.backend_device, None, None
            if self._backend and backend_device:
                for callback in take_close_callbacks(self._backend):
                    callback()
                backend_device.close()
                self._backend.close()

    def unload(self) -> None:
        with self._call("unload"), self._lock:
            self.loaded = False
            if self._backend:
                self._backend.unload()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        for device in self._devices or ():
            device._closed = True
        self._devices = self.backend_device = None
        self._live, self._in_flight, self.failures = {}, {}, Counter()
        self.loaded = False
        if self._backend:
            self._backend.after_fork()


def live_region(simulated: Simulated, key: Key) -> Region | None:
    """The region that the key names, or None if it was deregistered."""
    return simulated._live.get(key)
