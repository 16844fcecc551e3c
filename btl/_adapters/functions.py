"""A transport made from a pair of Python functions."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

from btl._core.bits import is_integer
from btl._core.contract import Component, Device, check_component_name
from btl._core.errors import ExhaustedError, TransportError, closed_error
from btl._core.interrupts import call_into
from btl._core.regions import Request
from btl._core.traits import Traits


class _FunctionDevice(Device):
    def __init__(self, component: "_FunctionComponent", traits: Traits) -> None:
        super().__init__(**traits)
        self._full_name = f"{component.name}:0"
        # The user's functions shadow the methods below until close, so wrapping adds nothing to a call.
        vars(self).update(register=component.register, deregister=component.deregister)

    def register(self, request: Request) -> Any:
        raise closed_error(self._full_name)

    def deregister(self, key: Any) -> None:
        raise closed_error(self._full_name)

    def close(self) -> None:
        vars(self).pop("register", None)
        vars(self).pop("deregister", None)


class _FunctionComponent(Component):
    def __init__(
        self,
        name: str,
        register: Callable[[Request], Any],
        deregister: Callable[[Any], object],
        close: Callable[[], object] | None,
        traits: Traits,
    ) -> None:
        self.name = check_component_name(name)
        self.register, self.deregister, self._close, self._traits = register, deregister, close, traits
        self._device: _FunctionDevice | None = None
        Device(**traits)  # Refuses a bad trait at the line that gave it.

    def open(self) -> Sequence[Device]:
        if self._device is None or "register" not in vars(self._device):
            self._device = _FunctionDevice(self, self._traits)
        return [self._device]

    def close(self) -> None:
        if self._device is not None:
            self.after_fork()
            if self._close is not None:
                self._close()

    def after_fork(self) -> None:
        if self._device is not None:
            self._device.close()
        self._device = None


def _check_functions(register: object, deregister: object, close: object) -> None:
    for role, function in (("register", register), ("deregister", deregister)):
        if not callable(function):
            raise TypeError(f"{role} must be a function, not {function!r}")
    if close is not None and not callable(close):
        raise TypeError(f"close must be a function or None, not {close!r}")


def from_functions(
    name: str,
    register: Callable[[Request], Any],
    deregister: Callable[[Any], object],
    *,
    close: Callable[[], object] | None = None,
    **traits: Unpack[Traits],
) -> Component:
    """Make a transport of `register(request) -> key` and `deregister(key)`, which raise on failure.

    It has one device, `"0"`, with these `traits`. `close` is called after the last deregister.
    """
    _check_functions(register, deregister, close)
    return _FunctionComponent(name, register, deregister, close, traits)


def _status_number(status: Any) -> int | None:
    # cuda-python returns a tuple that starts with the status; its enums, and torch's, carry a `value`.
    if isinstance(status, tuple) and status:
        status = status[0]
    status = getattr(status, "value", status)
    # True means success to some libraries and failure to others, so it is no status.
    return operator.index(status) if is_integer(status) else None


def from_status_functions(
    name: str,
    register: Callable[[int, int], Any],
    deregister: Callable[[int], Any],
    *,
    close: Callable[[], object] | None = None,
    exhausted: Iterable[Any] = (),
    **traits: Unpack[Traits],
) -> Component:
    """Make a transport of `register(address, nbytes)` and `deregister(address)`, which return 0 or a status.

    A status in `exhausted` means that deregistering other regions may help. A region's key is its address,
    so regions never overlap. `close` and `traits` are as for `from_functions`.
    """
    _check_functions(register, deregister, close)
    if traits.setdefault("overlap", False):
        raise ValueError("overlap must be False: deregister(address) cannot tell overlapping regions apart")
    if not isinstance(exhausted, Iterable) or None in (exhaustion := set(map(_status_number, exhausted))):
        raise TypeError(f"exhausted must be a list of integer statuses, not {exhausted!r}")

    def raise_unless_zero(call: str, status: Any) -> None:
        number = _status_number(status)
        if number is None:
            raise TransportError(
                f"{name}: {call} returned {status!r}, not an integer status. "
                "Wrap functions that raise on failure with btl.from_functions."
            )
        if number:
            error = ExhaustedError if number in exhaustion else TransportError
            raise error(f"{name}: {call} returned status {status!r}", status=number)

    def register_region(request: Request) -> int:
        returned: list[Any] = []
        try:
            status = call_into(returned, register, request.address, request.nbytes)
        except BaseException:
            if returned and _status_number(returned[0]) == 0:
                deregister(request.address)
            raise
        if type(status) is not int or status:
            raise_unless_zero(f"register({request.address:#x}, {request.nbytes})", status)
        return request.address

    def deregister_region(address: int) -> None:
        status = deregister(address)
        if type(status) is not int or status:
            raise_unless_zero(f"deregister({address:#x})", status)

    return _FunctionComponent(name, register_region, deregister_region, close, traits)
