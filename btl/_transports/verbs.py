"""The verbs transport: one device for each RDMA adapter, each with a protection domain."""

import ctypes
import errno
import mmap
import os
from collections.abc import Iterator
from ctypes import POINTER, c_char, c_char_p, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, Self

from btl._core.bits import PAGE, align_down, translate_flags
from btl._core.descriptor import Descriptor
from btl._core.errors import (
    TransportError,
    UnavailableError,
    describe_errno,
    describe_memlock_limit,
    from_errno,
)
from btl._core.interrupts import call_into
from btl._core.regions import Access, Key, Request
from btl._transports.common.fabric import FabricComponent, FabricDevice, FabricState, pointer_value
from btl._transports.common.system_library import SystemLibrary
from btl._transports.common.verbs_fork import make_fork_safe

IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_ATOMIC = 1, 2, 4, 8
IBV_PORT_ACTIVE = 4
IBV_ATOMIC_NONE = 0

_SYSFS = "/sys/class/infiniband_verbs"
# Verbs refuses remote writes and atomics unless local writes are allowed too.
_ACCESS = {
    Access.LOCAL_WRITE: IBV_ACCESS_LOCAL_WRITE,
    Access.REMOTE_READ: IBV_ACCESS_REMOTE_READ,
    Access.REMOTE_WRITE: IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE,
    Access.REMOTE_ATOMIC: IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_LOCAL_WRITE,
}


# The structures have their C names. A field that starts with an underscore stands for several that are not used.
class ibv_context(ctypes.Structure):
    _fields_ = (("device", c_void_p), ("ops", c_void_p * 32), ("cmd_fd", c_int), ("async_fd", c_int))


class ibv_pd(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("handle", c_uint32))


class ibv_mr(ctypes.Structure):
    _fields_ = (
        ("_owners_and_range", c_void_p * 4),
        ("handle", c_uint32),
        ("lkey", c_uint32),
        ("rkey", c_uint32),
    )


class ibv_device_attr(ctypes.Structure):
    _fields_ = (
        ("_identity", c_char * 80),
        ("max_mr_size", c_uint64),
        ("page_size_cap", c_uint64),
        ("_vendor_and_queues", c_int * 10),
        ("max_mr", c_int),
        ("_domains_and_reads", c_int * 6),
        ("atomic_cap", c_int),
        ("_other_caps", c_int * 14),
        ("max_pkeys", c_uint16),
        ("local_ca_ack_delay", c_uint8),
        ("phys_port_cnt", c_uint8),
    )


class ibv_port_attr(ctypes.Structure):
    _fields_ = (("state", c_int), ("_link", c_int * 4), ("max_msg_sz", c_uint32), ("_rest", c_char * 28))


LIBRARY = SystemLibrary(
    "libibverbs.so.1",
    package="libibverbs1 and ibverbs-providers",
    variable="BTL_VERBS_LIBRARY",
    prototypes={
        "ibv_get_device_list": (POINTER(c_void_p), POINTER(c_int)),
        "ibv_free_device_list": (None, POINTER(c_void_p)),
        "ibv_get_device_name": (c_char_p, c_void_p),
        "ibv_open_device": (c_void_p, c_void_p),
        "ibv_close_device": (c_int, c_void_p),
        "ibv_query_device": (c_int, c_void_p, POINTER(ibv_device_attr)),
        "ibv_query_port": (c_int, c_void_p, c_uint8, POINTER(ibv_port_attr)),
        "ibv_alloc_pd": (c_void_p, c_void_p),
        "ibv_dealloc_pd": (c_int, c_void_p),
        "ibv_reg_mr": (c_void_p, c_void_p, c_void_p, c_size_t, c_int),
        "ibv_dereg_mr": (c_int, c_void_p),
    },
)


