"""What the kernel and the launcher say about a process."""

import os
import sys
from typing import NamedTuple

# MPI launchers come before Slurm, because under mpirun in an allocation, SLURM_PROCID numbers the daemons.
RANK_VARIABLES = (
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "PALS_RANKID",
    "RANK",
    "SLURM_PROCID",
)
_FORKED_WITHOUT_EXEC = 0x40
_STATE, _PARENT, _FLAGS, _STARTED = 0, 1, 6, 19  # Fields of /proc/PID/stat, counted from after the name.


class Process(NamedTuple):
    pid: int
    parent: int = 0
    host: str = ""
    rank: int | None = None
    command: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.rank is None:
            return f"pid {self.pid} on {self.host}"
        return f"rank {self.rank} on {self.host} (pid {self.pid})"


def read(path: str) -> bytes:
    """Returns the file's contents, or nothing if its process has gone or there is no /proc."""
    try:
        with open(f"/proc/{path}", "rb") as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def _stat(pid: int) -> list[bytes]:
    return read(f"{pid}/stat").rpartition(b")")[2].split()


def start_time(pid: int) -> int:
    """Returns when a process started, which tells it from a later one with its pid, or 0 once it has ended."""
    fields = _stat(pid)
    return int(fields[_STARTED]) if fields and fields[_STATE] not in b"ZX" else 0


def launcher() -> int:
    """Returns the pid that started this program, looking through forks that ran no program of their own."""
    fields = _stat(os.getpid())
    while fields and (int(fields[_FLAGS]) & _FORKED_WITHOUT_EXEC):
        fields = _stat(int(fields[_PARENT]))
    return int(fields[_PARENT]) if fields else 0


def variable(pid: int, name: str) -> str:
    """Returns a variable of the environment that a process started with."""
    prefix = f"{name}=".encode()
    entries = read(f"{pid}/environ").split(b"\0")
    return next((os.fsdecode(entry[len(prefix) :]) for entry in entries if entry.startswith(prefix)), "")


def rank() -> int | None:
    for name in RANK_VARIABLES:
        value = os.environ.get(name, "")
        if value.isdecimal() and len(value) < 10:
            return int(value)
    return None


def this_process() -> Process:
    return Process(os.getpid(), os.getppid(), os.uname().nodename, rank(), tuple(sys.orig_argv))


def status_bytes(field: str, pid: int | str = "self") -> int:
    words = read(f"{pid}/status").partition(f"\n{field}:".encode())[2].split()
    return int(words[0]) * 1024 if words else 0


def pinned_bytes(pid: int | str = "self") -> int:
    """Returns the kernel's count of a process's locked and pinned memory."""
    # io_uring leaves VmPin alone for a privileged process, but its rings list their buffers.
    return status_bytes("VmLck", pid) + max(status_bytes("VmPin", pid), _ring_bytes(pid))


def _ring_bytes(pid: int | str) -> int:
    import re

    total = 0
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        try:
            is_ring = os.readlink(f"/proc/{pid}/fd/{descriptor}") == "anon_inode:[io_uring]"
        except FileNotFoundError:
            continue
        if is_ring:
            sizes = re.findall(rb"^ *\d+: 0x[0-9a-f]+/(\d+)$", read(f"{pid}/fdinfo/{descriptor}"), re.M)
            total += sum(map(int, sizes))
    return total
