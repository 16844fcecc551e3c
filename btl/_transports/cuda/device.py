"""The cuda transport, which pins host memory so that copies to and from any GPU are direct and asynchronous.

CUDA finds a registration by its address, and fails a copy whose range is only partly registered. So the device is
`by_address`: a region is exactly one allocation, and goes before that allocation does.
"""

import errno
import itertools
import os
from ctypes import byref, c_int
from functools import partial

from btl._core.contract import check_component_name
from btl._core.device_state import DeviceState
from btl._core.errors import ExhaustedError, TransportError, unknown_key_error
from btl._core.interrupts import RLock
from btl._core.regions import Access, Key, Request, check_range
from btl._transports.common import cuda_driver
from btl._transports.common.shipped import ShippedDevice, SingleDeviceComponent
from btl._transports.cuda.fences import Fences

_CAN_PIN_READ_ONLY = 113  # A device's attribute.
_PORTABLE, _READ_ONLY = 0x1, 0x8
_INVALID_VALUE, _OUT_OF_MEMORY, _ALREADY_REGISTERED = 1, 2, 712
# The driver is shutting down, or the program has reset the device. Either has unpinned everything.
_DEINITIALIZED, _CONTEXT_IS_DESTROYED, _NOT_REGISTERED = 4, 709, 713
_ALREADY_GONE = (_DEINITIALIZED, _CONTEXT_IS_DESTROYED, _NOT_REGISTERED)


class CudaDevice(ShippedDevice[DeviceState]):
    """A key's `local` is the region's address. Copies need no key, since the driver looks the address up."""

    threading = "concurrent"
    by_address = True
    overlap = False
    alignment = 1
    _is_charged = False

    def __init__(self, transport: str, ordinal: int | None) -> None:
        self._driver = driver = cuda_driver.load_driver()
        self._lock = RLock()  # Guards the regions and closing. It is held around the driver's calls.
        self._pinned: dict[int, int | None] = {}  # Each handle's address, or None if someone else pinned it.
        self._handles = itertools.count(1)
        self._fences = Fences(driver)
        self._contexts = contexts = self._fences.contexts
        self._context, self._pid = 0, os.getpid()
        # Each rank of a job chooses its own GPU. A context on another would take that one's memory.
        gpu = contexts.gpu_in_use() if ordinal is None else ordinal
        self.name = str(gpu or 0)
        contexts.need("cuDeviceGet", byref(device := c_int()), gpu or 0)
        contexts.need("cuDeviceGetAttribute", byref(can_pin := c_int()), _CAN_PIN_READ_ONLY, device)
        self.needs_writable = not can_pin.value
        super().__init__(DeviceState(f"{transport}:{self.name}"))
        try:
            if gpu is not None:  # Otherwise the program may yet choose one, before the first register.
                self._context = contexts.primary(device.value)
        except BaseException:
            self.close()
            raise

    def _pin(self, request: Request, flags: int) -> int:
        driver = self._driver
        self._context = self._context or self._contexts.primary(self._contexts.gpu_in_use() or 0)
        result: list[int] = []
        try:
            arguments = request.address, request.nbytes, flags
            return int(driver.call(self._context, result, driver.cuMemHostRegister, *arguments))
        except BaseException:
            if result == [0]:
                driver.call(self._context, [], driver.cuMemHostUnregister, request.address)
            raise

    def _is_pinned_by_another(self, request: Request) -> bool:
        found = self._driver.allocation_at(request.address)
        if found is None or not found.is_host or found.start in self._pinned.values():
            return False
        return request.address + request.nbytes <= found.end

    def register(self, request: Request) -> Key:
        check_range(request.address, request.nbytes)
        if request.memory != "host":
            raise TransportError(f"{self._state.full_name} pins only host memory", status=errno.ENOTSUP)
        handle = next(self._handles)
        with self._lock:
            self._state.check_open()
            status = self._pin(request, _PORTABLE)
            if status in (_INVALID_VALUE, _ALREADY_REGISTERED) and self._is_pinned_by_another(request):
                self._pinned[handle] = None
                return Key(request.address, 0, handle)
            # The flag is only for pages that really are read-only. It would make the program's other copies into
            # writable ones fail.
            may_be_read_only = not (self.needs_writable or request.access & ~Access.REMOTE_READ)
            if may_be_read_only and status not in (0, _OUT_OF_MEMORY, _ALREADY_REGISTERED):
                status = self._pin(request, _PORTABLE | _READ_ONLY)
            if status:
                raise self._refusal(request, status)
            try:
                self._pinned[handle] = request.address
                return Key(request.address, 0, handle)
            except BaseException:
                self._unpin(handle)
                raise

    def _refusal(self, request: Request, status: int) -> TransportError:
        what = f"{self._state.full_name} cannot pin {request.nbytes} bytes at {request.address:#x}: "
        what += self._driver.name_of(status)
        if status == _ALREADY_REGISTERED:
            what += ". A part of the range is pinned already, and CUDA cannot use a range in two parts"
        return (ExhaustedError if status == _OUT_OF_MEMORY else TransportError)(what, status=status)

    def _unpin(self, handle: int) -> None:
        result: list[int] = []
        try:
            if (address := self._pinned.get(handle)) is not None:
                status = self._driver.call(self._context, result, self._driver.cuMemHostUnregister, address)
                if status and status not in _ALREADY_GONE:
                    raise TransportError(
                        f"{self._state.full_name} cannot unpin {address:#x}: {self._driver.name_of(status)}",
                        status=status,
                    )
            self._pinned.pop(handle, None)
        finally:
            if result == [0]:  # Even after Ctrl-C, so that the address is never unpinned twice.
                self._pinned.pop(handle, None)

    def deregister(self, key: Key) -> None:
        with self._lock:
            self._state.check_open()
            if not isinstance(key, Key) or key.handle not in self._pinned:
                raise unknown_key_error(key, self._state.full_name)
            self._unpin(key.handle)

    def _resume_deregister(self, key: Key) -> None:
        """Finishes a deregister that was interrupted, however far it got."""
        with self._lock:
            self._unpin(key.handle)

    def close(self) -> None:
        with self._lock:
            if self._pid != os.getpid():
                return
            self._state.is_closed = True
            for handle in list(self._pinned):
                self._unpin(handle)
            self._fences.close()

    def _forget(self) -> None:
        self._lock, self._pinned = RLock(), {}
        self._state.is_closed = self._fences.is_closed = True


class Cuda(SingleDeviceComponent):
    """Pins host memory with the CUDA driver, for every GPU.

    `device` is the GPU whose primary context holds the registrations. By default it is that of the calling thread's
    current context, or else the first that has a context, or else 0.
    """

    def __init__(self, *, device: int | None = None, name: str = "cuda") -> None:
        if device is not None and (
            isinstance(device, bool) or not isinstance(device, int) or not 0 <= device < 1 << 31
        ):
            raise ValueError(f"device must be a GPU's number or None, not {device!r:.80}")
        self.name = check_component_name(name)
        self._device_class = partial(CudaDevice, name, device)

    def probe(self) -> None:
        cuda_driver.check_installed()