class VerbsDevice(FabricDevice[FabricState]):
    """A key is (lkey, rkey, ibv_mr *). Peers address a region by its virtual addresses."""

    threading = "concurrent"
    capabilities: tuple[str, ...] = ("rma", "network", "revocation")
    addressing = "virtual"
    modes = ("local_key", "provider_key", "mapped")

    def __init__(self, transport: str, adapter: int, adopted_pd: int = 0) -> None:
        self._verbs = LIBRARY.load()
        self._is_adopted = bool(adopted_pd)
        # Each handle is in a list, which is where `call_into` keeps it safe from Ctrl-C.
        self._pd: list[int] = [adopted_pd] if adopted_pd else []
        self._context: list[int] = [ibv_pd.from_address(adopted_pd).context] if adopted_pd else []
        self._commands, self._events = Descriptor(), Descriptor()  # Those of a context that we opened.
        name = self._verbs.ibv_get_device_name(adapter).decode(errors="replace")
        super().__init__(FabricState(transport, name))
        try:
            if not self._is_adopted:
                self._state.open_witness()
                context = ibv_context.from_address(self._open(self._context, "ibv_open_device", adapter))
                self._events, self._commands = Descriptor(context.async_fd), Descriptor(context.cmd_fd)
                self._open(self._pd, "ibv_alloc_pd", self.context)
            self._read_traits()
            self._drop_refused_access()
        except BaseException:
            self.close()
            raise

    @property
    def context(self) -> int:
        """The `ibv_context *`. Destroy what you create on it before the transport is unloaded."""
        self._state.check_open()
        return self._context[0]

    @property
    def pd(self) -> int:
        """The `ibv_pd *` that the keys belong to, for your own queue pairs."""
        self._state.check_open()
        return self._pd[0]

    def _unavailable(self, function: str, number: int) -> UnavailableError:
        return UnavailableError(
            f"{self._state.full_name}: {function} failed: {describe_errno(number)}. Check that this user may open "
            "/dev/infiniband/uverbs*.",
            status=number,
        )

    def _open(self, handle: list[int], function: str, argument: int) -> int:
        if not call_into(handle, getattr(self._verbs, function), argument):
            raise self._unavailable(function, ctypes.get_errno())
        return handle[0]

    def _read_traits(self) -> None:
        adapter = ibv_device_attr()
        if failure := self._verbs.ibv_query_device(self.context, adapter):
            raise self._unavailable("ibv_query_device", failure)
        ports = {number: ibv_port_attr() for number in range(1, adapter.phys_port_cnt + 1)}
        for number, port in ports.items():
            if failure := self._verbs.ibv_query_port(self.context, number, port):
                raise self._unavailable("ibv_query_port", failure)
        self.active_ports = sum(port.state == IBV_PORT_ACTIVE for port in ports.values())
        self.max_transfer_bytes = min((port.max_msg_sz for port in ports.values()), default=0) or None
        self.max_regions = adapter.max_mr if adapter.max_mr > 0 else None
        if PAGE <= adapter.max_mr_size < (1 << 63):  # A larger value means that there is no cap.
            self.max_region_bytes = align_down(adapter.max_mr_size, PAGE)
        if adapter.atomic_cap == IBV_ATOMIC_NONE:
            self.access = Access.ALL & ~Access.REMOTE_ATOMIC

    def _drop_refused_access(self) -> None:
        """Try each kind of remote access on one page. Some EFA adapters lack one, and no attribute says so."""
        with mmap.mmap(-1, PAGE, flags=mmap.MAP_PRIVATE) as page:
            address = ctypes.addressof(c_char.from_buffer(page))
            for access in self.access & ~Access.LOCAL_WRITE:
                try:
                    self.deregister(self.register(Request(address, PAGE, access)))
                except TransportError as error:
                    if error.status == errno.EOPNOTSUPP:
                        self.access &= ~access
        if self.access == Access.LOCAL_WRITE:
            self.capabilities = ("network",)

    def _register(self, request: Request) -> Key:
        flags = translate_flags(request.access, _ACCESS)
        made: list[int | None] = []
        try:
            region = call_into(made, self._verbs.ibv_reg_mr, self.pd, request.address, request.nbytes, flags)
            if region:
                keys = ibv_mr.from_address(region)
                return Key(keys.lkey, keys.rkey, region)
        except BaseException:
            if any(made):
                self._verbs.ibv_dereg_mr(made[0])
            raise
        number = ctypes.get_errno()
        advice = {
            errno.ENOMEM: f"{describe_memlock_limit()}; raise it with `ulimit -l`.",
            errno.EFAULT: "The range must be mapped, and writable unless only reads are asked for.",
        }
        raise from_errno(self._cannot_register(request), number, advice.get(number, ""))

    def _deregister(self, key: Key) -> None:
        if failure := self._verbs.ibv_dereg_mr(key.handle):
            raise from_errno(f"{self._state.full_name} cannot deregister {key}", failure)

    def _close_context(self) -> None:
        if self._is_adopted:
            return
        if any(self._pd) and (failure := self._verbs.ibv_dealloc_pd(self._pd[0])):
            advice = "Destroy your queue pairs on it first." if failure == errno.EBUSY else ""
            raise from_errno(f"{self._state.full_name} cannot free its protection domain", failure, advice)
        if any(self._context) and self._verbs.ibv_close_device(self._context[0]):
            raise from_errno(f"{self._state.full_name} cannot close", ctypes.get_errno())

    def _forget(self) -> None:
        # While a child has these open, the kernel keeps the regions of a parent that was killed.
        if not self._state.is_closed:
            self._commands.close()
            self._events.close()
        super()._forget()


class Verbs(FabricComponent):
    """The libibverbs transport, with a device for each RDMA adapter. One with no active port is orphaned."""

    def __init__(self, *, name: str = "verbs") -> None:
        super().__init__(name)
        self._adopted_pd = 0

    @classmethod
    def adopt(cls, pd: Any, *, name: str = "verbs") -> Self:
        """Registers with the caller's `ibv_pd *`, which must outlive the runtime and is never freed."""
        component = cls(name=name)
        component._adopted_pd = pointer_value(pd, "ibv_pd *")
        return component

    def probe(self) -> None:
        adapters = os.listdir(_SYSFS) if os.path.isdir(_SYSFS) else []
        if not self._adopted_pd and not any(entry.startswith("uverbs") for entry in adapters):
            raise UnavailableError(
                f"there is no RDMA adapter in {_SYSFS}. Load its driver and ib_uverbs, or make a software one "
                "with `rdma link add NAME type rxe netdev LINK`.",
                status=errno.ENODEV,
            )
        LIBRARY.locate()

    def _open_devices(self) -> Iterator[FabricDevice[FabricState]]:
        self.probe()
        make_fork_safe(self.name, LIBRARY.load())
        if self._adopted_pd:
            context = ibv_context.from_address(ibv_pd.from_address(self._adopted_pd).context)
            yield VerbsDevice(self.name, context.device, self._adopted_pd)
            return
        verbs, count, problems = LIBRARY.load(), c_int(), []
        adapters = verbs.ibv_get_device_list(count)
        try:
            for index in range(count.value):
                try:
                    yield VerbsDevice(self.name, adapters[index])
                except UnavailableError as error:
                    problems.append(str(error))  # A container often sees more adapters than it may open.
        finally:
            if adapters:
                verbs.ibv_free_device_list(adapters)
        if len(problems) == count.value:
            raise UnavailableError(
                " ".join(problems)
                or "libibverbs can drive none of the adapters. Install ibverbs-providers, and check that "
                "/dev/infiniband exists.",
                status=errno.ENODEV,
            )
