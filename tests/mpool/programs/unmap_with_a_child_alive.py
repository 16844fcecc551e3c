"""Unmaps watched memory after finalize, while a child lives. The argument says how that is forked."""

import ctypes
import os
import sys
import warnings

import mpool
from memory import counting, map_pages, touch
from support import PAGE

warnings.simplefilter("ignore", DeprecationWarning)
CLONE = {"x86_64": 56}.get(os.uname().machine, 220)
address, (reader, writer) = map_pages(4), os.pipe()
with mpool.Runtime([counting()]) as runtime:
    touch(runtime.pool(), address, PAGE)
    libc = ctypes.PyDLL(None)
    forks = {"os": os.fork, "libc": libc.fork, "syscall": lambda: libc.syscall(CLONE, 17, 0, 0, 0, 0)}
    if forks[sys.argv[1]]() == 0:
        libc.close(writer), libc.read(reader, ctypes.create_string_buffer(1), 1), libc._exit(0)
assert libc.munmap(ctypes.c_size_t(address), 4 * PAGE) == 0
