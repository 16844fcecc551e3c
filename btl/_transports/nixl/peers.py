"""Our agent's copy of other agents' keys.

NIXL can add regions to its copy of an agent, but it can neither replace nor remove one. It would go on using the old
key, or refuse the new one and drop the whole agent. So the agent is removed and loaded anew, which is a reload. That
also closes the connection, and would fail every transfer that is in flight with it.
"""

import contextlib
import errno
from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Any

from btl._core.errors import TransportError
from btl._transports.nixl.bindings import LockedBindings
from btl._transports.nixl.description import Description, Region, check_connection, check_region

_START, _END = attrgetter("address"), attrgetter("end")
_FEW_PEERS = 64


class _Peer:
    def __init__(self, connection: bytes) -> None:
        self.connection = connection
        # By GPU, the newest region that was described at each address, in order. It outlasts reloads, so that a
        # description which arrives late is still known to be old.
        self.newest: dict[int | None, list[Region]] = {}
        self.loaded: set[Region] = set()
        self.must_reload = True  # NIXL may have a copy that the caller loaded, or one of an earlier process.

    def _overlapping(self, gpu: int | None, region: Region) -> slice:
        known = self.newest.setdefault(gpu, [])
        return slice(
            bisect_right(known, region.address, key=_END), bisect_left(known, region.end, key=_START)
        )

    def learn(self, description: Description, region: Region) -> None:
        place, known = self._overlapping(description.gpu, region), self.newest[description.gpu]
        if known[place] == [region]:
            return
        if any(other.serial >= region.serial for other in known[place]):
            raise stale(description)
        self.must_reload |= not self.loaded.isdisjoint(known[place])
        # What is left of a replaced region stays, with no key, since it shows that still older ones have gone.
        pieces = [region]
        for old in known[place]:
            if old.address < region.address:
                pieces.insert(0, Region(old.serial, old.address, region.address - old.address, 0, b""))
            if old.end > region.end:
                pieces.append(Region(old.serial, region.end, old.end - region.end, 0, b""))
        known[place] = pieces


def stale(description: Description) -> TransportError:
    return TransportError(
        f"this description is out of date: {description.agent!r} has freed or deregistered its memory. "
        "Ask for a new one.",
        status=errno.ESTALE,
    )


class Peers:
    """Its callers hold the agent's lock."""

    def __init__(self, agent: Any, bindings: LockedBindings) -> None:
        self._agent, self._bindings = agent, bindings
        self._peers: dict[str, _Peer] = bindings.known
        self._sweep_at = _FEW_PEERS
        self.loads = self.reloads = 0
        self._nothing = agent.get_xfer_descs([(0, 0, 0)], "DRAM")  # Otherwise each check makes such a list.
        self._nothing.clear()

    def _sweep(self) -> None:
        """Forgets the peers that the agent no longer has, or a server would grow with each client that it ever had."""
        for name, peer in list(self._peers.items()):
            if not self._agent.check_remote_metadata(name):
                if peer.must_reload:
                    self._remove(name)
                del self._peers[name]
        self._sweep_at = _FEW_PEERS + 2 * len(self._peers)

    def _remove(self, name: str) -> None:
        """After a load that failed, NIXL keeps the connection but denies having the agent. So this may find nothing."""
        with contextlib.suppress(Exception):
            self._agent.remove_remote_agent(name)

    def load(self, description: Description) -> bool:
        """Returns False if it must be asked again, once the transfers with that agent have ended."""
        name = description.agent
        peer = earlier = self._peers.get(name)
        if peer is None or peer.connection != description.connection:
            check_connection(description)
            peer = _Peer(description.connection)
        unloaded = [region for region in description.regions if region not in peer.loaded]
        for region in unloaded:
            check_region(description, region)
        if earlier is None and len(self._peers) >= self._sweep_at:
            self._sweep()
        self._peers[name] = peer
        # While a reload is due, a region that is loaded may be one that was replaced.
        for region in description.regions if peer.must_reload else unloaded:
            peer.learn(description, region)
        # NIXL drops an agent by itself when its connection fails, and the caller may remove one too.
        is_there = self._agent.check_remote_metadata(name, self._nothing)
        if peer.must_reload or not is_there:
            if is_there and self._bindings.count_transfers_with(name):
                return False
            self.reloads += is_there
            peer.must_reload = True
            peer.loaded.clear()
            if is_there or earlier:
                self._remove(name)
            self._add(name, peer, peer.connection)
            unloaded = description.regions
        for region in unloaded:
            self._add(name, peer, region.metadata)
            peer.loaded.add(region)
            peer.must_reload = False
            self.loads += 1
        return True

    def _add(self, name: str, peer: _Peer, metadata: bytes) -> None:
        peer.must_reload = True  # If this fails or is interrupted, nobody knows what NIXL has.
        try:
            self._agent.add_remote_agent(metadata)
        except Exception as error:
            raise TransportError(
                f"NIXL cannot load the description from {name!r}: {error}. That agent may be gone or out of reach.",
                status=errno.EHOSTUNREACH,
            ) from None
