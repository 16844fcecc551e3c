"""The ucx transport: one UCP context, which registers with every memory domain that UCX finds."""

import ctypes
import errno
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from ctypes import POINTER, c_char, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, Self

from btl._core.bits import has_any, translate_flags
from btl._core.errors import (
    RefusedError,
    TransportError,
    UnavailableError,
    describe_memlock_limit,
    from_errno,
)
from btl._core.regions import Access, Key, Request
from btl._transports.common.fabric import FabricComponent, FabricDevice, FabricState, pointer_value
from btl._transports.common.system_library import SystemLibrary

UCP_PARAM_FIELD_FEATURES, UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1, 1 << 5
UCP_FEATURE_TAG, UCP_FEATURE_RMA = 1, 2
UCP_ATTR_FIELD_THREAD_MODE, UCP_ATTR_FIELD_MEMORY_TYPES = 2, 4
UCS_THREAD_MODE_MULTI = 2
UCS_MEMORY_TYPE_CUDA = 1
UCP_MEM_MAP_PARAM_FIELD_ADDRESS, UCP_MEM_MAP_PARAM_FIELD_LENGTH, UCP_MEM_MAP_PARAM_FIELD_PROT = 1, 2, 8
UCP_MEM_MAP_PROT_LOCAL_READ, UCP_MEM_MAP_PROT_LOCAL_WRITE = 1, 2
UCP_MEM_MAP_PROT_REMOTE_READ, UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 8, 1 << 9
UCS_ERR_NO_RESOURCE, UCS_ERR_NO_MEMORY, UCS_ERR_INVALID_PARAM, UCS_ERR_EXCEEDS_LIMIT = -2, -4, -5, -21
UCS_ERR_IO_ERROR = -3

_API_VERSION = (1, 10)  # The oldest that has every field used here.
_OLDEST_WITH_CUDA = (1, 16)  # Before it, UCX pins for CUDA even on a thread that has no context.
_PROTECTION = {
    Access.LOCAL_WRITE: UCP_MEM_MAP_PROT_LOCAL_WRITE,
    Access.REMOTE_READ: UCP_MEM_MAP_PROT_REMOTE_READ,
    Access.REMOTE_WRITE: UCP_MEM_MAP_PROT_REMOTE_WRITE,
}
_EXHAUSTION = {
    UCS_ERR_NO_RESOURCE: errno.EAGAIN,
    UCS_ERR_NO_MEMORY: errno.ENOMEM,
    UCS_ERR_EXCEEDS_LIMIT: errno.ENOSPC,
}
_serials = itertools.count(1)
_status = ctypes.c_int8  # ucs_status_t is a packed enum.


# The structures have their C names. UCX reads only the fields that `field_mask` names.
class ucp_params(ctypes.Structure):
    _fields_ = (
        ("field_mask", c_uint64),
        ("features", c_uint64),
        ("_requests_and_tags", c_uint64 * 4),
        ("mt_workers_shared", c_int),
        ("_estimates_and_name", c_uint64 * 3),
    )


class ucp_context_attr(ctypes.Structure):
    _fields_ = (
        ("field_mask", c_uint64),
        ("request_size", c_size_t),
        ("thread_mode", c_int),
        ("memory_types", c_uint64),
        ("name", c_char * 32),
    )


class ucp_mem_map_params(ctypes.Structure):
    _fields_ = (
        ("field_mask", c_uint64),
        ("address", c_void_p),
        ("length", c_size_t),
        ("flags", c_uint),
        ("prot", c_uint),
        ("memory_type", c_int),
    )


LIBRARY = SystemLibrary(
    "libucp.so.0",
    package="libucx0",
    variable="BTL_UCX_LIBRARY",
    prototypes={
        "ucs_status_string": (c_char_p, c_int),
        "ucp_get_version": (None, *[POINTER(c_uint)] * 3),
        "ucp_config_read": (_status, c_char_p, c_char_p, POINTER(c_void_p)),
        "ucp_config_modify": (_status, c_void_p, c_char_p, c_char_p),
        "ucp_config_release": (None, c_void_p),
        "ucp_init_version": (_status, c_uint, c_uint, POINTER(ucp_params), c_void_p, POINTER(c_void_p)),
        "ucp_context_query": (_status, c_void_p, POINTER(ucp_context_attr)),
        "ucp_cleanup": (None, c_void_p),
        "ucp_mem_map": (_status, c_void_p, POINTER(ucp_mem_map_params), POINTER(c_void_p)),
        "ucp_mem_unmap": (_status, c_void_p, c_void_p),
        "ucp_rkey_pack": (_status, c_void_p, c_void_p, POINTER(c_void_p), POINTER(c_size_t)),
        "ucp_rkey_buffer_release": (None, c_void_p),
    },
    # By default UCX patches munmap, to run a second cache below ours, and takes over SIGHUP and fatal signals.
    environment={"UCX_MEM_EVENTS": "no", "UCX_ERROR_SIGNALS": "", "UCX_DEBUG_SIGNO": "0"},
)


