"""Confining the signal handlers that the shm provider installs with its first endpoint.

They remove the files of all endpoints before they pass the signal on. That is right only if the process is about
to die, and the files are its own: without them no new peer can connect, and on libfabric 1.17 one crashes.
"""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator

from btl._core.fork import in_each_child
from btl._core.libc import libc

_TAKEN = (signal.SIGINT, signal.SIGTERM, signal.SIGSEGV, signal.SIGBUS)


class _Action(ctypes.Structure):
    """struct sigaction, with room to spare. Python's own calls see no handler that C installed."""

    _fields_ = (("handler", ctypes.c_size_t), ("_rest", ctypes.c_size_t * 31))


_sigaction = libc.sigaction
_sigaction.argtypes = [ctypes.c_int, ctypes.POINTER(_Action), ctypes.POINTER(_Action)]

_lock = threading.Lock()  # Held while an shm endpoint opens.
_providers_handlers: dict[int, int] = {}


def _action_of(number: int) -> _Action:
    _sigaction(number, None, action := _Action())
    return action


@contextlib.contextmanager
def handlers_confined() -> Iterator[None]:
    """Gives back each signal that the program handles or ignores, and so may survive."""
    with _lock:
        before = {} if _providers_handlers else {number: _action_of(number) for number in _TAKEN}
        try:
            yield
        finally:
            for number, action in before.items():
                if (handler := _action_of(number).handler) != action.handler:
                    _providers_handlers[number] = handler
                    if action.handler != signal.SIG_DFL:
                        _sigaction(number, action, None)


def _spare_parents_files() -> None:
    global _lock
    _lock = threading.Lock()
    for number, handler in _providers_handlers.items():
        if _action_of(number).handler == handler:
            _sigaction(number, _Action(signal.SIG_DFL), None)


in_each_child.append(_spare_parents_files)
