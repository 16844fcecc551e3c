"""The processes of a run, as /proc shows them from outside: who they are, which are left out, and what killed them."""

import fcntl
import os
import shutil
import struct
from collections.abc import Iterable
from contextlib import suppress

from leakcheck._command.options import Options
from leakcheck._command.suppressions import wildcard
from leakcheck._support import procfs
from leakcheck._support.procfs import Process

# Linux 6.15 and later tell the holder of a pidfd how its process ended, even if that is not the holder's child.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")  # The mask of fields, and the wait status.
_MAX_PIDFDS = 512  # Half of the usual limit on descriptors.
# The variables in which Open MPI and MPICH give a job's number of ranks, and their number on this host.
_JOB_SIZES = {"OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE", "PMI_SIZE": "MPI_LOCALNRANKS"}


def _spans_hosts(variables: dict[str, str]) -> bool:
    """Sizes that we have too belong to a job in which each rank, or each host, runs the command."""
    return any(
        whole not in os.environ
        and local in variables
        and variables.get(whole, variables[local]) != variables[local]
        for whole, local in _JOB_SIZES.items()
    )


def _is_script(path: str) -> bool:
    with suppress(OSError):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            with open(path, "rb") as file:
                return file.read(2) == b"#!"
    return False


class ProcessTree:
    def __init__(self, options: Options) -> None:
        self.known: dict[int, Process] = {}
        self.running: dict[int, None] = {}  # Parents come before their children.
        self.signals: dict[int, int] = {}  # What killed each, where the kernel says.
        self.outliving: list[int] = []  # Those that were still running when the run was over.
        self.spans_hosts = False  # Whether the program launched a job that has ranks elsewhere too.
        self._options = options
        self._root = 0
        self._listed = procfs.all_pids()  # None of those that are there before the run can belong to it.
        self._new: set[int] = set()
        self._pidfds: dict[int, int] = {}
        self._ran_a_program: set[int] = set()
        self._skipped_programs = [wildcard(pattern) for pattern in options.trace_children_skip]
        self._skipped_arguments = [wildcard(pattern) for pattern in options.trace_children_skip_by_arg]

    def start(self, root: int) -> None:
        self._root = root
        self._add(root, os.getpid())

    def _add(self, pid: int, parent: int) -> None:
        self.known[pid] = Process(pid, parent, os.uname().nodename)
        self.running[pid] = None
        if len(self._pidfds) < _MAX_PIDFDS:
            with suppress(OSError, AttributeError):  # Some builds of Python lack it.
                self._pidfds[pid] = os.pidfd_open(pid)

    def _remove(self, pid: int) -> None:
        del self.running[pid]
        if (pidfd := self._pidfds.pop(pid, None)) is not None:
            with suppress(OSError):
                question = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
                mask, status = _PIDFD_INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, question))
                if mask & _PIDFD_INFO_EXIT and os.WIFSIGNALED(status):
                    self.signals[pid] = os.WTERMSIG(status)
            os.close(pidfd)

    def describe(self, pid: int) -> None:
        """Reads again what a process is running, which exec changes, or what killed it."""
        if command := procfs.command(pid):
            old = self.known[pid]
            if command != old.command:
                variables = procfs.environment(pid)
                self.known[pid] = old._replace(command=command, rank=procfs.rank(variables))
                self.spans_hosts |= _spans_hosts(variables)
            if pid != self._root and (old.parent in self._ran_a_program or not procfs.is_fork(pid)):
                self._ran_a_program.add(pid)
        elif number := procfs.fatal_signal(pid):  # A launcher may exit without waiting for its ranks.
            self.signals[pid] = number

    def discover(self) -> None:
        """Notes which processes have started and ended."""
        listed = procfs.all_pids()
        for pid in [pid for pid in self.running if pid not in listed]:
            self._remove(pid)
        new = listed - self._listed - self.running.keys()
        self._listed = listed
        for _, pid, parent in sorted((procfs.start_time(pid), pid, procfs.parent(pid)) for pid in new):
            if parent in self.running:
                self._add(pid, parent)
        self._new = new

    def describe_all(self) -> list[int]:
        """Returns the running processes that have memory of their own, parents first."""
        for pid in self.running:
            self.describe(pid)
        # Between vfork and exec, a child shows its parent's memory. That is over by the next look.
        return [pid for pid in self.running if pid not in self._new or pid in self._ran_a_program]

    def close(self) -> None:
        self.outliving = [pid for pid in self.running if procfs.start_time(pid)]
        for pid in list(self.running):
            self._remove(pid)

    def include(self, processes: Iterable[Process]) -> None:
        """Adds what processes said of themselves, since some live too briefly to be seen."""
        self.known.update((process.pid, process) for process in processes)

    def skips_program(self, path: str) -> bool:
        return any(fits(path) for fits in self._skipped_programs)

    def _skips(self, command: tuple[str, ...]) -> bool:
        # The kernel puts a script's path after its interpreter and that one's argument.
        programs = [*(shutil.which(name) or name for name in command[:1]), *filter(_is_script, command[1:3])]
        return any(map(self.skips_program, programs)) or any(
            fits(argument) for fits in self._skipped_arguments for argument in command[1:]
        )

    def is_skipped(self, pid: int) -> bool:
        """Returns whether --trace-children-skip or --trace-children-skip-by-arg names this process or an ancestor."""
        if not self._skipped_programs and not self._skipped_arguments:
            return False
        visited = {self._root}
        while pid not in visited and (process := self.known.get(pid)):
            visited.add(pid)
            parent = self.known.get(pid := process.parent)
            is_fork = parent is not None and parent.command == process.command
            if not is_fork and self._skips(process.command):
                return True
        return False

    def is_checked(self, pid: int) -> bool:
        return (self._options.trace_children or pid not in self._ran_a_program) and not self.is_skipped(pid)
