"""`btl.Nixl`: describing our memory to peers, and reaching theirs."""

import errno
import time
from collections.abc import Sequence
from typing import Any

from btl._core.contract import Device, check_component_name
from btl._core.errors import TransportError, UnavailableError, checked_timeout, closed_error
from btl._core.traits import Lock
from btl._transports.common.shipped import SingleDeviceComponent, state_of
from btl._transports.common.transfer import TIMEOUT_SECONDS, Transfer
from btl._transports.nixl.bindings import locked_bindings_of
from btl._transports.nixl.description import Description, Region, as_bytes, decode, encode
from btl._transports.nixl.device import NixlDevice, NixlState, OwnRegion
from btl._transports.nixl.peers import Peers, stale
from btl._transports.nixl.plans import Plan, Recent, descriptors, keepers_of, listed, parts_of, place_of
from btl._transports.nixl.transfer import NixlTransfer, wait_until


class Nixl(SingleDeviceComponent):
    """A transport over a `nixl_agent`, which stays the caller's. From now on, any thread may use that agent.

    In its methods, `memory` is a registration, a pin or a block of this transport's pool, or a list of them. Its
    bytes are their elements in order.
    """

    _device: NixlDevice | None

    def __init__(self, agent: Any, *, name: str = "nixl") -> None:
        self.name = check_component_name(name)
        self._agent, self._bindings = agent, locked_bindings_of(agent)
        self._peers = Peers(agent, self._bindings)
        self._connections: dict[int, bytes] = {}  # By the number of backends, since the caller may add one.
        self._recent = Recent()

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
        """The lock that every call to the agent takes. Among threads, hold it from `load` until you have posted."""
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
        place = place_of(listed(memory), self._open_state())
        inputs = place, len(self._agent.backends)
        description: bytes | None = self._recent.get(inputs)
        if description is None:
            parts = parts_of(place)
            regions = sorted({region for _, _, region in parts}, key=lambda region: region.address)
            index = {region: position for position, region in enumerate(regions)}
            runs = [(address, nbytes, index[region]) for address, nbytes, region in parts]
            with self._bindings.lock:
                described = list(map(self._described, regions))
                description = encode(
                    Description(self._agent.name, self._connection(), regions[0].gpu, described, runs)
                )
            self._recent.keep(inputs, description, description, len(runs))
        return description

    def _try_load(self, description: Description) -> bool:
        if description.agent != self._agent.name:
            return self._peers.load(description)
        # NIXL always has its own agent's regions.
        if description.connection != self._connection():
            raise ValueError(
                f"this description is from another agent named {description.agent!r}, as ours is"
            )
        live = {region.described for region in list(self._open_state().regions.values())}
        if not live.issuperset(description.regions):
            raise stale(description)
        return True

    def _once_loaded(self, description: Description, timeout: float, then: Any = int) -> None:
        """Calls `then` before any other thread can reload. The lock is free while this waits."""

        def attempt() -> bool:
            with self._bindings.lock:
                if is_loaded := self._try_load(description):
                    then()
                return is_loaded

        if not attempt() and not wait_until(attempt, time.monotonic() + timeout):
            raise TransportError(
                f"{description.agent!r} must be reloaded, and the transfers with it did not end within {timeout:g} s",
                status=errno.ETIMEDOUT,
            )

    def load(self, description: bytes, *, timeout: float = TIMEOUT_SECONDS) -> tuple[Any, str]:
        """Returns NIXL's descriptors for a peer's memory, one for each run, and the peer's name.

        They are good until the next reload. `timeout` bounds the wait for transfers that this reload would break.
        """
        self._open_state()
        remote = decode(description)
        self._once_loaded(remote, checked_timeout(timeout))
        return descriptors(self._agent, remote.gpu, remote.runs, 0, 1), remote.agent

    def _start(
        self, is_put: bool, memory: Any, description: bytes, notify: bytes, timeout: float
    ) -> NixlTransfer:
        state, description, timeout = self._open_state(), as_bytes(description), checked_timeout(timeout)
        if not isinstance(notify, bytes):
            raise TypeError(f"notify must be bytes, not {notify!r:.80}")
        keepers = keepers_of(
            memories := listed(memory)
        )  # First, so that nothing goes once it has been found.
        place = place_of(memories, state)
        if (plan := self._recent.get(inputs := (place, description))) is None:
            plan = Plan(self._agent, place, decode(description), state.full_name)
            self._recent.keep(inputs, plan, description, plan.here.descCount())
        what, operation = plan.allowed.get(is_put) or plan.allow(is_put), "WRITE" if is_put else "READ"
        transfer = NixlTransfer(self._agent, what, plan.regions, keepers, timeout)

        def post() -> None:
            state.reap()
            # Another thread may have dropped the memory since it was looked up.
            state.check_registered(plan.regions)
            transfer.prepare(state.running, operation, plan.here, plan.there, plan.remote.agent, notify)
            # So may a collection on this one, before the transfer was listed.
            state.check_registered(plan.regions)
            transfer.post()

        self._once_loaded(plan.remote, timeout, post)
        return transfer

    def start_put(
        self, memory: Any, description: bytes, *, notify: bytes = b"", timeout: float = TIMEOUT_SECONDS
    ) -> Transfer:
        """Starts to copy the memory to a peer's, which has as many bytes. `notify` is sent once they have landed.

        A damaged description or another size is a `ValueError`. Any other failure is a `TransportError`.
        """
        return Transfer(self._start(True, memory, description, notify, timeout))

    def start_get(
        self, memory: Any, description: bytes, *, notify: bytes = b"", timeout: float = TIMEOUT_SECONDS
    ) -> Transfer:
        """Starts to fill the memory from a peer's. The arguments are as for `start_put`."""
        return Transfer(self._start(False, memory, description, notify, timeout))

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
