"""Runs the program with our streams and descriptors, forwards signals to it, and ends in the way that it ended."""

import errno
import os
import resource
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from leakcheck._command.baseline import BASELINE_VARIABLE
from leakcheck._command.options import HANDLES_VARIABLE, Options
from leakcheck._command.sampler import Sampler
from leakcheck._ledger import journal
from leakcheck._support.input import InputError
from leakcheck._support.libc import libc
from leakcheck._watcher import preload
from leakcheck._watcher.board import Note

# A terminal sends these to the whole process group, so the program has its own unless it left the group.
_FROM_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
_FORWARDED = {*_FROM_TERMINAL, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1


class LaunchError(InputError):
    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"{program}: {error.strerror}")
        self.status = 127 if isinstance(error, FileNotFoundError) else 126  # As a shell has it.


class Ending(NamedTuple):
    pid: int
    status: int  # Negative for a signal.
    seconds: float
    program: str  # What was started: for a script, our interpreter.


def _command_line(operands: Sequence[str]) -> list[str]:
    program, *arguments = operands
    if program.endswith(".py") and os.path.isfile(program):
        with open(program, "rb") as file:
            names_its_interpreter = os.access(program, os.X_OK) and file.read(2) == b"#!"
        if not names_its_interpreter:
            return [sys.executable, "--", program, *arguments]
        program = os.path.join(os.curdir, program)
    return [program, *arguments]


def _environment(folder: str, options: Options, watcher: Path | None) -> dict[str, str]:
    return {
        **os.environ,
        **preload.environment(watcher),
        journal.RUN_VARIABLE: folder,
        journal.CALLERS_VARIABLE: str(options.num_callers),
        BASELINE_VARIABLE: os.path.abspath(options.baseline) if options.baseline else "",
        HANDLES_VARIABLE: options.handles,
        journal.KERNEL_VARIABLE: options.kernel_check,
        journal.PARENT_VARIABLE: "" if options.trace_children else str(os.getpid()),
    }


def _execute(command: list[str], environment: dict[str, str]) -> NoReturn:
    # Found first, since execvpe would pass over a script with no #! line for a later program of its name.
    path = shutil.which(command[0]) or command[0]
    try:
        os.execvpe(path, command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        with open(path, "rb") as file:
            if b"\0" in file.readline(80):
                raise
        # A script with no #! line goes to the shell, as it would from a shell or from valgrind.
        os.execve("/bin/sh", ["/bin/sh", path, *command[1:]], environment)


def _start(
    command: list[str], environment: dict[str, str], mask: set[int | signal.Signals], sampler: Sampler
) -> tuple[int, int]:
    """Returns the program's pid, and a pipe that will hold an errno if it could not be started.

    This does not use subprocess, since the sampler must be able to trace the child before it runs the program.
    """
    prctl = libc.prctl  # Looked up now, since the loader's lock is not safe to take after fork.
    (may_start, allow_start), (failure, tell_failure) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        try:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # The one signal that we cannot forward.
            os.close(allow_start)
            os.read(may_start, 1)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these for itself.
                signal.signal(number, signal.SIG_DFL)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            _execute(command, environment)
        except OSError as error:
            os.write(tell_failure, bytes([error.errno or errno.ENOEXEC]))
        finally:
            os._exit(126)
    sampler.start(pid, command[0])
    for descriptor in (may_start, tell_failure, allow_start):
        os.close(descriptor)
    return pid, failure


def run(options: Options, folder: str, watcher: Path | None, sampler: Sampler) -> Ending:
    """Run the program to its end, and have it sampled every so often."""
    awaited = {*_FORWARDED, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If our parent left it ignored, the status would be lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        try:
            command = _command_line(options.operands)
            if (obstacle := preload.obstacle(command[0])) and obstacle[0] == Note.FOREIGN:
                # Its loader would complain. A static program passes the watcher on to its children.
                watcher = None
            pid, failure = _start(command, _environment(folder, options, watcher), mask, sampler)
        except OSError as error:
            raise LaunchError(options.operands[0], error) from None
        started = time.monotonic()
        while (status := sampler.poll(pid)) is None:
            # We avoid sigtimedwait, whose answer is unreliable if we are stopped (Ctrl-Z) past its timeout.
            signal.setitimer(signal.ITIMER_REAL, min(max((time.monotonic() - started) / 100, 0.01), 0.25))
            received = signal.sigwaitinfo(awaited)
            if _is_for_the_program(received, pid):
                os.kill(pid, received.si_signo)
        with open(failure, "rb") as pipe:
            if number := pipe.read(1):
                raise LaunchError(options.operands[0], OSError(number[0], os.strerror(number[0])))
        return Ending(pid, status, time.monotonic() - started, command[0])
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        while signal.sigtimedwait(awaited, 0):
            pass  # What ended the program must not also end us before we have reported.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _is_for_the_program(received: signal.struct_siginfo, pid: int) -> bool:
    if received.si_code == _SI_KERNEL and received.si_signo == signal.SIGALRM:
        return False  # Our own timer.
    if received.si_code == _SI_KERNEL and received.si_signo in _FROM_TERMINAL:
        return os.getpgid(pid) != os.getpgrp()
    return received.si_signo in _FORWARDED and received.si_pid != pid


def die_of(number: int) -> int:
    """End as the program did. Returns a shell's status for that, in case we survive, as pid 1 does."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core would replace the program's.
    with suppress(OSError):  # SIGKILL takes no handler.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
    return 128 + number
