"""What the shipped transports share: devices that a forked child forgets, and a component with just one."""

import os
import weakref
from collections.abc import Sequence

from ._contract import Component, Device


class ShippedDevice(Device):
    _closed = False

    def __init__(self) -> None:
        """Call it once `_forget` can work: another thread may fork at any time."""
        _devices.add(self)

    def _forget(self) -> None:
        """In a forked child: become closed, without touching what the parent registered."""
        raise NotImplementedError


class SingleDeviceComponent(Component):
    _device_class: type[ShippedDevice]
    _device: ShippedDevice | None = None

    def open(self) -> Sequence[Device]:
        if self._device is None or self._device._closed:
            self._device = self._device_class()
        return [self._device]

    def close(self) -> None:
        if self._device is not None:
            self._device.close()
        self._device = None

    def after_fork(self) -> None:
        if self._device is not None:
            self._device._forget()
        self._device = None


def _forget_inherited_devices() -> None:
    # Not left to after_fork, which nobody calls for a component that was opened without a runtime.
    for device in list(_devices):
        device._forget()


_devices: weakref.WeakSet[ShippedDevice] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_inherited_devices)
