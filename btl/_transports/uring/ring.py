"""The io_uring system calls: a ring with a table of fixed buffers. The caller does the locking."""

import ctypes
import errno
import mmap
import os
import struct

from btl._core.descriptor import Descriptor
from btl._core.errors import UnavailableError, describe_errno, describe_memlock_limit
from btl._core.interrupts import call_into, when_dropped
from btl._core.libc import libc

RING_SLOTS = 1 << 14  # The kernel's cap. An empty slot costs one pointer, and none of RLIMIT_MEMLOCK.
MAX_SLOT_BYTES = 1 << 30
READ_FIXED, WRITE_FIXED, _ASYNC_CANCEL = 4, 5, 14

_ENTRIES = 16  # Few enough for one page of each queue; those pages can count against RLIMIT_MEMLOCK.
_SETUP, _ENTER, _REGISTER = 425, 426, 427  # The same on x86_64 and aarch64.
_UNREGISTER_BUFFERS, _REGISTER_BUFFERS2 = 1, 15
_SPARSE = _GETEVENTS = 1
_OFFSET_OF_SQES = 0x10000000
_NO_TICKET = 0

_U32 = struct.Struct("=I")
_TABLE = struct.Struct("=II24x")  # io_uring_rsrc_register: nr, flags
_SQE = struct.Struct("=B3xiQQI4xQH22x")  # opcode, fd, off, addr, len, user_data, buf_index
_CQE = struct.Struct("=Qi4x")  # user_data, res

_syscall = libc.syscall
_syscall.restype = ctypes.c_long
_syscall.argtypes = [ctypes.c_long] * 7
_mmap = libc.mmap
_mmap.restype = ctypes.c_long
_mmap.argtypes = [ctypes.c_long] * 6
_munmap = libc.munmap
_munmap.argtypes = [ctypes.c_long] * 2


class _Params(ctypes.Structure):
    """io_uring_params. The sq_ and cq_ fields after the first two are offsets into the queues' mapping."""

    _fields_ = [
        *((name, ctypes.c_uint32) for name in ("sq_entries", "cq_entries")),
        ("_options", ctypes.c_uint32 * 8),
        *((name, ctypes.c_uint32) for name in ("sq_head", "sq_tail")),
        ("_sq_rest", ctypes.c_uint32 * 8),
        *((name, ctypes.c_uint32) for name in ("cq_head", "cq_tail")),
        ("_cq_sizes", ctypes.c_uint32 * 3),
        ("cq_cqes", ctypes.c_uint32),
        ("_cq_rest", ctypes.c_uint32 * 4),
    ]


def _store(queues: memoryview, offset: int, value: int) -> None:
    # The kernel may be reading, so this must be one store. pack_into zeroes the word first, and a slice is copied
    # by memmove, which on an Arm core with SVE stores single bytes.
    queues[offset : offset + _U32.size].cast("I")[0] = value


def _disabled_by_sysctl() -> bool:
    try:
        with open("/proc/sys/kernel/io_uring_disabled", "rb") as file:
            return file.read().strip() != b"0"
    except OSError:
        return False


def _unavailable(call: str, number: int) -> UnavailableError:
    if number == errno.EPERM and _disabled_by_sysctl():
        cause = "The sysctl kernel.io_uring_disabled is set. Set it to 0, or join kernel.io_uring_group"
    elif number in (errno.EPERM, errno.EACCES, errno.ENOSYS):
        cause = (
            "A seccomp filter or security policy blocks io_uring, as containers often do, or the kernel "
            "lacks it. Allow io_uring_setup, io_uring_register and io_uring_enter"
        )
    elif number in (errno.EMFILE, errno.ENFILE):
        cause = "No file descriptor is left. Close some, or raise the limit with `ulimit -n`"
    elif number == errno.ENOMEM:
        cause = (
            f"{describe_memlock_limit()} for all of this user's processes, which leaves no room for the "
            "ring. Raise it with `ulimit -l`"
        )
    else:
        cause = f"This is Linux {os.uname().release}, and sparse buffer tables need 5.19. Upgrade the kernel"
    return UnavailableError(
        f"uring is unavailable: {call}: {describe_errno(number)}. {cause}, or use the mlock transport.",
        status=number,
    )


