"""`btl.Nixl`: describing our memory to peers, and reaching theirs."""

import errno
import time
from collections.abc import Sequence
from typing import Any

from btl._core.contract import Device, check_component_name
from btl._core.errors import TransportError, UnavailableError, checked_timeout, closed_error
from btl._core.regions import Access
from btl._core.traits import Lock
from btl._transports.common.runs import in_segments, paired, runs_of, segments_of
from btl._transports.common.shipped import SingleDeviceComponent, state_of
from btl._transports.common.transfer import TIMEOUT_SECONDS, Transfer
from btl._transports.nixl.bindings import locked_bindings_of
from btl._transports.nixl.description import Description, Region, decode, encode, nixl_memory
from btl._transports.nixl.device import NixlDevice, NixlState, OwnRegion
from btl._transports.nixl.peers import Peers, stale
from btl._transports.nixl.transfer import NixlTransfer, wait_until

_LOCAL_WRITE = int(Access.LOCAL_WRITE)
_Part = tuple[int, int, OwnRegion]  # An address, a size, and the region that they lie in.


class Nixl(SingleDeviceComponent):
    """A transport over a `nixl_agent`, which stays the caller's. From now on, any thread may use that agent.

    `memory` below is a registration, a pin or a block of this transport's pool, or a list of them. Its bytes are their
    elements in order.
    """

    _device: NixlDevice | None

    def __init__(self, agent: Any, *, name: str = "nixl") -> None:
        self.name = check_component_name(name)
        self._agent, self._bindings = agent, locked_bindings_of(agent)
        self._peers = Peers(agent, self._bindings)
        self._connections: dict[int, bytes] = {}  # By the number of backends, since the caller may add one.

    def open(self) -> Sequence[Device]:
        with self._bindings.lock:
            if self._device is None or state_of(self._device).is_closed:
                if self._bindings.is_taken:
                    raise UnavailableError(f"another btl.Nixl is open on the agent {self._agent.name!r}")
                self._device = NixlDevice(self._agent, self._bindings, f"{self.name}:0")
                self._bindings.is_taken = True
            return [self._device]

    @property
    def lock(self) -> Lock:
        """Every call to the agent takes it. Hold it from `load` until your transfer is posted, if threads share it."""
        return self._bindings.lock

    @property
    def loads(self) -> int:
        """How many regions of peers have been loaded."""
        return self._peers.loads

    @property
    def reloads(self) -> int:
        """How often a peer has been removed and loaded anew."""
        return self._peers.reloads

    def _open_state(self) -> NixlState:
        if self._device is None or state_of(self._device).is_closed:
            raise closed_error(f"{self.name}:0")
        return state_of(self._device)

    def _parts(self, memory: Any, *, is_target: bool = False) -> list[_Part]:
        state = self._open_state()
        parts = [
            (address, nbytes, state.region_of(segment.key))
            for each in (memory if isinstance(memory, list | tuple) else [memory])
            for segments in [segments_of(each, state.full_name)]
            for address, nbytes, segment in in_segments(runs_of(each, is_target=is_target)[1], segments)
        ]
        if len({region.gpu for *_, region in parts}) != 1:
            raise ValueError("give at least one registration or block, all in host memory or all on one GPU")
        return parts

    def _connection(self) -> bytes:
        if (backends := len(self._agent.backends)) not in self._connections:
            nothing = self._agent.get_reg_descs([(0, 0, 0, "")], "DRAM")
            nothing.clear()
            self._connections[backends] = self._agent.get_partial_agent_metadata(nothing, True)
        return self._connections[backends]

    def _described(self, region: OwnRegion) -> Region:
        if region.described is None:
            self._open_state().region_of(region.key)
            metadata = self._agent.get_partial_agent_metadata(region.key)
            region.described = Region(region.serial, region.address, region.nbytes, region.access, metadata)
        return region.described

    def describe(self, memory: Any) -> bytes:
        """Returns what a peer needs to reach the memory. Keep that registered until the peer is done."""
        parts = self._parts(memory)
        regions = sorted({region for *_, region in parts}, key=lambda region: region.address)
        index = {region: position for position, region in enumerate(regions)}
        runs = [(address, nbytes, index[region]) for address, nbytes, region in parts]
        with self._bindings.lock:
            described = list(map(self._described, regions))
            return encode(Description(self._agent.name, self._connection(), regions[0].gpu, described, runs))

    def _try_load(self, description: Description) -> bool:
        if description.agent != self._agent.name:
            return self._peers.load(description)
        # NIXL always has its own agent's regions.
        if description.connection != self._connection():
            raise ValueError(
                f"this description is from another agent named {description.agent!r}, as ours is"
            )
        live = {region.serial for region in list(self._open_state().regions.values())}
        if not live.issuperset(region.serial for region in description.regions):
            raise stale(description)
        return True

    def _once_loaded(self, description: Description, timeout: float, then: Any = int) -> None:
        """Calls `then` before any other thread can reload. The lock is free while this waits."""

        def attempt() -> bool:
            with self._bindings.lock:
                if is_loaded := self._try_load(description):
                    then()
                return is_loaded

        if not wait_until(attempt, time.monotonic() + timeout):
            raise TransportError(
                f"{description.agent!r} must be reloaded, and the transfers with it did not end within {timeout:g} s",
                status=errno.ETIMEDOUT,
            )

    def _descriptors(self, gpu: int | None, runs: list[tuple[int, int]]) -> Any:
        kind, number = nixl_memory(gpu)
        return self._agent.get_xfer_descs([(address, nbytes, number) for address, nbytes in runs], kind)

    def load(self, description: bytes, *, timeout: float = TIMEOUT_SECONDS) -> tuple[Any, str]:
        """Returns NIXL's descriptors for a peer's memory, one for each run, and the peer's name.

        They are good until the next reload. `timeout` bounds the wait for transfers that this reload would break.
        """
        remote = decode(description)
        self._once_loaded(remote, checked_timeout(timeout))
        return self._descriptors(remote.gpu, [run[:2] for run in remote.runs]), remote.agent

    def _start(
        self, is_put: bool, memory: Any, description: bytes, notify: bytes, timeout: float
    ) -> Transfer:
        state, remote, timeout = self._open_state(), decode(description), checked_timeout(timeout)
        if not isinstance(notify, bytes):
            raise TypeError(f"notify must be bytes, not {notify!r:.80}")
        parts = self._parts(memory, is_target=not is_put)
        regions = {region for *_, region in parts}
        if (nbytes := sum(part[1] for part in parts)) != (theirs := sum(run[1] for run in remote.runs)):
            raise ValueError(f"this memory has {nbytes} bytes of elements, and the peer's has {theirs}")
        # NIXL checks no access, and writing to read-only pages would crash the process that has them.
        needed = Access.REMOTE_WRITE if is_put else Access.REMOTE_READ
        if not all(region.access & needed.value for region in remote.regions):
            raise TransportError(
                f"the peer's memory was not registered for {needed.name}", status=errno.EACCES
            )
        if not (is_put or all(region.access & _LOCAL_WRITE for region in regions)):
            raise TransportError("the target was not registered for LOCAL_WRITE", status=errno.EACCES)
        pieces = list(paired(parts, remote.runs))
        here = self._descriptors(parts[0][2].gpu, [(piece[0], piece[-1]) for piece in pieces])
        there = self._descriptors(remote.gpu, [(piece[2], piece[-1]) for piece in pieces])
        action = f"put of {nbytes} bytes to" if is_put else f"get of {nbytes} bytes from"
        what = f"the {action} {remote.agent!r} on {state.full_name}"
        transfer = NixlTransfer(self._agent, what, {id(each.key) for each in regions}, timeout, state.running)

        def post() -> None:
            # This frees the handles of transfers that nobody waited for.
            while (oldest := next(iter(state.running), None)) and not oldest.uses_buffer:
                state.running.pop(oldest, None)
            for region in regions:  # Another thread may have dropped the memory since it was looked up.
                state.region_of(region.key)
            transfer.post("WRITE" if is_put else "READ", here, there, remote.agent, notify)

        self._once_loaded(remote, timeout, post)
        return Transfer(transfer)

    def start_put(
        self, memory: Any, description: bytes, *, notify: bytes = b"", timeout: float = TIMEOUT_SECONDS
    ) -> Transfer:
        """Starts to copy the memory to a peer's, which has as many bytes. `notify` is sent once they have landed."""
        return self._start(True, memory, description, notify, timeout)

    def start_get(
        self, memory: Any, description: bytes, *, notify: bytes = b"", timeout: float = TIMEOUT_SECONDS
    ) -> Transfer:
        """Starts to fill the memory from a peer's."""
        return self._start(False, memory, description, notify, timeout)

    def put(
        self, memory: Any, description: bytes, *, notify: bytes = b"", timeout: float = TIMEOUT_SECONDS
    ) -> None:
        """Like `start_put`, but returns once the bytes have landed."""
        self._start(True, memory, description, notify, timeout).wait()

    def get(
        self, memory: Any, description: bytes, *, notify: bytes = b"", timeout: float = TIMEOUT_SECONDS
    ) -> None:
        """Like `start_get`, but returns once the bytes have arrived."""
        self._start(False, memory, description, notify, timeout).wait()
