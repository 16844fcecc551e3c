"""The ofi device, which opens one libfabric domain and registers memory with it."""

import contextlib
import ctypes
import mmap
import os
from ctypes import c_void_p

from btl._core.bits import PAGE, has_any, translate_flags
from btl._core.errors import TransportError, UnavailableError
from btl._core.regions import Access, Key, Request
from btl._transports.common.fabric import FabricDevice
from btl._transports.common.verbs_fork import make_fork_safe
from btl._transports.ofi import abi
from btl._transports.ofi.domain import Domain

_ACCESS = {
    Access.LOCAL_WRITE: abi.FI_READ | abi.FI_RECV,
    Access.REMOTE_READ: abi.FI_REMOTE_READ,
    Access.REMOTE_WRITE: abi.FI_REMOTE_WRITE,
}
_LOCAL_READ = abi.FI_WRITE | abi.FI_SEND
_MODES = {"local_key": abi.FI_MR_LOCAL, "provider_key": abi.FI_MR_PROV_KEY, "mapped": abi.FI_MR_ALLOCATED}
_BASIC = abi.FI_MR_VIRT_ADDR | abi.FI_MR_ALLOCATED | abi.FI_MR_PROV_KEY
_KEY_ATTEMPTS = 16
# These are known to check the key of each access. efa does not for a peer on the same host, which it serves by shm
# with virtual addresses.
_CHECK_KEYS = ("tcp", "net", "sockets", "verbs", "shm")


def provider_of(info: int) -> str:
    """Return the provider's name with its layers, as in "tcp;ofi_rxm"."""
    return str(abi.fi_info.from_address(info).fabric_attr.contents.prov_name.decode(errors="replace"))


def domain_of(info: int) -> str:
    return str(abi.fi_info.from_address(info).domain_attr.contents.name.decode(errors="replace"))


def needs_known_peers(info: int) -> bool:
    """Whether a target must add each origin's address before it is read or written, which an `Endpoint` cannot."""
    return bool(abi.fi_info.from_address(info).fabric_attr.contents.name == b"efa-direct")


def device_name(info: int) -> str:
    """Return the device's name, such as "tcp/lo" or "shm"."""
    return "/".join(dict.fromkeys([provider_of(info).partition(";")[0], domain_of(info)]))


