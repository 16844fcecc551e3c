"""The lock around a device's calls. It is our own, so that a C thread can take it without the GIL."""

import ctypes
import sys
from typing import TYPE_CHECKING

from mpool._base.libc import libc
from mpool._native import layout
from mpool._native.handles import Handle


class CallLock(Handle):
    """It behaves as the `RLock` of `_base.interrupts` does. Its methods are kernels."""

    __slots__ = ("device",)

    def __init__(self, device: layout.Device) -> None:
        libc.sem_init(device.semaphore, 0, 1)
        self.device, self._table = device, ctypes.addressof(device)

    if TYPE_CHECKING:

        def acquire(self, blocking: bool, timeout: float, /) -> bool: ...
        def release(self) -> None: ...
        def __enter__(self) -> bool: ...
        def __exit__(self, *exception: object) -> None: ...

    elif sys.version_info >= (3, 14):

        def __enter__(self):
            return (
                -self
            )  # `__neg__` takes the lock. `btl._core.interrupts` explains why it must be an operator.
