"""A container's limits, which a child program puts on itself and on all that it starts."""

import ctypes
import errno
import os
import resource
import struct

USERFAULTFD, IO_URING_SETUP = 323 if os.uname().machine == "x86_64" else 282, 425
_DOCKERS_CAPABILITIES = 0xA80425FB
_libc = ctypes.CDLL(None)


def block_system_call(number, error=errno.EPERM):
    LOAD, EQUALS, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(LOAD, 0, 0, 0), (EQUALS, 0, 1, number), (RETURN, 0, 0, FAIL | error), (RETURN, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    NO_NEW_PRIVS, SECCOMP = 38, 22
    assert _libc.prctl(NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert _libc.prctl(SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


def take_dockers_limits():
    """Its defaults: no userfaultfd or io_uring, 8 MiB of locked memory, and no capability that lifts that limit."""
    block_system_call(USERFAULTFD)
    block_system_call(IO_URING_SETUP)
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (memlock if 0 <= memlock < 8 << 20 else 8 << 20,) * 2)
    # The effective, permitted and inheritable sets, and then their upper halves. NO_NEW_PRIVS keeps them over an exec.
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert _libc.capget(header, sets) == 0
    sets[:] = [*(each & _DOCKERS_CAPABILITIES for each in sets[:3]), 0, 0, 0]
    assert _libc.capset(header, sets) == 0
