"""Registering with an agent."""

import contextlib
import errno
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from btl._core.device_state import DeviceState
from btl._core.errors import RefusedError, TransportError
from btl._core.regions import Request, check_range, split_memory
from btl._transports.common.shipped import ShippedDevice
from btl._transports.nixl.bindings import LockedBindings
from btl._transports.nixl.description import Region, nixl_memory
from btl._transports.nixl.transfer import NixlTransfer, wait_until

_serials: Iterator[int] = count(1)


@dataclass(slots=True, eq=False)
class OwnRegion:
    key: Any  # NIXL's list of this one range.
    serial: int
    address: int
    nbytes: int
    access: int
    gpu: int | None
    described: Region | None = None


class NixlState(DeviceState):
    def __init__(self, full_name: str) -> None:
        super().__init__(full_name)
        self.regions: dict[int, OwnRegion] = {}  # By the identity of the key.
        self.running: OrderedDict[NixlTransfer, None] = OrderedDict()

    def region_of(self, key: Any) -> OwnRegion:
        if (region := self.regions.get(id(key))) is None:
            raise ValueError(f"this memory is not registered with {self.full_name}")
        return region

    def check_registered(self, keys: dict[int, OwnRegion]) -> None:
        if not keys.keys() <= self.regions.keys():
            raise ValueError(f"this memory is no longer registered with {self.full_name}")

    def reap(self) -> None:
        """Frees the handles of some transfers that nobody waited for. The caller holds the agent's lock."""
        while first := next(iter(self.running), None):
            if first.uses_buffer:  # It may never end, so it must not hide those behind it.
                with contextlib.suppress(KeyError):  # A deregister on this thread may just have ended it.
                    self.running.move_to_end(first)
                return
            self.running.pop(first, None)


class NixlDevice(ShippedDevice[NixlState]):
    by_address = True
    threading = "serialized"

    def __init__(self, agent: Any, bindings: LockedBindings, full_name: str) -> None:
        self._agent, self.lock = agent, bindings.lock
        takes_gpus = any("VRAM_SEG" in kinds for kinds in agent.backend_mems.values())
        self.memory = ("host", "cuda") if takes_gpus else ("host",)
        self._bindings = bindings
        super().__init__(NixlState(full_name))

    def register(self, request: Request) -> Any:
        self._state.check_open()
        check_range(request.address, request.nbytes)
        kind, number = split_memory(request.memory)
        gpu = None if kind == "host" else number
        key = self._agent.get_reg_descs([(request.address, request.nbytes, number, "")], nixl_memory(gpu)[0])
        try:
            self._agent.register_memory(key)
            self._state.regions[id(key)] = OwnRegion(
                key, next(_serials), *request[:2], int(request.access), gpu
            )
        except Exception as error:
            raise RefusedError(
                f"NIXL refused this {request.memory} memory: {error}", status=errno.EIO
            ) from None
        except BaseException:
            self._state.regions.pop(id(key), None)
            with contextlib.suppress(Exception):
                self._agent.deregister_memory(key)
            raise
        return key

    def deregister(self, key: Any) -> None:
        """The memory may be freed next, so our transfers that use it end first. No other thread is needed for that."""
        self._state.check_open()
        self._state.region_of(key)
        for transfer in [each for each in list(self._state.running) if id(key) in each.keys]:
            if not wait_until(lambda: not transfer.uses_buffer, transfer.deadline):  # noqa: B023
                raise TransportError(f"it is still in use: {transfer.describe()}", status=errno.EAGAIN)
        try:
            self._agent.deregister_memory(key)
        except Exception as error:
            raise TransportError(
                f"{self._state.full_name} cannot deregister: {error}", status=errno.EIO
            ) from None
        del self._state.regions[id(key)]

    def _resume_deregister(self, key: Any) -> None:
        if id(key) in self._state.regions:
            try:
                self.deregister(key)
            except TransportError as error:
                if error.status != errno.EIO:  # That is NIXL's answer if the first call got through.
                    raise
                del self._state.regions[id(key)]

    def close(self) -> None:
        if not self._state.is_closed:
            self._state.is_closed, self._bindings.is_taken = True, False

    def _forget(self) -> None:
        self._state.is_closed = True
