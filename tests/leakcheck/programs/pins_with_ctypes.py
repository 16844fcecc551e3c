"""Allocates pinned memory from a library, by the names that it is given. With no name for freeing, it leaks."""

import ctypes
import sys

path, allocate, *free = sys.argv[1:]
library, memory = ctypes.CDLL(path), ctypes.c_void_p()
assert library[allocate](ctypes.byref(memory), ctypes.c_size_t(16384), 0) == 0  # @made
for name in free:
    assert library[name](memory) == 0
