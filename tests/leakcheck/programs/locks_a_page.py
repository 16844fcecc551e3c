"""Leaks a lock, through a method, a generator and a call from C."""

import ctypes
import mmap

libc = ctypes.CDLL("libc.so.6")
memory = mmap.mmap(-1, 4096)
page = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))


class Über:
    def pin(self):
        yield libc.mlock(page, 4096)


def pin_all(owner):
    return list(owner.pin())


list(map(pin_all, [Über()]))
