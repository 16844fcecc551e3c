"""What ofi, ucx and verbs share: devices that know their regions, and components that close what they opened."""

import ctypes
import errno
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from ._contract import Component, Device, Key, Request, check_component_name, check_range
from ._errors import TransportError, closed_error
from ._shipped import ShippedDevice


def pointer_value(pointer: Any, c_type: str) -> int:
    """A pointer that the caller gave as an integer or as any ctypes pointer."""
    if isinstance(pointer, ctypes.c_void_p | ctypes._Pointer):
        pointer = ctypes.cast(pointer, ctypes.c_void_p).value or 0
    if isinstance(pointer, bool) or not hasattr(pointer, "__index__"):
        raise TypeError(f"give the {c_type} as an integer address or a ctypes pointer, not {pointer!r:.80}")
    address = operator.index(pointer)
    if not 4096 <= address < 1 << 64 or address % ctypes.alignment(ctypes.c_void_p):
        raise ValueError(f"{address:#x} cannot be the address of a {c_type}")
    return address


class FabricDevice(ShippedDevice):
    """Knows its live keys, so that a wrong one never reaches C, and none is left when the context closes."""

    def __init__(self, transport: str, name: str) -> None:
        self.name = name
        self._full_name = f"{transport}:{name}"
        # Guards `_closed` and the regions, and is held around the library's calls. Re-entrant, because
        # garbage collection or a signal handler may deregister in the middle of a call.
        self._lock = threading.RLock()
        self._regions: dict[Key, Request] = {}
        super().__init__()

    def _register(self, request: Request) -> Key:
        raise NotImplementedError

    def _deregister(self, key: Key) -> None:
        raise NotImplementedError

    def _close_context(self) -> None:
        """Closes what this device opened, and nothing that it adopted. It may be half open."""
        raise NotImplementedError

    def _check_open(self) -> None:
        if self._closed:
            raise closed_error(self._full_name)

    def _region_of(self, key: Key) -> Request:
        self._check_open()
        if not isinstance(key, Key) or key not in self._regions:
            raise TransportError(f"{key!r} is not registered with {self._full_name}", status=errno.EINVAL)
        return self._regions[key]

    def _cannot_register(self, request: Request) -> str:
        return f"{self._full_name} cannot register {request.nbytes} bytes at {request.address:#x}"

    def register(self, request: Request) -> Key:
        check_range(request.address, request.nbytes)
        if request.memory != "host":
            raise TransportError(f"{self._full_name} registers host memory only", status=errno.ENOTSUP)
        with self._lock:
            self._check_open()
            key = self._register(request)
            self._regions[key] = request
            return key

    def deregister(self, key: Key) -> None:
        with self._lock:
            request = self._region_of(key)
            # Forgotten first: after an interrupt, a region left behind is better than one freed twice.
            del self._regions[key]
            try:
                self._deregister(key)
            except TransportError:
                self._regions[key] = request
                raise

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                # With a region open, UCX aborts, and libfabric refuses and corrupts its heap if asked again.
                for key in reversed(list(self._regions)):
                    self.deregister(key)
                self._closed = True
                self._close_context()

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._closed = True


class FabricComponent(Component):
    def __init__(self, name: str) -> None:
        self.name = check_component_name(name)
        self._devices: list[FabricDevice] = []

    def _open_devices(self) -> Iterator[FabricDevice]:
        raise NotImplementedError

    def open(self) -> Sequence[Device]:
        if not self._devices or any(device._closed for device in self._devices):
            self.close()
            try:
                for device in self._open_devices():
                    self._devices.append(device)
            except BaseException:
                self.close()
                raise
        return list(self._devices)

    def close(self) -> None:
        failures = []
        while self._devices:
            try:
                self._devices.pop().close()
            except TransportError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def after_fork(self) -> None:
        for device in self._devices:
            device._forget()
        self._devices = []
