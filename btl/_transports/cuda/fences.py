"""Fences: learning that the GPU work which was queued before some moment has finished, on every stream of every GPU.

A copy from pinned memory returns before the GPU has read a byte, and nobody tells us of it. So such memory is reused or
unpinned only behind a fence, which is one event for the whole of each context.

Recording that event spoils any graph that a stream of the context is capturing, and the driver has no call that says
whether one is. `_is_capturing` asks about the streams that we can name.
"""

import _thread
import contextlib
import sys
import time
from ctypes import byref, c_int, c_void_p
from typing import Any

from btl._core.contract import Device
from btl._core.snapshots import items_of
from btl._transports.common.cuda_driver import CAPTURE_ERRORS, NOT_READY, Driver, missing
from btl._transports.cuda.contexts import Contexts

_LEGACY_STREAM = 1
_EVENT_FLAGS = 0x1 | 0x2  # A wait sleeps, and no time is taken.
# An idle GPU needs some microseconds to pass an event, which is less than it takes to start a thread.
_SPIN_SECONDS = 0.0002
_SLICE_SECONDS = 0.05  # A signal that another thread received does not wake this one.


class Fence:
    def __init__(self, fences: "Fences", events: dict[int, int]) -> None:
        """`events` has one for each context. It is 0 where there is none, and only a wait can then tell."""
        self._fences, self._events = fences, events

    def is_passed(self) -> bool:
        for context, event in items_of(self._events):
            if self._fences.is_closed or (event and self._fences.is_complete(event)):
                self._pass(context)
        return not self._events

    def _pass(self, context: int) -> None:
        if event := self._events.pop(context, 0):
            self._fences.spare_events.setdefault(context, []).append(event)

    def _block(self, finished: _thread.LockType) -> None:
        driver = self._fences.driver
        try:
            for context, event in items_of(self._events):
                call = (driver.cuEventSynchronize, event) if event else (driver.cuCtxSynchronize,)
                if self._fences.call_while_open(context, *call) not in CAPTURE_ERRORS:
                    self._pass(context)
        finally:
            finished.release()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it was passed. The driver's waits have no limit and ignore signals, so a thread makes them."""
        started = time.monotonic()
        while not self.is_passed() and time.monotonic() - started < _SPIN_SECONDS:
            pass
        if not self._events:
            return True
        (finished := _thread.allocate_lock()).acquire()
        try:
            _thread.start_new_thread(self._block, (finished,))
        except RuntimeError:  # At exit, where teardown has a limit of its own on this thread.
            self._block(finished)
        deadline = started + (float("inf") if timeout is None else timeout)
        while not finished.acquire(timeout=min(max(deadline - time.monotonic(), 0), _SLICE_SECONDS)):
            if time.monotonic() >= deadline:
                break
        return not self._events


class Fences:
    """They use only the contexts that exist, so they also serve memory that the program has pinned itself."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.contexts = driver, Contexts(driver)
        # If they cannot be polled, only a wait tells that one was passed.
        self.can_be_polled = self._has_events = driver.cuCtxRecordEvent is not missing
        self._calls: set[object] = set()  # One for each call that may be using an event.
        self.is_closed = False
        self.spare_events: dict[int, list[int]] = {}  # By context.
        self._all_events: list[tuple[int, c_void_p]] = []
        self._torch_streams: set[int] = set()  # Those that were seen capturing, so that every thread can ask.

    def call_while_open(self, context: int, function: Any, *arguments: object) -> int:
        token = object()
        try:
            self._calls.add(token)
            return 0 if self.is_closed else int(self.driver.call(context, [], function, *arguments))
        finally:
            self._calls.discard(token)

    def is_complete(self, event: int) -> bool:
        """Any other error means that the context has failed or ended, so its work will never run."""
        status = self.call_while_open(0, self.driver.cuEventQuery, event)
        return status != NOT_READY and status not in CAPTURE_ERRORS

    def _streams(self) -> list[int]:
        """The legacy stream answers for every blocking stream of its context. torch's are not blocking."""
        cuda: Any = sys.modules.get("torch.cuda")
        if not (hasattr(cuda, "graph") and hasattr(cuda, "is_initialized") and cuda.is_initialized()):
            return [_LEGACY_STREAM]
        if default := cuda.graph.default_capture_stream:
            self._torch_streams.add(default.cuda_stream)
        # torch raises if its stream is the legacy one while a blocking stream captures, and after a GPU has failed.
        with contextlib.suppress(RuntimeError):
            if cuda.is_current_stream_capturing():
                current = cuda.current_stream()
                if not current.stream_id & 1:  # It is not from torch's pool, so it may be destroyed later.
                    return [_LEGACY_STREAM, current.cuda_stream]
                self._torch_streams.add(current.cuda_stream)
        return [_LEGACY_STREAM, *self._torch_streams]

    def _is_capturing(self, context: int) -> bool:
        state = c_int()
        for stream in self._streams():
            status = self.driver.call(context, [], self.driver.cuStreamIsCapturing, stream, byref(state))
            if status in CAPTURE_ERRORS or (not status and state.value):
                return True
        return False

    def _in_use(self) -> set[int]:
        return set() if self.is_closed else self.contexts.in_use()

    def is_capturing(self) -> bool:
        return any(map(self._is_capturing, self._in_use()))

    def _event_of(self, context: int) -> int:
        try:
            return self.spare_events[context].pop()
        except LookupError:
            self._all_events.append((context, event := c_void_p()))
            self.driver.call(context, [], self.driver.cuEventCreate, byref(event), _EVENT_FLAGS)
            return event.value or 0

    def _fence_on(self, contexts: set[int]) -> Fence:
        events = dict.fromkeys(contexts, 0)
        for context in contexts if self._has_events else ():
            event = self._event_of(context)
            if event and self.call_while_open(context, self.driver.cuCtxRecordEvent, context, event):
                self.spare_events.setdefault(context, []).append(event)
            else:
                events[context] = event
        # No poll would ever find a fence without its event passed, so a heap must wait for the next one.
        self.can_be_polled = self._has_events and all(events.values())
        return Fence(self, events)

    def record(self) -> Fence | None:
        """A new fence, or None during a capture."""
        contexts = self._in_use()
        return None if any(map(self._is_capturing, contexts)) else self._fence_on(contexts)

    def drain(self) -> None:
        self._fence_on({context for context in self._in_use() if not self._is_capturing(context)}).wait()

    def close(self) -> None:
        """From now on every fence counts as passed."""
        self.is_closed = True
        while self._all_events and not self._calls:  # Otherwise they go with their contexts.
            context, event = self._all_events.pop()
            if event.value:
                self.driver.call(context, [], self.driver.cuEventDestroy, event)
        self.contexts.close()


def fences_of(device: Device) -> Fences | None:
    return vars(device).get("_fences")
