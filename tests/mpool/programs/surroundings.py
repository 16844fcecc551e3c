"""What the short programs of test_surroundings.py share: blocking a system call, and some ordinary work."""

import ctypes
import errno
import importlib
import struct

import numpy

import btl
import mpool
from memory import libc

# These are imported now, because the unprivileged user that some tests become may not be able to read them.
for name in (
    "btl._transports.mlock.device",
    "btl._transports.uring.device",
    "difflib",
    "leakcheck._report.text",
    "mpool._tools.info",
):
    importlib.import_module(name)
with mpool.Runtime([], report=str) as warm_up:
    warm_up.alloc(1).view()


def block_system_call(number):
    LOAD, EQUALS, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [
        (LOAD, 0, 0, 0),
        (EQUALS, 0, 1, number),
        (RETURN, 0, 0, FAIL | errno.EPERM),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code))) == 0


def work(*transports):
    try:
        with mpool.Runtime(*transports) as runtime:
            pool, array = runtime.pool(), numpy.ones(1000, "uint8")
            with runtime.alloc(100):
                for _ in range(2):
                    pool.register(array).release()
            print(pool.name, pool.stats().hits)
    except (mpool.MpoolError, btl.TransportError) as error:
        print(type(error).__name__, error)
