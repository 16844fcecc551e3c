"""One put or get through NIXL. No thread follows it, so it is looked at whenever someone asks about it."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Container
from typing import Any

from btl._core.errors import TransportError
from btl._transports.common.transfer import Progress

# Over TCP, it is the polls that move the bytes, and the shortest sleep slows a small transfer.
_EAGER_SECONDS = 0.002
_MAX_NAP_SECONDS = 0.001


def wait_until(is_over: Callable[[], object], deadline: float) -> bool:
    """NIXL has nothing to sleep on, so this polls, less often as time goes by. It is False after the deadline."""
    started = time.monotonic()
    while not is_over():
        if (now := time.monotonic()) > deadline:
            return False
        if now - started > _EAGER_SECONDS:
            time.sleep(min((now - started) / 16, _MAX_NAP_SECONDS))
    return True


class NixlTransfer(Progress):
    """`keys` are the identities of its local regions' keys, and `keepers` are the objects that own that memory.

    It is in `running`, and keeps those objects, for as long as NIXL uses the memory.
    """

    def __init__(
        self, agent: Any, what: str, keys: Container[int], keepers: list[object], timeout: float
    ) -> None:
        super().__init__(what, timeout)
        self._agent, self.keys, self._keepers = agent, keys, keepers
        self._handle: Any = None

    def _failed(self, reason: object) -> TransportError:
        return self.error(f"failed: {reason}. That agent may be gone.", errno.EIO)

    def prepare(self, running: dict["NixlTransfer", None], *arguments: Any) -> None:
        """Takes the arguments of `initialize_xfer`. The caller holds the agent's lock until after `post`."""
        self._running = running
        try:
            self._handle = self._agent.initialize_xfer(*arguments)
        except Exception as error:
            raise self._failed(error) from None
        running[self] = None

    def post(self) -> None:
        self._ask(self._agent.transfer)

    def _ask(self, call: Callable[[Any], str]) -> None:
        try:
            state = call(self._handle)
        except Exception as error:
            state = str(error)
        if state != "PROC" and self._handle is not None:
            self._outcomes.append(None if state == "DONE" else self._failed(state))
            handle, self._handle = self._handle, None
            self._running.pop(self, None)
            with contextlib.suppress(Exception):
                handle.release()
            self._keepers.clear()

    @property
    def uses_buffer(self) -> bool:
        """NIXL cannot call back an operation that it has posted, so a timeout does not end this."""
        if self._handle is not None and self._pid == os.getpid():
            with self._agent.agent.lock:
                if self._handle is not None:
                    self._ask(self._agent.check_xfer_state)
        return self._handle is not None

    def _look(self) -> None:
        if self.uses_buffer and time.monotonic() > self.deadline:
            cause = "That agent may be stopped, or have no progress thread. The bytes may still move."
            self._outcomes.append(self._late(cause))

    def _await_outcome(self) -> None:
        wait_until(self.is_done, float("inf"))
