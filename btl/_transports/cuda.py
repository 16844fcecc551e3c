"""The cuda transport, which pins host memory so that copies to and from any GPU are direct and asynchronous.

CUDA finds a registration by its address, and fails a copy whose range is only partly registered. So the device is
`by_address`: a region is exactly one allocation, and goes before that allocation does.
"""

import errno
import itertools
from collections.abc import Callable
from typing import Any

from btl._core.contract import check_component_name
from btl._core.device_state import DeviceState
from btl._core.errors import ExhaustedError, TransportError, UnavailableError
from btl._core.interrupts import RLock, call_into
from btl._core.regions import Access, Key, Request, check_range
from btl._transports.common import cuda_driver
from btl._transports.common.shipped import ShippedDevice, SingleDeviceComponent

_PORTABLE, _READ_ONLY = 0x1, 0x8
_INVALID_VALUE, _OUT_OF_MEMORY, _ALREADY_REGISTERED = 1, 2, 712
# The driver is shutting down, or the program has reset the device. Either has unpinned everything.
_DEINITIALIZED, _CONTEXT_IS_DESTROYED, _NOT_REGISTERED = 4, 709, 713
_ALREADY_GONE = (_DEINITIALIZED, _CONTEXT_IS_DESTROYED, _NOT_REGISTERED)


def _name_of(status: Any) -> str:
    return str(getattr(status, "name", status))


class CudaDevice(ShippedDevice[DeviceState]):
    """A key's `local` is the region's address. Copies need no key, since the driver looks the address up."""

    threading = "concurrent"
    by_address = True
    overlap = False
    alignment = 1

    def __init__(self, transport: str, ordinal: int | None) -> None:
        self._driver = driver = cuda_driver.load_driver()
        self._lock = RLock()  # Guards the regions and closing. It is held around the driver's calls.
        self._pinned: dict[int, int | None] = {}  # Each handle's address, or None if someone else pinned it.
        self._handles = itertools.count(1)
        self._retained: list[Any] = []
        self._needed("cuInit", 0)
        if ordinal is None:
            # Each rank of a job has chosen its own GPU. A context on another would take that one's memory.
            status, current = driver.cuCtxGetDevice()
            ordinal = 0 if status else int(current)
        self.name = str(ordinal)
        self._gpu = self._needed("cuDeviceGet", ordinal)
        read_only = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED
        self.needs_writable = not self._needed("cuDeviceGetAttribute", read_only, self._gpu)
        super().__init__(DeviceState(f"{transport}:{ordinal}"))
        try:
            status, self._context = call_into(self._retained, driver.cuDevicePrimaryCtxRetain, self._gpu)
            if status:
                raise UnavailableError(
                    f"cuDevicePrimaryCtxRetain failed with {_name_of(status)}", status=int(status)
                )
        except BaseException:
            self.close()
            raise

    def _needed(self, function: str, *arguments: object) -> Any:
        status, *results = getattr(self._driver, function)(*arguments)
        if status:
            raise UnavailableError(
                f"{function} failed with {_name_of(status)}. Check that `nvidia-smi` shows this GPU, and that this "
                "process was not forked from one that had used CUDA.",
                status=int(status),
            )
        return results[0] if results else None

    def _in_context(self, result: list[Any], function: Callable[..., Any], *arguments: object) -> Any:
        """Calls the driver in the primary context, and leaves the thread's own context as it was. Returns the
        status."""
        pushed: list[Any] = []
        try:
            (status,) = call_into(pushed, self._driver.cuCtxPushCurrent, self._context)
            return status or call_into(result, function, *arguments)[0]
        finally:
            if pushed and not pushed[0][0]:
                self._driver.cuCtxPopCurrent()

    def _pin(self, request: Request, flags: int) -> Any:
        result: list[Any] = []
        try:
            return self._in_context(
                result, self._driver.cuMemHostRegister, request.address, request.nbytes, flags
            )
        except BaseException:
            if result and not result[0][0]:
                self._in_context([], self._driver.cuMemHostUnregister, request.address)
            raise

    def _is_pinned_by_another(self, request: Request) -> bool:
        found = cuda_driver.allocation_at(self._driver, request.address)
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
            only_reads = not request.access & ~Access.REMOTE_READ
            if (
                status not in (0, _OUT_OF_MEMORY, _ALREADY_REGISTERED)
                and only_reads
                and not self.needs_writable
            ):
                status = self._pin(request, _PORTABLE | _READ_ONLY)
            if status:
                raise self._refusal(request, status)
            try:
                self._pinned[handle] = request.address
                return Key(request.address, 0, handle)
            except BaseException:
                self._unpin(handle)
                raise

    def _refusal(self, request: Request, status: Any) -> TransportError:
        what = f"{self._state.full_name} cannot pin {request.nbytes} bytes at {request.address:#x}: {_name_of(status)}"
        if status == _ALREADY_REGISTERED:
            what += ". A part of the range is pinned already, and CUDA cannot use a range in two parts"
        return (ExhaustedError if status == _OUT_OF_MEMORY else TransportError)(what, status=int(status))

    def _unpin(self, handle: int) -> None:
        result: list[Any] = []
        try:
            if (address := self._pinned.get(handle)) is not None:
                status = self._in_context(result, self._driver.cuMemHostUnregister, address)
                if status and status not in _ALREADY_GONE:
                    raise TransportError(
                        f"{self._state.full_name} cannot unpin {address:#x}: {_name_of(status)}",
                        status=int(status),
                    )
            self._pinned.pop(handle, None)
        finally:
            if result and not result[0][0]:  # Even after Ctrl-C, so that the address is never unpinned twice.
                self._pinned.pop(handle, None)

    def deregister(self, key: Key) -> None:
        with self._lock:
            self._state.check_open()
            if not isinstance(key, Key) or key.handle not in self._pinned:
                raise TransportError(
                    f"{key!r} is not registered with {self._state.full_name}", status=errno.EINVAL
                )
            self._unpin(key.handle)

    def _resume_deregister(self, key: Key) -> None:
        """Finishes a deregister that was interrupted, however far it got."""
        with self._lock:
            self._unpin(key.handle)

    def close(self) -> None:
        with self._lock:
            self._state.is_closed = True
            for handle in list(self._pinned):
                self._unpin(handle)
            retained, self._retained = self._retained, []
            if retained and not retained[0][0]:
                self._driver.cuDevicePrimaryCtxRelease(
                    self._gpu
                )  # It fails only where the context is gone already.

    def _forget(self) -> None:
        self._lock, self._pinned, self._retained = RLock(), {}, []
        self._state.is_closed = True


class Cuda(SingleDeviceComponent):
    """Pins host memory with the CUDA driver, for every GPU.

    device: the GPU whose primary context holds the registrations. By default, that of the calling thread's current
    context, or else 0.
    """

    def __init__(self, *, device: int | None = None, name: str = "cuda") -> None:
        if device is not None and (
            isinstance(device, bool) or not isinstance(device, int) or not 0 <= device < 1 << 31
        ):
            raise ValueError(f"device must be a GPU's number or None, not {device!r:.80}")
        self.name = check_component_name(name)
        self._ordinal = device
        self._device_class = self._make_device

    def probe(self) -> None:
        cuda_driver.check_installed()

    def _make_device(self) -> CudaDevice:
        self.probe()
        try:
            return CudaDevice(self.name, self._ordinal)
        except (
            ImportError,
            RuntimeError,
        ) as error:  # The bindings could not load the driver, or one of its calls.
            raise UnavailableError(f"cuda-bindings cannot use this driver: {error}") from error
