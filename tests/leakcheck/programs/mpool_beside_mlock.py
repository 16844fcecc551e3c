"""Uses mpool beside a lock of its own, and leaks one registration. Its arguments are a transport and a size."""

import ctypes
import mmap
import sys

import btl
import mpool

libc = ctypes.CDLL("libc.so.6")
memory = mmap.mmap(-1, 4096)
page = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
sizes = {}


def register(address, nbytes):
    return libc.mlock(ctypes.c_void_p(address), sizes.setdefault(address, nbytes))


def deregister(address):
    libc.munlock(ctypes.c_void_p(address), sizes.pop(address))
    return 0


def transports(name):
    if name == "functions":
        return [btl.from_status_functions("mine", register, deregister)]
    return [btl.from_library("./transport.so")] if name == "library" else name


with mpool.Runtime(transports(sys.argv[1])) as runtime:
    pool = runtime.pool()
    libc.mlock(page, 4096)
    for _ in range(20):
        with mmap.mmap(-1, 1 << 16, flags=mmap.MAP_PRIVATE) as buffer:
            pool.register(buffer).release()
        pool.register(bytearray(1 << 16)).release()
    runtime.alloc(100).free()
    pool.register(bytearray(int(sys.argv[2])))
    libc.munlock(page, 4096)
