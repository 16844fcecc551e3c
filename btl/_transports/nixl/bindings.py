"""The one way into an agent's native half, for the caller's own calls as well as ours.

NIXL lets go of the GIL in its calls, and by default takes no lock of its own. But a deregister comes on whichever
thread drops a tensor, at any time. So every method of a `nixl_agent` must take one lock, and they all go through its
attribute `agent`, where this stands in. From here it also sees which peer each transfer is with.
"""

import contextlib
from typing import Any

from btl._core.fork import forget_in_children
from btl._core.interrupts import RLock

_UNKNOWN_HANDLE = "this transfer handle was released, or was made before btl.Nixl wrapped its agent"


def _encoded(name: str | bytes) -> bytes:
    return name.encode() if isinstance(name, str) else name


class LockedBindings:
    def __init__(self, native: Any) -> None:
        self._native = native
        self.lock = RLock()
        self.is_taken = False  # By an open transport. The regions of two would overlap.
        self.known: dict[str, Any] = {}  # What was loaded of each peer, which outlasts any one transport.
        self._peers: dict[int, bytes] = {}  # By the handle of each transfer and each prepared list.
        self._posted: dict[int, None] = {}
        self._held_back: list[int] | None = None
        forget_in_children(self, self._forget)

    def _forget(self) -> None:
        self.lock = RLock()

    def __getattr__(self, name: str) -> Any:
        if not callable(value := getattr(self._native, name)):
            return value

        def locked(self: LockedBindings, *arguments: Any, **keywords: Any) -> Any:
            with self.lock:
                return getattr(self._native, name)(*arguments, **keywords)

        setattr(LockedBindings, name, locked)  # Coming here each time would cost more than many of the calls.
        return getattr(self, name)

    def createXferReq(
        self, operation: Any, local: Any, remote: Any, peer: Any, *rest: Any, **keywords: Any
    ) -> Any:
        with self.lock:
            name = _encoded(peer)
            handle = self._native.createXferReq(operation, local, remote, peer, *rest, **keywords)
            self._peers[handle] = name
            return handle

    def prepXferDlist(self, peer: Any, *rest: Any, **keywords: Any) -> Any:
        with self.lock:
            handle = self._native.prepXferDlist(peer, *rest, **keywords)
            self._peers[handle] = _encoded(peer)
            return handle

    def makeXferReq(
        self, operation: Any, local: int, indices: Any, remote: int, *rest: Any, **keywords: Any
    ) -> Any:
        with self.lock:
            handle = self._native.makeXferReq(operation, local, indices, remote, *rest, **keywords)
            self._peers[handle] = self._peers.get(remote, b"")
            return handle

    # A collection or a signal handler can drop a tensor on the way to these two, on this very thread. The deregister
    # then ends the transfer and releases its handle. So the handle is checked last, with no call before NIXL's own.

    def postXferReq(self, handle: int, notification: Any = b"") -> Any:
        with self.lock:
            post = self._native.postXferReq
            if handle not in self._peers:
                raise ValueError(_UNKNOWN_HANDLE)
            self._posted[handle] = None
            return post(handle, notification)

    def getXferStatus(self, handle: int) -> Any:
        with self.lock:
            ask = self._native.getXferStatus
            if handle not in self._peers:
                raise ValueError(_UNKNOWN_HANDLE)
            return ask(handle)

    def releaseXferReq(self, handle: int) -> Any:
        with self.lock:
            if self._held_back is not None:
                return self._held_back.append(handle)
            self._posted.pop(handle, None)
            self._peers.pop(handle, None)
            return self._native.releaseXferReq(handle)

    def releasedDlistH(self, handle: int) -> Any:
        with self.lock:
            self._peers.pop(handle, None)
            return self._native.releasedDlistH(handle)

    def _is_running(self, handle: int) -> bool:
        with contextlib.suppress(Exception):  # NIXL keeps the failure in the handle, for its owner to find.
            return bool(self._native.getXferStatus(handle).name == "NIXL_IN_PROG")
        return False

    def count_transfers_with(self, peer: str) -> int:
        """How many are in flight. Asking also moves them along, so the thread that started them need not."""
        with self.lock:
            # The garbage collector may release a handle in the middle of this, and NIXL would read freed memory.
            outer, self._held_back = self._held_back, []
            try:
                handles = [each for each in list(self._posted) if self._peers[each] == peer.encode()]
                return sum(map(self._is_running, handles))
            finally:
                released, self._held_back = self._held_back, outer
                for handle in released:
                    self.releaseXferReq(handle)


def locked_bindings_of(agent: Any) -> LockedBindings:
    if not (hasattr(agent, "get_partial_agent_metadata") and hasattr(agent, "agent")):
        raise TypeError(f"Nixl needs a nixl_agent, not {agent!r:.80}")
    bindings = agent.agent
    if not isinstance(bindings, LockedBindings):
        bindings = agent.agent = LockedBindings(bindings)
    return bindings
