"""Holds a process for a moment as it exits, while the kernel still counts its pinned memory.

Samples cannot tell a program that leaks from one that unlocks its memory just before it exits, and no library of
ours runs in a static program. ptrace's exit stop comes after the program's last instruction and before its memory
goes. Only the main thread is traced, and none of its system calls, so the one cost is a detour for its signals.
"""

import ctypes
import mmap
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from leakcheck._support import procfs
from leakcheck._support.libc import libc

_CONTINUE, _DETACH, _SEIZE, _LISTEN = 7, 17, 0x4206, 0x4208
_EVENT_EXEC, _EVENT_EXIT, _EVENT_STOP = 4, 6, 128
_WAIT_ALL = 0x40000000
_THREADS_END_SECONDS = 0.5


def _ptrace(request: int, pid: int, data: int = 0) -> bool:
    return bool(libc.ptrace(request, pid, None, ctypes.c_void_p(data)) == 0)


def _has_leak_sanitizer(pid: int) -> bool:
    """LeakSanitizer traces its own process at exit, and fails the program if someone else already does."""
    if re.search(r"[al]san[^/]*\.so", procfs.variable(pid, "LD_PRELOAD")):
        return True
    with (
        suppress(OSError, ValueError),
        open(f"/proc/{pid}/exe", "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as program,
    ):
        return any(program.find(name) >= 0 for name in (b"__asan_init", b"__lsan_init", b"liblsan.so"))
    return False


def _is_last_thread(pid: int) -> bool:
    """Waits for the other threads to end. If they go on, only the main thread is exiting, and not the process."""
    deadline = time.monotonic() + _THREADS_END_SECONDS
    while procfs.status_number("Threads", pid) > 1:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


class ExitStops:
    def __init__(self, at_exit: Callable[[int], None]) -> None:
        self._at_exit = at_exit
        self._traced: set[int] = set()

    def follow(self, pid: int) -> None:
        """Has `at_exit` called when this process exits, unless it cannot be traced."""
        events = (1 << _EVENT_EXEC) | (1 << _EVENT_EXIT)
        if pid not in self._traced and not _has_leak_sanitizer(pid) and _ptrace(_SEIZE, pid, events):
            self._traced.add(pid)

    def serve(self, child: int = 0) -> int | None:
        """Lets every stopped process go on. Returns the status of our own `child`, if that has ended."""
        for pid in self._traced - {child}:
            try:
                self._poll(pid)
            except ChildProcessError:
                self._traced.discard(pid)
        return self._poll(child) if child else None

    def _poll(self, pid: int) -> int | None:
        waited, status = os.waitpid(pid, os.WNOHANG | _WAIT_ALL)
        if waited and os.WIFSTOPPED(status):
            self._resume(pid, status >> 16, os.WSTOPSIG(status))
        elif waited:
            self._traced.discard(pid)
            return os.waitstatus_to_exitcode(status)
        return None

    def _resume(self, pid: int, event: int, number: int) -> None:
        if event == _EVENT_EXIT and _is_last_thread(pid):
            self._at_exit(pid)
        if event == _EVENT_EXIT or (event == _EVENT_EXEC and _has_leak_sanitizer(pid)):
            if _ptrace(_DETACH, pid):
                self._traced.discard(pid)
        elif event == _EVENT_STOP and number != signal.SIGTRAP:
            _ptrace(_LISTEN, pid)  # Job control stopped it, so it stays stopped until SIGCONT.
        else:
            _ptrace(_CONTINUE, pid, 0 if event else number)
