"""The package's one handle on libc. It also finds the watcher's symbols, if that is preloaded."""

import ctypes

libc = ctypes.CDLL(None, use_errno=True)

MAP_FAILED = -1
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