def _next_index(index: int) -> int:
    """The queues' heads and tails are 32-bit counters that wrap around."""
    return (index + 1) & 0xFFFFFFFF


class Ring:
    def __init__(self) -> None:
        self.descriptor = Descriptor()
        self._params = _Params()
        self._maps: list[memoryview] = []

    def open(self) -> None:
        made: list[int] = []
        try:
            if call_into(made, _syscall, _SETUP, _ENTRIES, ctypes.addressof(self._params), 0, 0, 0, 0) < 0:
                raise _unavailable("io_uring_setup", ctypes.get_errno())
            self.descriptor = Descriptor(made[0])
        except BaseException:
            if made:
                self.descriptor = Descriptor(made[0])  # The caller closes it.
            raise
        table = ctypes.create_string_buffer(_TABLE.pack(RING_SLOTS, _SPARSE))
        if failure := self._call(_REGISTER, _REGISTER_BUFFERS2, ctypes.addressof(table), _TABLE.size):
            raise _unavailable("io_uring_register", failure)

    def _call(self, call: int, first: int, second: int, third: int) -> int:
        """Make a system call on the ring, unless its descriptor is no longer ours. Returns 0 or an errno."""
        if (fd := self.descriptor.fileno(check_inode=False)) < 0:
            return errno.EBADF
        return ctypes.get_errno() if _syscall(call, fd, first, second, third, 0, 0) < 0 else 0

    def _map(self, nbytes: int, offset: int) -> memoryview:
        """Map part of the ring until the view is released.

        `mmap.mmap` would keep a copy of the descriptor, and later close that number unchecked.
        """
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        if (address := _mmap(0, nbytes, protection, mmap.MAP_SHARED, self.descriptor.fileno(), offset)) == -1:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        pages = (ctypes.c_char * nbytes).from_address(address)
        when_dropped(pages, _munmap, address, nbytes)
        return memoryview(pages).cast("B")

    def _mapped(self) -> list[memoryview]:
        # The queues are mapped at the first transfer, since most rings only ever pin.
        if not self._maps:
            params = self._params
            # The submission array, with one word for each entry, follows the completions.
            queue_bytes = params.cq_cqes + params.cq_entries * _CQE.size + params.sq_entries * _U32.size
            self._maps = [self._map(queue_bytes, 0), self._map(_SQE.size, _OFFSET_OF_SQES)]
        return self._maps

    def submit(
        self, opcode: int, fd: int, offset: int, address: int, nbytes: int, ticket: int, slot: int
    ) -> int:
        """Start one operation. Returns 0 or an errno."""
        queues, entries = self._mapped()
        # The kernel copies an entry as it takes it, so every operation uses entry 0 and the array stays zero.
        _SQE.pack_into(entries, 0, opcode, fd, offset, address, nbytes, ticket, slot)
        # Counting from the head withdraws an entry that an interrupted call left behind.
        (head,) = _U32.unpack_from(queues, self._params.sq_head)
        _store(queues, self._params.sq_tail, _next_index(head))
        return self._call(_ENTER, 1, 0, 0)

    def cancel(self, ticket: int) -> None:
        self.submit(_ASYNC_CANCEL, -1, 0, ticket, 0, _NO_TICKET, 0)

    def reap(self, results: dict[int, int | None]) -> None:
        """Store the result of each finished operation whose ticket is in `results`."""
        queues, params = self._mapped()[0], self._params
        (head,) = _U32.unpack_from(queues, params.cq_head)
        (tail,) = _U32.unpack_from(queues, params.cq_tail)
        # This call brings in completions that overflowed, and on aarch64 keeps the reads below after the tail's.
        self._call(_ENTER, 0, 0, _GETEVENTS)
        while head != tail:
            ticket, result = _CQE.unpack_from(queues, params.cq_cqes + (head % params.cq_entries) * _CQE.size)
            if ticket in results:
                results[ticket] = result
            head = _next_index(head)
        _store(queues, params.cq_head, head)

    def unpin_all(self) -> None:
        """Empty every slot now. Closing the descriptor unpins late, and never while a forked child has a copy."""
        self._call(_REGISTER, _UNREGISTER_BUFFERS, 0, 0)

    def close(self) -> None:
        self.descriptor.close()
        while self._maps:
            self._maps.pop().release()
