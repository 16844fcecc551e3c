"""The gate: the one way into a component. Nothing else calls a transport or keeps its functions.

A gate is shared by all the runtimes that use its component, and the last of them closes it.
"""

import contextlib
import errno
import operator
from _thread import RLock, get_ident
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import TYPE_CHECKING, Any

import btl
from btl._spi import check_traits, checked_devices, take_close_callbacks
from leakcheck._spi import Role, in_role
from mpool._errors import MpoolError, RegistrationError, TransportGoneError
from mpool._locking import run_locked
from mpool._native.loader import immortal

if TYPE_CHECKING:
    from mpool._cache import Cache

_EXHAUSTION = (errno.ENOMEM, errno.EAGAIN, errno.ENOSPC)


def is_exhaustion(error: BaseException) -> bool:
    return isinstance(error, btl.ExhaustedError) or (
        isinstance(error, OSError) and error.errno in _EXHAUSTION
    )


def status_of(error: BaseException) -> int | None:
    status = error.errno if isinstance(error, OSError) else getattr(error, "status", None)
    return status if isinstance(status, int) else None


def describe(error: BaseException) -> str:
    if isinstance(error, btl.TransportError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class DeviceGate:
    def __init__(self, gate: "Gate", device: btl.Device) -> None:
        self.component = gate
        self.device = device
        self.name = f"{gate.name}:{device.name}"
        self.caches: list[Cache] = []
        self.allows_any_thread = device.threading != "caller"
        self.is_concurrent = device.threading == "concurrent"
        # Held around every deregister, and around every miss unless misses may run side by side. It comes
        # before the monitor's lock. Whoever holds one turn waits for another only briefly.
        self.turn = RLock()
        # Gives the lock to hold around a miss: where they may run side by side, a new one each time.
        self.miss_turn = RLock if self.is_concurrent and device.overlap else repeat(self.turn).__next__
        self._caller = 0

    def is_calling(self) -> bool:
        """Whether this thread is inside a call that must not be joined by a second."""
        return self._caller == get_ident()

    @in_role(Role.REGISTERS)
    def finish_interrupted_deregister(self, key: Any, result: list[Any]) -> None:
        """Only a device that can tell a second deregister from a first is asked again."""
        resume = getattr(self.device, "_resume_deregister", None)
        if resume:
            with contextlib.suppress(Exception):
                result.append(resume(key))

    @in_role(Role.REGISTERS)
    def call(self, function: str, argument: Iterable[Any], result: list[Any]) -> None:
        """Calls `register` or `deregister` with the one item of `argument`, and appends what it returns.

        Both happen inside one C call, which a KeyboardInterrupt cannot split. Afterwards, an iterator says
        whether the device was entered, and the list whether it succeeded.
        """
        if not self.component.is_open:
            raise TransportGoneError(f"{self.component.name} is closed")
        if self._caller and self.is_calling():
            raise RegistrationError(
                f"{self.name} allows one call at a time, and this one comes from inside another",
                status=errno.EDEADLK,
            )
        try:
            self._caller = 0 if self.is_concurrent else get_ident()
            result.extend(map(getattr(self.device, function), argument))
        except BaseException as error:
            # It may have been left holding a lock of its own, so teardown must not wait on it unguarded.
            self.component.was_interrupted |= not isinstance(error, Exception)
            raise
        finally:
            self._caller = 0
        if not result:
            raise RuntimeError(f"{function} raised StopIteration")


class Gate:
    def __init__(self, component: btl.Component) -> None:
        self.name = component.name
        self.devices: list[DeviceGate] = []
        self.users: set[object] = set()
        self.is_open = False
        self.is_stuck = False  # A region or a call may still need it, so it is never closed.
        self.was_interrupted = False
        self._component = component
        self._closing: list[tuple[str, Callable[[], object]]] = []
        self._closer: object = None
        self._close_failed = self._is_opening = False
        self._lock = RLock()  # Guards opening and closing.

    def stay_loaded(self) -> None:
        if not self.is_stuck:
            self.is_stuck = True
            immortal(self)

    def enter(self, user: object, timeout: float) -> None:
        """Opens the component for its first user. After a failure, the user still has to `leave`."""
        while not run_locked(self._lock, timeout, lambda: self._enter(user)):
            if not self._is_opening:
                raise MpoolError(f"{self.name} cannot be opened: it is still closing after {timeout:g} s")

    @in_role(Role.OPENS_OR_CLOSES)
    def _enter(self, user: object) -> None:
        self._finish_closing(lambda text: None)
        self.users.add(user)
        if self.is_open:
            return
        self.devices = []
        opened: list[Any] = []
        try:
            self._is_opening = True
            opened.extend(map(operator.call, [self._component.open]))
        finally:
            self.is_open, self._is_opening = bool(opened), False
        self._component._devices_in_use = devices = checked_devices(self._component, opened[0])
        self.devices = [DeviceGate(self, device) for device in devices]
        for device in devices:
            check_traits(device)

    @in_role(Role.OPENS_OR_CLOSES)
    def leave(self, user: object, on_step: Callable[[], object], on_failure: Callable[[str], object]) -> None:
        """The last user closes the component. If this is interrupted, a second call goes on from there."""
        if user not in self.users and self._closer is not user:
            return
        with self._lock:
            if self.is_open and not self.is_stuck and self.users == {user}:
                steps: list[tuple[str, Callable[[], object]]] = [
                    *(
                        ("An on_close callback", callback)
                        for callback in take_close_callbacks(self._component)
                    ),
                    *((f"Closing {gate.name}", gate.device.close) for gate in reversed(self.devices)),
                    (f"Closing {self.name}", self._component.close),
                    (f"Unloading {self.name}", self._unload),
                ]
                self._closing, self.is_open, self._close_failed = steps[::-1], False, False
                self._component._devices_in_use, self._closer = None, user
            self.users.discard(user)
            self._finish_closing(on_failure, on_step)
            self._closer = None

    def _unload(self) -> None:
        # Code whose cleanup failed may still be running, on a thread of its own.
        if not self._close_failed:
            self._component.unload()

    def _finish_closing(
        self, on_failure: Callable[[str], object], on_step: Callable[[], object] = int
    ) -> None:
        while self._closing:
            on_step()
            title, step = self._closing[-1]
            try:
                del self._closing[-1]
                step()
            except Exception as error:
                self._close_failed = True
                on_failure(f"{title} failed ({describe(error)}), so {self.name} stays loaded")
            except BaseException:
                self.was_interrupted = True
                raise

    @in_role(Role.OPENS_OR_CLOSES)
    def disown(self) -> None:
        """In a forked child."""
        was_open, self.is_open, self._closing = self.is_open, False, []
        if was_open:
            self._component._devices_in_use = None
            take_close_callbacks(self._component)
            self._component.after_fork()
