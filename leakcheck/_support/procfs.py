"""What the kernel and the launcher say about a process."""

import ctypes
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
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
_KCMP, _KCMP_VM, _system_call = {"x86_64": 312, "aarch64": 272}, 1, ctypes.CDLL(None).syscall
# Fields of /proc/PID/stat, counted from after the name.
_STATE, _PARENT, _FLAGS, _STARTED, _WAIT_STATUS = 0, 1, 6, 19, 49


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


def all_pids() -> set[int]:
    return (
        {int(name) for name in os.listdir("/proc") if name.isdecimal()} if os.path.isdir("/proc") else set()
    )


def parent(pid: int) -> int:
    fields = _stat(pid)
    return int(fields[_PARENT]) if fields else 0


def fatal_signal(pid: int) -> int:
    """Returns the signal that killed a process for which nobody has waited yet, or 0."""
    fields = _stat(pid)
    is_dead = len(fields) > _WAIT_STATUS and fields[_STATE] == b"Z"
    return os.WTERMSIG(int(fields[_WAIT_STATUS])) if is_dead else 0


def is_fork(pid: int) -> bool:
    """Returns whether a process has run no program of its own."""
    fields = _stat(pid)
    return not fields or bool(int(fields[_FLAGS]) & _FORKED_WITHOUT_EXEC)


def has_its_parents_memory(pid: int) -> bool:
    """As a child of vfork has, and the tracer that LeakSanitizer starts. The kernel's counts are then the parent's."""
    if not is_fork(pid) or not (number := _KCMP.get(os.uname().machine)):
        return False
    return bool(_system_call(*map(ctypes.c_long, (number, pid, parent(pid), _KCMP_VM, 0, 0))) == 0)


def command(pid: int) -> tuple[str, ...]:
    return tuple(os.fsdecode(read(f"{pid}/cmdline")).split("\0")[:-1])


def environment(pid: int) -> dict[str, str]:
    """Returns the environment that a process started with."""
    entries = (entry.partition("=") for entry in os.fsdecode(read(f"{pid}/environ")).split("\0"))
    return {name: value for name, _, value in entries}


def variable(pid: int, name: str) -> str:
    return environment(pid).get(name, "")


def rank(variables: Mapping[str, str] = os.environ) -> int | None:
    for name in RANK_VARIABLES:
        value = variables.get(name, "")
        if value.isdecimal() and len(value) < 10:
            return int(value)
    return None


def this_process() -> Process:
    return Process(os.getpid(), os.getppid(), os.uname().nodename, rank(), tuple(sys.orig_argv))


def number_in(status: bytes, field: str) -> int:
    words = status.partition(f"\n{field}:".encode())[2].split(None, 1)
    return int(words[0]) if words else 0


def status_number(field: str, pid: int | str = "self") -> int:
    return number_in(read(f"{pid}/status"), field)


def status_bytes(field: str, pid: int | str = "self") -> int:
    return status_number(field, pid) * 1024


def pinned_bytes(pid: int | str = "self") -> int:
    """Returns the kernel's count of a process's locked and pinned memory."""
    # io_uring leaves VmPin alone for a privileged process, but its rings list their buffers.
    in_rings = sum(nbytes for buffers in ring_buffers(pid).values() for _, nbytes in buffers)
    return status_bytes("VmLck", pid) + max(status_bytes("VmPin", pid), in_rings)


def _ring_details(pid: int | str, descriptor: str) -> bytes:
    """Linux leaves the details out while anyone holds the ring's lock, so a busy ring is asked a few times."""
    for _ in range(20):
        if b"UserBufs:" in (details := read(f"{pid}/fdinfo/{descriptor}")):
            break
    return details


def ring_buffers(pid: int | str) -> dict[int, list[tuple[int, int]]]:
    """Returns the address and size of each registered buffer, by the inode of its io_uring."""
    rings = {}
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return {}
    for descriptor in descriptors:
        path = f"/proc/{pid}/fd/{descriptor}"
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if os.readlink(path) == "anon_inode:[io_uring]":
                # Some kernels, such as 6.12, list each empty slot as 4 GiB at the address -1.
                listed = re.findall(rb"\d: 0x(?!f{16})([0-9a-f]+)/(\d+)\n", _ring_details(pid, descriptor))
                rings[os.stat(path).st_ino] = [(int(address, 16), int(nbytes)) for address, nbytes in listed]
    return rings
