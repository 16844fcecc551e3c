"""The handle that a program gets for a put or a get, over any transport."""

import time
from collections.abc import Generator
from typing import Any, Protocol

TIMEOUT_SECONDS = 30.0
_EAGER_SECONDS = (
    0.0005  # An event loop cannot sleep for less than a millisecond, and many transfers are shorter.
)
_NAP_SECONDS = 0.001


class Progress(Protocol):
    @property
    def done(self) -> bool: ...
    @property
    def uses_buffer(self) -> bool: ...
    def wait(self) -> None: ...
    def describe(self) -> str: ...


class Transfer:
    """A put or get under way. Its buffer stays registered for as long as it is in use."""

    def __init__(self, state: Progress) -> None:
        self._state = state

    @property
    def done(self) -> bool:
        """Whether it has succeeded or failed, so that `wait` returns or raises at once."""
        return self._state.done

    @property
    def uses_buffer(self) -> bool:
        """After a timeout this can stay true for a while: a slow peer may yet read or write the buffer."""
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
