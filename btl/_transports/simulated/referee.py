"""What a simulated component and its devices share: the log of calls, the checks on their order, and faults."""

import contextlib
import errno
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from btl._core.contract import Device
from btl._core.errors import TransportError, UnavailableError, describe_errno, from_errno
from btl._core.interrupts import RLock
from btl._core.regions import Access, Key

_MAX_VIOLATIONS = 1000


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


class _Component(Protocol):
    """The public attributes of `Simulated` that are read or updated during a call."""

    name: str
    before_call: Callable[[Call], object] | None
    backend_device: Device | None
    registers: int
    deregisters: int
    failures: Counter[str]
    violations: list[str]
    loaded: bool


class _Closable(Protocol):
    """What the checks need to know about a device."""

    name: str
    threading: str
    is_closed: bool


class Referee:
    def __init__(self, component: _Component, max_calls: int | None) -> None:
        self.component = component
        # Guards the records here and in the devices, and serialises the backend. It is not held while
        # `before_call` runs.
        self.lock = RLock()
        self.is_open = False
        self.calls: deque[Call] = deque(maxlen=max_calls)
        self.live: dict[Key, Region] = {}
        self.stale: set[Key] = set()  # The live regions of `by_address` devices whose memory has been freed.
        self.failed_deregisters: set[Key] = set()  # The live regions whose deregister has been tried.
        self._in_flight: dict[object, Call] = {}
        self._seen: Counter[tuple[str, str | None]] = Counter()  # The calls so far, by name and device.
        self._faults: dict[tuple[str, str | None, int], int] = {}  # Each errno, by name, device and count.

    def plan_fault(self, name: str, device: str | None, number: int, nth: int) -> None:
        """Make the nth such call from now fail with the errno `number`."""
        with self.lock:
            self._faults[name, device, self._seen[name, device] + nth] = number

    def violation(self, text: str, status: int = errno.EINVAL) -> TransportError:
        """Record a breach of the contract. Return an error, for the caller to raise if it cannot go on."""
        if len(self.component.violations) < _MAX_VIOLATIONS:
            self.component.violations.append(text)
        return TransportError(f"{self.component.name}: {text}", status=status)

    def _check_order(self, call: Call, device: _Closable | None) -> None:
        what = f"{call.name} on {call.device or 'the component'}"
        if call.name != "open" and not self.component.loaded:
            raise self.violation(f"{what} after unload", errno.ENODEV)
        is_after_close = device.is_closed if device else (call.name == "close" and not self.is_open)
        if is_after_close:
            raise self.violation(f"{what} after close", errno.ENODEV)
        if call.name == "unload" and self.is_open:
            self.violation("unload before close")
        for other in list(self._in_flight.values()):
            if device is None or other.device is None:
                self.violation(f"{what} while {other.name} is in flight")
            elif other.device == call.device and (device.threading != "concurrent" or call.name == "close"):
                self.violation(f"{what} while {other.name} is in flight (threading={device.threading!r})")

    @contextlib.contextmanager
    def call(
        self, name: str, device: _Closable | None = None, address: int = 0, nbytes: int = 0
    ) -> Iterator[None]:
        """Wrap one call: log it, check its order, run `before_call`, and raise the fault planned for it."""
        call = Call(name, device.name if device else None, address, nbytes, threading.get_ident())
        token, target = object(), (name, call.device)
        try:
            with self.lock:
                self.calls.append(call)
                self._check_order(call, device)
                self._in_flight[token] = call
                self._seen[target] += 1
                fault = self._faults.pop((*target, self._seen[target]), None)
            if self.component.before_call is not None:
                self.component.before_call(call)
            if fault and name == "open":
                message = (
                    f"{self.component.name} is unavailable: injected failure of open: {describe_errno(fault)}"
                )
                raise UnavailableError(message, status=fault)
            if fault:
                where = f"{self.component.name}:{device.name}" if device else self.component.name
                raise from_errno(f"{where}: injected failure of {name}", fault)
            yield
        except BaseException:
            self.component.failures[name] += 1
            raise
        finally:
            self._in_flight.pop(token, None)

    def forget(self) -> None:
        """Drop the parent's regions and unfinished calls, in a forked child."""
        self.lock = RLock()
        self.is_open = False
        self.live, self._in_flight = {}, {}
        self.stale, self.failed_deregisters = set(), set()