def _without_cuda_context(driver: ctypes.CDLL, function: Callable[..., int], *arguments: object) -> int:
    """Call a function with this thread's stack of CUDA contexts empty, and then put the stack back."""
    popped: list[c_void_p] = []
    pushes = map(driver.cuCtxPushCurrent_v2, filter(None, popped))
    try:
        while not driver.cuCtxGetCurrent(ctypes.byref(current := c_void_p())) and current:
            popped.insert(0, c_void_p())
            if driver.cuCtxPopCurrent_v2(ctypes.byref(popped[0])):
                break
        return function(*arguments)
    finally:
        list(pushes)  # This is one call into C, so Ctrl-C cannot leave the thread without its context.


class UcxDevice(FabricDevice[FabricState]):
    """A key's `local` is its `ucp_mem_h`. What a peer needs does not fit `remote`, so `pack` gives it."""

    # This is what a key can allow. UCX takes `prot` as a hint, and lets peers write through every key.
    access = Access.ALL & ~Access.REMOTE_ATOMIC
    # Revocation is not offered: where UCX emulates RMA in software, a put lands even after its key is unmapped.
    capabilities = ("rma", "network")
    addressing = "virtual"
    modes = ("provider_key", "mapped")
    progress = "manual"

    def __init__(self, transport: str, config: Mapping[str, str], adopted_context: int) -> None:
        super().__init__(FabricState(transport, "0"))
        self._ucp = LIBRARY.load()
        self._is_adopted = bool(adopted_context)
        self._context = c_void_p(adopted_context)
        try:
            if not self._is_adopted:
                self._state.open_witness()
                self._start(config)
            attributes = ucp_context_attr(UCP_ATTR_FIELD_THREAD_MODE | UCP_ATTR_FIELD_MEMORY_TYPES)
            self._require(self._ucp.ucp_context_query(self._context, attributes), "ucp_context_query")
            has_cuda = has_any(attributes.memory_types, 1 << UCS_MEMORY_TYPE_CUDA)
            self._cuda = self._cuda_driver() if has_cuda else None
        except BaseException:
            self.close()
            raise
        # The program's own workers use the context too, and only UCX's lock can keep us apart from them.
        self.threading = "concurrent" if attributes.thread_mode == UCS_THREAD_MODE_MULTI else "caller"

    @property
    def context(self) -> int:
        """The `ucp_context_h`. Destroy your workers on it before the transport is unloaded."""
        self._state.check_open()
        return self._context.value or 0

    def _describe(self, status: int) -> str:
        return f"{self._ucp.ucs_status_string(status).decode()} (UCX status {status})"

    def _require(self, status: int, step: str) -> None:
        if status:
            raise UnavailableError(
                f"{self._state.full_name}: {step} failed: {self._describe(status)}. Check the UCX_ settings against "
                "`ucx_info -d` and `ucx_info -c`.",
                status=errno.ENODEV,
            )

    def _start(self, settings: Mapping[str, str]) -> None:
        ucp, config = self._ucp, c_void_p()
        self._require(ucp.ucp_config_read(None, None, config), "reading the settings")
        try:
            for name, value in settings.items():
                status = ucp.ucp_config_modify(config, name.encode(), value.encode())
                self._require(status, f"setting {name} to {value!r}")
            fields = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED
            parameters = ucp_params(fields, UCP_FEATURE_TAG | UCP_FEATURE_RMA, mt_workers_shared=1)
            self._require(ucp.ucp_init_version(*_API_VERSION, parameters, config, self._context), "ucp_init")
        finally:
            ucp.ucp_config_release(config)

    def _cuda_driver(self) -> ctypes.CDLL:
        """Return the driver that UCX has loaded, if this version of UCX can be kept from pinning with it."""
        self._ucp.ucp_get_version(major := c_uint(), minor := c_uint(), c_uint())
        if (major.value, minor.value) < _OLDEST_WITH_CUDA:
            raise UnavailableError(
                f"{self._state.full_name}: UCX {major.value}.{minor.value} pins each region for CUDA too, which makes "
                "copies of the memory beside it fail. Use UCX 1.16 or later, or set UCX_TLS=^cuda.",
                status=errno.ENOTSUP,
            )
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)

    def _map(self, parameters: ucp_mem_map_params, memory: c_void_p) -> int:
        """On a thread with a CUDA context, UCX would also call cuMemHostRegister on our whole pages.

        CUDA then refuses to copy a neighbour that lies partly on those pages, and to pin an overlapping region.
        """
        arguments = (self._context, parameters, memory)
        if self._cuda:
            return _without_cuda_context(self._cuda, self._ucp.ucp_mem_map, *arguments)
        return int(self._ucp.ucp_mem_map(*arguments))

    def _error(self, what: str, status: int) -> TransportError:
        number = _EXHAUSTION.get(status, errno.EINVAL if status == UCS_ERR_INVALID_PARAM else errno.EIO)
        return from_errno(what, number, reason=self._describe(status))

    def _register(self, request: Request) -> Key:
        if not request.address:  # UCX would take it as a request to allocate.
            raise self._error(self._cannot_register(request), UCS_ERR_INVALID_PARAM)
        parameters = ucp_mem_map_params(
            UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_PROT,
            request.address,
            request.nbytes,
            prot=UCP_MEM_MAP_PROT_LOCAL_READ | translate_flags(request.access, _PROTECTION),
        )
        memory = c_void_p()
        try:
            if status := self._map(parameters, memory):
                memory.value = None
                if status == UCS_ERR_IO_ERROR:
                    raise RefusedError(
                        f"{self._cannot_register(request)}: {self._describe(status)}. UCX's log has the cause. "
                        f"The range must be mapped and writable, and {describe_memlock_limit()}.",
                        status=errno.EIO,
                    )
                raise self._error(self._cannot_register(request), status)
            # UCX may give one handle for several regions, so a serial number tells the keys apart.
            return Key(memory.value or 0, 0, next(_serials))
        except BaseException:
            if memory:
                self._ucp.ucp_mem_unmap(self._context, memory)
            raise

    def pack(self, key: Key) -> bytes:
        """Return the bytes that a peer gives to `ucp_ep_rkey_unpack`."""
        packed, size = c_void_p(), c_size_t()
        with self._state.lock:
            self._state.region_of(key)
            try:
                if status := self._ucp.ucp_rkey_pack(self._context, key.local, packed, size):
                    raise self._error(f"{self._state.full_name} cannot pack {key}", status)
                return ctypes.string_at(packed, size.value)
            finally:
                if packed:
                    self._ucp.ucp_rkey_buffer_release(packed)

    def _deregister(self, key: Key) -> None:
        if status := self._ucp.ucp_mem_unmap(self._context, key.local):
            raise self._error(f"{self._state.full_name} cannot deregister {key}", status)

    def _close_context(self) -> None:
        if self._context and not self._is_adopted:
            self._ucp.ucp_cleanup(self._context)


class Ucx(FabricComponent):
    """The transport over UCX. Its one device is a context with the RMA and tag features.

    `config` overrides `UCX_` variables, as in `{"NET_DEVICES": "lo"}`.
    """

    def __init__(self, *, config: Mapping[str, str] | None = None, name: str = "ucx") -> None:
        super().__init__(name)
        config = {} if config is None else config
        if not isinstance(config, Mapping) or not all(
            isinstance(text, str) and text.isprintable() for setting in config.items() for text in setting
        ):
            raise TypeError(f"config must map names to values, both printable strings, not {config!r:.80}")
        self._config = {setting.upper().removeprefix("UCX_"): value for setting, value in config.items()}
        self._adopted_context = 0

    @classmethod
    def adopt(cls, context: Any, *, name: str = "ucx") -> Self:
        """Registers with the caller's `ucp_context_h`, which must outlive the runtime and is never closed."""
        component = cls(name=name)
        component._adopted_context = pointer_value(context, "ucp_context_h")
        return component

    def probe(self) -> None:
        LIBRARY.locate()

    def _open_devices(self) -> Iterator[FabricDevice[FabricState]]:
        yield UcxDevice(self.name, self._config, self._adopted_context)
