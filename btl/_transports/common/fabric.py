"""Base classes for the transports that drive a C library: ofi, ucx and verbs.

These libraries crash or abort on a key that they do not know, and on closing a context that still has regions. So
`FabricDevice` keeps a table of its live keys, checks each key against it, and deregisters what is left before it
closes. A subclass supplies only `_register`, `_deregister` and `_close_context`.
"""

import ctypes
import errno
import operator
import os
from collections.abc import Iterator, Sequence
from ctypes import _Pointer
from typing import Any, TypeVar

from btl._core.bits import ADDRESS_LIMIT, is_aligned, is_integer
from btl._core.contract import Component, Device, check_component_name
from btl._core.descriptor import Descriptor, lost_error
from btl._core.device_state import DeviceState
from btl._core.errors import TransportError, unknown_key_error
from btl._core.interrupts import RLock
from btl._core.regions import Key, Request, check_range
from btl._transports.common.shipped import ShippedDevice, state_of


def pointer_value(pointer: Any, c_type: str) -> int:
    """Return the address of a `c_type`, which the caller gave as an integer or as any ctypes pointer."""
    if isinstance(pointer, ctypes.c_void_p | _Pointer):
        pointer = ctypes.cast(pointer, ctypes.c_void_p).value or 0
    if not is_integer(pointer):
        raise TypeError(f"give the {c_type} as an integer address or a ctypes pointer, not {pointer!r:.80}")
    address = operator.index(pointer)
    if not 4096 <= address < ADDRESS_LIMIT or not is_aligned(address, ctypes.alignment(ctypes.c_void_p)):
        raise ValueError(f"{address:#x} cannot be the address of a {c_type}")
    return address


class FabricState(DeviceState):
    """A fabric device's live regions, and the lock that guards them."""

    def __init__(self, transport: str, name: str) -> None:
        super().__init__(f"{transport}:{name}")
        self.name = name
        # Guards `is_closed` and `regions`, and is held around the library's calls. It is re-entrant, because
        # garbage collection or a signal handler may deregister in the middle of a call.
        self.lock = RLock()
        self.regions: dict[Key, Request] = {}
        self.witness = Descriptor()

    def open_witness(self) -> None:
        """Call it before the library opens descriptors that it does not show. A daemon closes this one with them."""
        self.witness = Descriptor(os.eventfd(0, os.EFD_CLOEXEC))

    @property
    def is_lost(self) -> bool:
        """Whether the library would now write to, or close, the program's own files. It is not called again."""
        return self.witness.fileno(check_inode=False) < 0 and self.witness.is_lost

    def region_of(self, key: Key) -> Request:
        """Return the request that a live key was registered with. Any other key is an error."""
        self.check_open()
        if not isinstance(key, Key) or key not in self.regions:
            raise unknown_key_error(key, self.full_name)
        return self.regions[key]


State = TypeVar("State", bound=FabricState, covariant=True)


class FabricDevice(ShippedDevice[State]):
    def __init__(self, state: State) -> None:
        self.name = state.name
        super().__init__(state)

    def _register(self, request: Request) -> Key:
        raise NotImplementedError

    def _deregister(self, key: Key) -> None:
        raise NotImplementedError

    def _close_context(self) -> None:
        """Close what this device opened, and nothing that it adopted. It is also called if `__init__` fails."""
        raise NotImplementedError

    def _cannot_register(self, request: Request) -> str:
        return f"{self._state.full_name} cannot register {request.nbytes} bytes at {request.address:#x}"

    def register(self, request: Request) -> Key:
        check_range(request.address, request.nbytes)
        if request.memory != "host":
            raise TransportError(f"{self._state.full_name} registers host memory only", status=errno.ENOTSUP)
        with self._state.lock:
            self._state.check_open()
            if self._state.is_lost:
                raise lost_error(self._state.full_name)
            key = self._register(request)
            self._state.regions[key] = request
            return key

    def deregister(self, key: Key) -> None:
        with self._state.lock:
            request = self._state.region_of(key)
            # The key is dropped first: after an interrupt, a region left behind is better than one freed twice.
            del self._state.regions[key]
            try:
                if not self._state.is_lost:
                    self._deregister(key)
            except TransportError:
                self._state.regions[key] = request
                raise

    def close(self) -> None:
        with self._state.lock:
            if not self._state.is_closed:
                # With a region open, UCX aborts, and libfabric refuses and corrupts its heap if asked again.
                for key in reversed(list(self._state.regions)):
                    self.deregister(key)
                self._state.is_closed = True
                try:
                    if not self._state.is_lost:
                        self._close_context()
                finally:
                    self._state.witness.close()

    def _forget(self) -> None:
        self._state.witness.close()
        self._state.lock = RLock()
        self._state.is_closed = True


class FabricComponent(Component):
    """Closes the devices that a subclass's `_open_devices` yields, also when a later one fails to open."""

    def __init__(self, name: str) -> None:
        self.name = check_component_name(name)
        self._devices: list[FabricDevice[FabricState]] = []

    def _open_devices(self) -> Iterator[FabricDevice[FabricState]]:
        raise NotImplementedError

    def open(self) -> Sequence[Device]:
        if not self._devices or any(state_of(device).is_closed for device in self._devices):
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
