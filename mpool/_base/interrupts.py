"""Interrupt safety: why Ctrl-C cannot leave a lock held, or lose a region.

The problem. Python runs a signal handler between two steps of any function, and the handler may raise. The obvious code
is therefore wrong, because the exception can arrive after the call has done its work and before the `try` begins:

    key = device.register(request)  # KeyboardInterrupt here: the memory is pinned, and nobody has the key.
    try: ...

What fails. Blocking signals costs two system calls, does not stop a signal that another thread received, and would make
a hung device uninterruptible. Replacing the program's handlers changes the program. A context manager written in Python
can be interrupted on entering its `__exit__`.

The solution. CPython looks for signals at three kinds of place only: on entering a Python function, when a loop jumps
back, and when a call to C returns to Python. It does not at an assignment, nor inside a call to C, unless that call
is waiting for something, in which case it gives up without having taken it. So:

1. Whatever must be undone is taken *inside* the `try`, by one C call that also writes it into a list. The handler reads
   the list, which is right wherever the exception arrived. `call_into` does this for any function, and the kernels that
   take a hold or a region append it to their caller's list in the same way.
2. A `finally` undoes with assignments or with a C call, before it calls any Python function.
3. A lock that guards anything is this module's `RLock`. `with` takes it and enters the block with no such place in
   between, and its `__exit__` is C, so it has let go before any signal is looked for. (CPython 3.14 does look between
   a plain lock's `__enter__` and the block. This class closes that gap.) A wait that needs a limit uses `run_locked`.
4. A region's state changes only in kernels, where no handler runs. They take and release the lock of the tables and the
   device's, call the device, and undo a plan that fails. They look for signals while they can still undo a request.

`call_into` and `RLock` are defined in btl, whose transports need them too and cannot import mpool. leakcheck
has its own copy of `RLock`, for the same reason. The few plain locks that remain are flags that nobody waits on without
a limit, or are taken only by threads of our own, where no signal handler runs.

What is left is an interrupt inside a transport's own Python code, which its trampoline notes as `was_interrupted`.
The tests raise KeyboardInterrupt at each of these places in turn, and compare the books with Linux's own list of pins.
"""

from collections.abc import Callable
from typing import Protocol

from btl._spi import RLock, call_into

__all__ = ["RLock", "call_into", "run_locked"]


class Lock(Protocol):
    def acquire(self, blocking: bool, timeout: float, /) -> bool: ...
    def release(self) -> None: ...


def run_locked(lock: Lock, timeout: float, work: Callable[[], object]) -> bool:
    """Runs `work` holding the lock. Returns False if it stays taken for `timeout` seconds; -1 waits for ever."""
    taken: list[bool] = []
    try:
        if call_into(taken, lock.acquire, True, timeout):
            work()
        return taken[0]
    finally:
        if taken and taken[0]:
            lock.release()
