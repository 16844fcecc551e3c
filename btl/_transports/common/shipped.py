"""Base classes for the shipped transports: a device that a forked child forgets, and a component with one device."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from btl._core.contract import Component, Device
from btl._core.device_state import DeviceState
from btl._core.fork import forget_in_children

State = TypeVar("State", bound=DeviceState, covariant=True)


class ShippedDevice(Device, Generic[State]):
    def __init__(self, state: State) -> None:
        """A subclass calls this only once its `_forget` can work, since another thread may fork at any time."""
        self._state = state
        # This is not left to `after_fork`, which nobody calls for a component that was opened without a runtime.
        forget_in_children(self, self._forget)

    def _forget(self) -> None:
        """Become closed in a forked child, without touching what the parent registered."""
        raise NotImplementedError


def state_of(device: ShippedDevice[State]) -> State:
    """Return the state that a device shares with the rest of btl, and hides from programs."""
    state: State = vars(device)["_state"]
    return state


class SingleDeviceComponent(Component):
    _device_class: Callable[[], ShippedDevice[DeviceState]]
    _device: ShippedDevice[DeviceState] | None = None

    def open(self) -> Sequence[Device]:
        if self._device is None or state_of(self._device).is_closed:
            self._device = self._device_class()
        return [self._device]

    def close(self) -> None:
        if self._device is not None:
            self._device.close()
        self._device = None
