"""The gate: opening and closing a component, and the table through which the kernels call each of its devices.

A gate is shared by all the runtimes that use its component, and the last of them closes it.
"""

import contextlib
import errno
import threading
import weakref
from _thread import get_ident
from collections.abc import Callable
from typing import Any

import btl
from btl._spi import (
    check_traits,
    checked_devices,
    fences_of,
    is_shipped,
    items_of,
    native_calls_of,
    resume_deregister_of,
    set_devices_in_use,
    take_close_callbacks,
)
from leakcheck._spi import Opaque, Role, in_role
from mpool._base.errors import MpoolError, RegistrationError
from mpool._base.interrupts import RLock, call_into, run_locked
from mpool._base.libc import libc
from mpool._native import layout
from mpool._native.cpython import immortal
from mpool._state.fork import PerProcess
from mpool._transport.failures import describe


class DeviceGate:
    """One device of an open component, called only as its `threading` trait allows."""

    def __init__(self, gate: "Gate", device: btl.Device) -> None:
        self.component = gate
        self.device = device
        self.name = f"{gate.name}:{device.name}"
        self.allows_any_thread = device.threading != "caller"
        lock = device.lock
        self.is_concurrent = device.threading == "concurrent" and lock is None
        self.table = layout.Device(
            is_concurrent=self.is_concurrent,
            allows_any_thread=self.allows_any_thread,
            python=id(device),
            lock=0 if lock is None else id(lock),
        )
        libc.sem_init(self.table.semaphore, 0, 1)
        self.lock = lock
        self.sharers: list[Any] = []  # The caches that may have regions on it.
        self.fences = fences_of(device)
        self.native = native_calls_of(device) if lock is None else None  # None if it needs the GIL.
        self.table.may_hide_a_lock = not (self.native or lock is not None or is_shipped(device))
        if self.native:
            self.table.functions = self.native.address
            self.table.register_method = id(self.native.register)
            self.table.deregister_method = id(self.native.deregister)

    def is_capturing(self) -> bool:
        """Whether a fence is impossible just now. Nothing is then deregistered that can wait."""
        return self.fences is not None and self.fences.is_capturing()

    def is_calling(self) -> bool:
        """Whether this thread is inside a call that must not be joined by a second."""
        return self.table.caller == get_ident()

    def refuse_nested_call(self) -> None:
        if self.is_calling():
            raise RegistrationError(
                f"{self.name} allows one call at a time, and this one comes from inside another",
                status=errno.EDEADLK,
            )

    def stall_error(self, thread: int) -> RegistrationError:
        names = {each.ident: each.name for each in threading.enumerate()}
        waiter, holder = (repr(names.get(each, hex(each))) for each in (get_ident(), thread))
        return RegistrationError(
            f"thread {waiter} has waited too long for {self.name}, whose call on thread {holder} does not return. If "
            f"that call needs a lock of the transport's that {waiter} holds, give the lock to the device as lock=.",
            status=errno.EDEADLK,
        )

    @in_role(Role.REGISTERS)
    def finish_interrupted_deregister(self, key: Any) -> bool:
        """Only a device that can tell a second deregister from a first is asked again."""
        with contextlib.suppress(Exception):
            if resume := resume_deregister_of(self.device):
                resume(key)
                return True
        return False


class Gate:
    """One component, and the runtimes that are using it."""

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
            immortal(self)
            self.is_stuck = True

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
            call_into(opened, self._component.open)
        finally:
            self.is_open, self._is_opening = bool(opened), False
        devices = checked_devices(self._component, opened[0])
        set_devices_in_use(self._component, devices)
        try:
            for device in devices:
                check_traits(device)
        finally:  # Even one with a bad trait has to be closed.
            self.devices = [DeviceGate(self, device) for device in devices]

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
                    (f"Unloading {self.name}", self._component.unload),
                ]
                set_devices_in_use(self._component, None)
                for gate in self.devices:
                    gate.table.is_closed = True
                self._closing, self.is_open, self._close_failed, self._closer = (
                    steps[::-1],
                    False,
                    False,
                    user,
                )
            self.users.discard(user)
            self._finish_closing(on_failure, on_step)
            self._closer = None

    def _finish_closing(
        self, on_failure: Callable[[str], object], on_step: Callable[[], object] = int
    ) -> None:
        while self._closing:
            on_step()
            title, step = self._closing[-1]
            try:
                del self._closing[-1]
                # The last step unloads. Code whose cleanup failed may still be running, on a thread of its own.
                if self._closing or not self._close_failed:
                    step()
            except Exception as error:
                self._close_failed = True
                on_failure(f"{title} failed ({describe(error)}), so {self.name} stays loaded")
            except BaseException:
                self.was_interrupted = True
                raise

    @in_role(Role.OPENS_OR_CLOSES)
    def disown(self) -> None:
        """In a forked child, lets the component drop what it inherited. Nothing calls it afterwards."""
        was_open, self.is_open, self._closing = self.is_open, False, []
        if was_open:
            set_devices_in_use(self._component, None)
            take_close_callbacks(self._component)
            self._component.after_fork()


class _Gates(Opaque):
    def __init__(self) -> None:
        # With the id of its component. A gate lives while a pool refers to it, or for ever once it is stuck.
        self._gates: dict[weakref.ref[Gate], int] = {}
        self._lock = RLock()

    def of(self, component: btl.Component) -> Gate:
        with self._lock:
            for reference, identity in items_of(self._gates):
                if identity == id(component) and (gate := reference()):
                    return gate
            gate = Gate(component)
            self._gates[weakref.ref(gate, self._gates.pop)] = id(component)
            return gate

    def disown(self) -> None:
        for reference in list(self._gates):
            if gate := reference():
                gate.disown()


gates = PerProcess(_Gates, _Gates.disown)
