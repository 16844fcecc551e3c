"""Running work in a forked child, so that a crash or a hang in a transport is a result like any other."""

import contextlib
import ctypes
import mmap
import os
import pickle
import select
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Generic, NamedTuple, NoReturn, TypeVar

from mpool._api.runtime import Runtime
from mpool._base.libc import libc

Result = TypeVar("Result")

_TICK_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1


class Beacon(ctypes.Structure):
    """Where a child has got to, in memory that its parent shares. A child hangs when `steps` stands still."""

    _fields_ = [("line", ctypes.c_int64), ("steps", ctypes.c_int64)]
    line: int
    steps: int

    @classmethod
    def shared(cls) -> "Beacon":
        return cls.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))


class Died(NamedTuple):
    """A child gave no result. `how` completes a sentence, such as "crashed with SIGSEGV"."""

    how: str


def warm_up() -> None:
    """Loads the kernels once for all children, and outside their time limits: the first time, they compile."""
    os.environ.pop("MPOOL_RECORD", None)
    Runtime([], report=None).finalize()


class Child(Generic[Result]):
    """A forked child that starts its work at once. Whoever makes one must call `stop` in the end."""

    def __init__(self, work: Callable[[], Result], beacon: Beacon) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        self.beacon = beacon
        self._source, sink = os.pipe()
        parent = os.getpid()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._pid = os.fork()
        if not self._pid:
            _be_child(work, sink, parent)
        os.close(sink)

    def result(self, timeout: float, on_tick: Callable[[], object] = int) -> Result | Died:
        if (answer := _listen(self._source, self._pid, self.beacon, timeout, on_tick)) is None:
            return Died(f"hung for {timeout:g} s")
        pid, self._pid = self._pid, 0
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status < 0:
            return Died(f"crashed with {_signal_name(-status)}")
        if status or not answer:
            return Died(f"ended the process with status {status}")
        result: Result = pickle.loads(answer)
        return result

    def stop(self) -> None:
        os.close(self._source)
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def run_isolated(
    work: Callable[[], Result], beacon: Beacon, timeout: float, on_tick: Callable[[], object] = int
) -> Result | Died:
    child = Child(work, beacon)
    try:
        return child.result(timeout, on_tick)
    finally:
        child.stop()


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _be_child(work: Callable[[], object], sink: int, parent: int) -> NoReturn:
    status = 1
    try:
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent ends it.
        if os.getppid() == parent:
            answer = pickle.dumps(work())
            with contextlib.suppress(OSError):  # The parent writes there too, and will say what is wrong.
                sys.stdout.flush()
            with open(sink, "wb") as pipe:
                pipe.write(answer)
            status = 0
    except BrokenPipeError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _listen(
    source: int, child: int, beacon: Beacon, timeout: float, on_tick: Callable[[], object]
) -> bytes | None:
    """Returns all that the child wrote, or None if it hung."""
    answer = bytearray()
    poller = select.poll()
    poller.register(source, select.POLLIN)
    steps, since = beacon.steps, time.monotonic()
    while True:
        # A process that the child started may keep the pipe open, so its end is not waited for.
        has_ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        if poller.poll(0 if has_ended else 1000 * _TICK_SECONDS):
            if data := os.read(source, 1 << 16):
                answer += data
                continue
            if answer:
                return bytes(answer)
            time.sleep(0.001)
        if has_ended:
            return bytes(answer)
        on_tick()
        if beacon.steps != steps:
            steps, since = beacon.steps, time.monotonic()
        elif time.monotonic() - since > timeout:
            return None
