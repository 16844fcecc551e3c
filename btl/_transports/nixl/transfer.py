"""One put or get through NIXL. No thread follows it, so it is looked at whenever someone asks about it."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Container
from typing import Any

from btl._core.errors import TransportError

_EAGER_SECONDS = (
    0.002  # Over TCP, it is the polls that move the bytes, and the shortest sleep slows a small transfer.
)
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


class NixlTransfer:
    """`keys` are the identities of its local regions' keys. It is in `running` for as long as it uses them."""

    def __init__(
        self, agent: Any, what: str, keys: Container[int], timeout: float, running: dict["NixlTransfer", None]
    ) -> None:
        self._agent, self._what, self._timeout, self._running = agent, what, timeout, running
        self.keys, self.deadline = keys, time.monotonic() + timeout
        self._pid = os.getpid()
        self._handle: Any = None
        self._outcomes: list[TransportError | None] = []  # The first entry counts, and None is success.

    def _failed(self, reason: object) -> TransportError:
        return TransportError(f"{self._what} failed: {reason}. That agent may be gone.", status=errno.EIO)

    def prepare(self, *arguments: Any) -> None:
        """Takes the arguments of `initialize_xfer`. The caller holds the agent's lock until after `post`."""
        try:
            self._handle = self._agent.initialize_xfer(*arguments)
        except Exception as error:
            raise self._failed(error) from None
        self._running[self] = None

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

    @property
    def uses_buffer(self) -> bool:
        """NIXL cannot call back an operation that it has posted, so a timeout does not end this."""
        if self._handle is not None and self._pid == os.getpid():
            with self._agent.agent.lock:
                if self._handle is not None:
                    self._ask(self._agent.check_xfer_state)
        return self._handle is not None

    @property
    def done(self) -> bool:
        if self.uses_buffer and not self._outcomes:
            if self._pid != os.getpid():
                self._outcomes.append(
                    TransportError(f"{self._what} belongs to the parent process", status=errno.ENODEV)
                )
            elif time.monotonic() > self.deadline:
                cause = "That agent may be stopped, or have no progress thread. The bytes may still move."
                self._outcomes.append(
                    TransportError(
                        f"{self._what} did not complete within {self._timeout:g} s. {cause}",
                        status=errno.ETIMEDOUT,
                    )
                )
        return bool(self._outcomes)

    def wait(self) -> None:
        wait_until(lambda: self.done, float("inf"))
        if (failure := self._outcomes[0]) is not None:
            # A copy is raised, since a raised error keeps its caller's frames, and their buffers, alive.
            raise TransportError(str(failure), status=failure.status)

    def describe(self) -> str:
        state = "running" if not self._outcomes else "failed" if self._outcomes[0] else "complete"
        return f"{self._what}, {state}"
