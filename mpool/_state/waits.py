"""Waits: memory whose handle has ended, and which must stay as it is until something else has happened.

`after=`, `set_aside`, and a block that is freed under a holder which has no lease on it, are all waits. Nobody tells us
when one is over, so they are polled, on the program's own threads: by `progress`, before any refusal, and at one of
the next calls that register or allocate. The kernels count those calls down, so that the others stay on the fast path.
"""

import time
from _thread import get_ident
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from btl._spi import items_of
from leakcheck._spi import Opaque, counted, format_size
from mpool._native.cpython import immortal
from mpool._state import operations
from mpool._state.conditions import Condition
from mpool._state.context import Context
from mpool._state.fork import PerProcess
from mpool._state.tables import process_tables

_EAGER_POLLS, _MOST_CALLS_BETWEEN_POLLS = 8, 256
_POLL_SECONDS = 0.001


class Waiter(Protocol):
    def poll(self, is_at_limit: bool) -> int | None:
        """Returns how many things it still waits for, or None if it need not be polled again.

        At a limit, it may wait for the GPU.
        """


due: set[Waiter] = set()


class Poller(Opaque):
    def __init__(self) -> None:
        self._header = process_tables().header
        # By thread, the waiter that it has taken out of `due`. A condition may let other threads run.
        self._polling: dict[int, Waiter | None] = {}
        self._polls_in_vain = 0
        self.ended = 0  # How often a poll has let go of some memory.

    def add(self, waiter: Waiter, calls: int) -> None:
        """Has it polled within this many calls."""
        due.add(waiter)
        self._polls_in_vain = 0
        self._header.calls_until_poll = min(self._header.calls_until_poll or calls, calls)

    def poll(self, is_at_limit: bool = False) -> bool:
        """Returns whether any memory was let go."""
        thread, before, waiting = get_ident(), self.ended, 0
        if not (due or self._polling):
            return False
        is_nested = thread in self._polling or (not is_at_limit and operations.includes_this_thread())
        if is_nested or thread in operations.own_threads:
            self._header.calls_until_poll = 1
            return False
        try:
            self._polling[thread] = None
            for waiter in filter(None, {*due, *self._polling.values()}):
                left: int | None = 1
                try:
                    self._polling[thread] = waiter
                    due.discard(waiter)  # First, so that another thread's `add` is not lost.
                    left = waiter.poll(is_at_limit)
                finally:
                    if left is not None:
                        waiting += left
                        due.add(waiter)
        finally:
            del self._polling[thread]
            # Polls that find nothing become rare, and each call pays for about one condition however many there are.
            self._polls_in_vain = 0 if self.ended != before else self._polls_in_vain + 1
            pause = min(max(self._polls_in_vain - _EAGER_POLLS, 1) ** 2, _MOST_CALLS_BETWEEN_POLLS)
            if waiting and not self._header.calls_until_poll:
                self._header.calls_until_poll = max(pause, waiting)
        return self.ended != before


poller = PerProcess(Poller, lambda _: due.clear())


class Wait(NamedTuple):
    kept: object  # What keeps the memory as it is.
    nbytes: int
    end: Callable[[], object]  # It may be called twice.
    is_over: Condition | None  # None if only `Waits.end` ends it.
    is_for_transfer: bool  # Teardown gives it time, and keeps its memory for ever if that is not enough.


class Waits(Opaque):
    """Those of one heap or one cache."""

    def __init__(self, context: Context, name: str) -> None:
        self._context, self._name, self._poller = context, name, poller()
        self.all: dict[object, Wait] = {}
        self.polled: dict[object, Wait] = {}
        self._has_failed = False
        self._asking: set[int] = set()  # The threads that are in a condition, which may call mpool.

    def add(self, key: object, wait: Wait, waiter: Waiter) -> None:
        self.all[key] = wait
        if wait.is_over:
            self.polled[key] = wait
            self._poller.add(waiter, len(self.polled))

    def end(self, key: object) -> bool:
        """Returns False if there is no such wait."""
        if (wait := self.all.get(key)) is None:
            return False
        wait.end()
        self.polled.pop(key, None)
        self.all.pop(key, None)
        self._poller.ended += 1
        return True

    def _is_over(self, wait: Wait) -> bool:
        try:
            return bool(wait.is_over and wait.is_over())
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                self._context.scope.failure(
                    f"An after= condition on {self._name} failed ({type(error).__name__}: {error}), "
                    "so its memory is not reused"
                )
            return False

    def poll(self, is_at_limit: bool = False) -> int | None:
        if self.polled and not self._context.tables.inherited and (thread := get_ident()) not in self._asking:
            try:
                self._asking.add(thread)
                for key, wait in items_of(self.polled):
                    if self._is_over(wait):
                        self.end(key)
            finally:
                self._asking.discard(thread)
        return len(self.polled) or None

    def for_transfers(self) -> list[Wait]:
        return [wait for wait in list(self.polled.values()) if wait.is_for_transfer]

    def close(self) -> None:
        if unfinished := self.for_transfers():
            immortal([wait.kept for wait in unfinished])
        self.polled.clear()
        self.all.clear()


def await_transfers(context: Context, every: Iterable[Waits], occasion: str) -> None:
    """For teardown, which goes on after `finalize_timeout` whatever is still unfinished."""
    every, timeout = list(every), context.settings.finalize_timeout
    deadline = time.monotonic() + timeout
    while waiting := [
        waits for waits in every if waits.for_transfers() and waits.poll() and waits.for_transfers()
    ]:
        if time.monotonic() > deadline:
            left = [wait for waits in waiting for wait in waits.for_transfers()]
            return context.scope.note(
                f"{counted(len(left), 'transfer')} given as after= ({format_size(sum(wait.nbytes for wait in left))}) "
                f"had not finished within {timeout:g} s {occasion}. Their memory is deregistered, and is not reused."
            )
        time.sleep(_POLL_SECONDS)
