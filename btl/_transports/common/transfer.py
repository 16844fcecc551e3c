"""The handle that a program gets for a put or a get, over any transport."""

import errno
import os
import time
from collections.abc import Generator
from typing import Any

from btl._core.errors import TransportError

TIMEOUT_SECONDS = 30.0
# An event loop cannot sleep for less than a millisecond, and many transfers are shorter.
_EAGER_SECONDS = 0.0005
_NAP_SECONDS = 0.001


def words_for(is_put: bool, nbytes: int) -> str:
    """How errors name a transfer. The peer follows."""
    return f"the put of {nbytes} bytes to" if is_put else f"the get of {nbytes} bytes from"


class Progress:
    """A transport's own side of a transfer. `what` describes the transfer in errors."""

    def __init__(self, what: str, timeout: float) -> None:
        self.what, self._timeout, self.deadline = what, timeout, time.monotonic() + timeout
        self._pid = os.getpid()
        # The first entry is the outcome: None for success. Appending is atomic, so any thread may decide it.
        self._outcomes: list[TransportError | None] = []

    @property
    def uses_buffer(self) -> bool:
        raise NotImplementedError

    def _look(self) -> None:
        """Adds an outcome, if there is one by now."""
        raise NotImplementedError

    def _await_outcome(self) -> None:
        raise NotImplementedError

    def error(self, how: str, status: int) -> TransportError:
        return TransportError(f"{self.what} {how}", status=status)

    def _late(self, cause: str) -> TransportError:
        return self.error(f"did not complete within {self._timeout:g} s. {cause}", errno.ETIMEDOUT)

    def is_done(self) -> bool:
        if not self._outcomes and self._pid != os.getpid():
            self._outcomes.append(self.error("belongs to the parent process", errno.ENODEV))
        elif not self._outcomes:
            self._look()
        return bool(self._outcomes)

    def wait(self) -> None:
        if not self._outcomes:
            self._await_outcome()
        if (failure := self._outcomes[0]) is not None:
            # A copy is raised, since a raised error keeps its caller's frames, and their buffers, alive.
            raise type(failure)(str(failure), status=failure.status)

    def describe(self) -> str:
        state = "running" if not self._outcomes else "failed" if self._outcomes[0] else "complete"
        return f"{self.what}, {state}"


class Transfer:
    """A put or get under way, from a `start_put` or `start_get`. Call `wait`, or `await` it under asyncio."""

    def __init__(self, state: Progress) -> None:
        self._state = state

    @property
    def done(self) -> bool:
        """Whether it has succeeded or failed, so that `wait` returns or raises at once."""
        return self._state.is_done()

    @property
    def uses_buffer(self) -> bool:
        """Whether the buffer may still be read or written. After a timeout, this can stay true for a while."""
        return self._state.uses_buffer

    def wait(self) -> None:
        """Returns once the bytes have arrived. Raises `TransportError` on failure, or after the timeout."""
        self._state.wait()

    def __await__(self) -> Generator[Any, None, None]:
        """Like `wait`, but other asyncio tasks run meanwhile. Cancelling the task does not stop the transfer."""
        import asyncio

        eager_until = time.monotonic() + _EAGER_SECONDS
        while not self.done:
            yield from asyncio.sleep(0 if time.monotonic() < eager_until else _NAP_SECONDS).__await__()
        self.wait()

    def __repr__(self) -> str:
        return f"<btl.Transfer: {self._state.describe()}>"