class _RepeatedKey(Key):
    """A key that a provider's cache has given out twice. It is equal only to itself, so each is deregistered once."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


class OfiDevice(FabricDevice[Domain]):
    """A key is (descriptor, remote key, fid_mr *). `addressing` says how a peer names a region's bytes."""

    access = Access.ALL & ~Access.REMOTE_ATOMIC
    capabilities: tuple[str, ...] = ("rma",)
    progress = "manual"

    def __init__(
        self, transport: str, info: int, *, adopted_domain: int = 0, adopted_fabric: int = 0
    ) -> None:
        name = device_name(info) if info else "0"
        super().__init__(Domain(transport, name, adopted_domain, adopted_fabric))
        self._library = abi.LIBRARY.load()
        self._is_adopted = bool(adopted_domain)
        self._key_bytes = 4
        self._flags = 0
        self._state.info = self._library.fi_dupinfo(info) if info else 0
        try:
            if info:
                self._read_traits(abi.fi_info.from_address(info))
            if self._state.core_provider == "verbs":
                with contextlib.suppress(OSError):  # It may be linked into libfabric, out of our reach.
                    make_fork_safe(self._state.full_name, ctypes.CDLL("libibverbs.so.1", os.RTLD_NOLOAD))
            if not self._is_adopted:
                self._open_domain()
            self._register_region = abi.fid_domain.from_address(self.domain).mr.contents.reg
            if not info or "provider_key" in self.modes:
                self._bypass_cache()
        except BaseException:
            self.close()
            raise

    @property
    def domain(self) -> int:
        """The `fid_domain *`. Close what you open on it before the transport is unloaded."""
        self._state.check_open()
        return self._state.fid_domain.value or 0

    @property
    def fabric(self) -> int:
        """The `fid_fabric *`, or 0 if a domain was adopted without it."""
        self._state.check_open()
        return self._state.fid_fabric.value or 0

    @property
    def info(self) -> int:
        """The `fi_info *` that describes the domain, or 0 if one was adopted without it."""
        self._state.check_open()
        return int(self._state.info)

    def _read_traits(self, info: abi.fi_info) -> None:
        domain, endpoint = info.domain_attr.contents, info.ep_attr.contents
        mode = _BASIC if has_any(domain.mr_mode, abi.FI_MR_BASIC) else domain.mr_mode
        if has_any(mode, abi.FI_MR_RAW | abi.FI_MR_ENDPOINT):
            raise UnavailableError(
                f"{self._state.full_name} needs FI_MR_RAW or FI_MR_ENDPOINT, which is unsupported"
            )
        self._state.provider = provider_of(self._state.info)
        self.addressing = "virtual" if has_any(mode, abi.FI_MR_VIRT_ADDR) else "offset"
        self.modes = tuple(name for name, bit in _MODES.items() if has_any(mode, bit))
        self.threading = "concurrent" if domain.threading == abi.FI_THREAD_SAFE else "caller"
        self.progress = "auto" if domain.data_progress == abi.FI_PROGRESS_AUTO else "manual"
        self.max_transfer_bytes = endpoint.max_msg_size if 0 < endpoint.max_msg_size < (1 << 63) else None
        self._key_bytes = min(domain.mr_key_size, 8) or 4
        self._state.is_local = self._state.provider in ("shm", "sm2")
        offered = {
            "rma": has_any(info.caps, abi.FI_RMA),
            "network": not self._state.is_local,
            "transfers": has_any(info.caps, abi.FI_RMA)
            and endpoint.type == abi.FI_EP_RDM
            and self.threading == "concurrent"
            and not needs_known_peers(self._state.info),
            # With virtual addresses, shm lets a peer copy directly, and no one looks at the key.
            "revocation": self._state.core_provider in _CHECK_KEYS
            and not (self._state.is_local and self.addressing == "virtual"),
        }
        self.capabilities = tuple(name for name, is_offered in offered.items() if is_offered)

    def _open_domain(self) -> None:
        fabric, info = self._state.fid_fabric, self._state.info
        # shm keeps no descriptor, and its keys work until they are really closed.
        if not self._state.is_local:
            self._state.open_witness()
        status = self._library.fi_fabric(abi.fi_info.from_address(info).fabric_attr, fabric, None)
        if not status:
            table = abi.fid_fabric.from_address(self.fabric).ops.contents
            status = table.domain(fabric, info, self._state.fid_domain, None)
        if status:
            problem = abi.error_from(f"{self._state.full_name} cannot open", status)
            raise UnavailableError(str(problem), status=problem.status)

    def _gives_distinct_keys(self) -> bool:
        """Register one page twice. A cache answers with the same remote key."""
        with mmap.mmap(-1, PAGE, flags=mmap.MAP_PRIVATE) as page, contextlib.ExitStack() as closing:
            request = Request(ctypes.addressof(ctypes.c_char.from_buffer(page)), PAGE, Access.NONE)
            remotes = set()
            with contextlib.suppress(TransportError):
                for _ in range(2):
                    closing.callback(self.deregister, key := self.register(request))
                    remotes.add(key.remote)
            return len(remotes) == 2

    def _bypass_cache(self) -> None:
        """libfabric's own cache is on if someone else started the library. Its keys repeat, and outlive their close.

        The flag that avoids it means other things to other providers, so it is kept only where it is seen to help.
        """
        if self._gives_distinct_keys():
            return
        self._flags = abi.OFI_MR_NOCACHE
        if not self._gives_distinct_keys():
            self._flags = 0
            self.capabilities = tuple(name for name in self.capabilities if name != "revocation")
        # With or without the flag, verbs then asks the adapter for every access.
        self.needs_writable = self._state.core_provider == "verbs"

    def _register(self, request: Request) -> Key:
        access = _LOCAL_READ | translate_flags(request.access, _ACCESS)
        domain, region = self._state.fid_domain, c_void_p()
        try:
            for _ in range(_KEY_ATTEMPTS):
                # The key is random, so that a revoked one names no later region. Its top bit is clear, since
                # a key of all ones means "no key".
                wanted = int.from_bytes(os.urandom(self._key_bytes)) >> 1
                status = self._register_region(
                    domain, request.address, request.nbytes, access, 0, wanted, self._flags, region, None
                )
                if status != -abi.FI_ENOKEY:
                    break
            if status or not region.value:
                region.value = None
                raise abi.error_from(self._cannot_register(request), status)
            keys = abi.fid_mr.from_address(region.value)
            key = Key(keys.mem_desc or 0, keys.key, region.value)
            return _RepeatedKey(*key) if key in self._state.regions else key
        except BaseException:
            if region.value:
                abi.close(region.value, f"a region of {self._state.full_name}")
            raise

    def _deregister(self, key: Key) -> None:
        abi.close(key.handle, f"{key} of {self._state.full_name}")

    def deregister(self, key: Key) -> None:
        # Only an unload takes a region from under a transfer. The provider must let go of it first.
        self._state.region_of(key)
        try:
            self._state.revoking.add(key)
            for engine in self._state.engines[:]:
                engine.withdraw(key)
                if engine.uses(key):
                    engine.stop()
            super().deregister(key)
        finally:
            self._state.revoking.discard(key)

    def close(self) -> None:
        with self._state.lock:
            self._state.is_closing = True
        # The lock is not held here, since a stopping engine releases registrations, which takes it.
        for engine in self._state.engines[:]:
            engine.stop()
        super().close()

    def _close_context(self) -> None:
        if not self._is_adopted:
            for kind, handle in {"domain": self._state.fid_domain, "fabric": self._state.fid_fabric}.items():
                if handle.value:
                    abi.close(handle.value, f"the {kind} of {self._state.full_name}")
        self._library.fi_freeinfo(self._state.info)

    def _forget(self) -> None:
        super()._forget()
        while self._state.engines:
            self._state.engines.pop().forget()
