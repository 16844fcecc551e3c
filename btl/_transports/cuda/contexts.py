"""The GPUs' primary contexts, which torch also uses. Making one takes hundreds of MiB of its GPU's memory."""

from ctypes import byref, c_int, c_uint, c_void_p

from btl._core.errors import UnavailableError
from btl._core.interrupts import RLock, call_into
from btl._transports.common.cuda_driver import Driver


class Contexts:
    """Each that is used is retained until `close`, so that it cannot end under a registration or an event."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = RLock()
        # By GPU: the call's status, and the context.
        self._retained: dict[int, tuple[list[int], c_void_p]] = {}
        self.need("cuInit", 0)
        self.need("cuDeviceGetCount", byref(count := c_int()))
        self._count = count.value

    def need(self, function: str, *arguments: object) -> None:
        self._require(function, getattr(self._driver, function)(*arguments))

    def _require(self, function: str, status: int) -> None:
        if status:
            raise UnavailableError(
                f"{function} failed with {self._driver.name_of(status)}. Check that `nvidia-smi` shows this GPU, and "
                "that this process was not forked from one that had used CUDA.",
                status=status,
            )

    def _active_gpus(self) -> list[int]:
        flags, is_active = byref(c_uint()), c_int()
        return [
            gpu
            for gpu in range(self._count)
            if not self._driver.cuDevicePrimaryCtxGetState(gpu, flags, byref(is_active)) and is_active.value
        ]

    def gpu_in_use(self) -> int | None:
        """That of the calling thread's context, or else the first that has a context."""
        if not self._driver.cuCtxGetDevice(byref(gpu := c_int())):
            return gpu.value
        return next(iter(self._active_gpus()), None)

    def primary(self, gpu: int) -> int:
        # Fences take no lock. Its holder could drop a tensor, and so wait for a thread that is making a fence.
        status, context = self._retained.get(gpu, ([], c_void_p()))
        if status == [0]:
            return context.value or 0
        with self._lock:
            status, context = self._retained.setdefault(gpu, ([], c_void_p()))
            if status != [0]:
                status.clear()
                retain = self._driver.cuDevicePrimaryCtxRetain
                self._require("cuDevicePrimaryCtxRetain", call_into(status, retain, byref(context), gpu))
            return context.value or 0

    def in_use(self) -> set[int]:
        """Every primary context that exists, and the calling thread's own, which may be of another sort."""
        self._driver.cuCtxGetCurrent(byref(own := c_void_p()))
        return {*map(self.primary, self._active_gpus()), own.value or 0} - {0}

    def close(self) -> None:
        with self._lock:
            self._count = 0
            while self._retained:
                gpu, (status, _) = self._retained.popitem()
                if status == [0]:  # This fails only where the context is gone already.
                    self._driver.cuDevicePrimaryCtxRelease(gpu)
