"""Calls mlockall around a registration, and prints whether its memory is locked at each step:  own_locks.py STEP ..."""

import ctypes
import mmap
import sys

import mpool

libc = ctypes.CDLL(None)
FLAGS = {"current": 1, "future": 2, "onfault": 4}


def is_locked(memory):
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    with open("/proc/self/smaps") as listing:
        for words in map(str.split, listing):
            if not words[0].endswith(":"):
                low, high = (int(edge, 16) for edge in words[0].split("-"))
            elif words[0] == "VmFlags:" and low <= start < high:
                return "lo" in words


with mpool.Runtime("mlock") as runtime:
    held = []
    for step in sys.argv[1:]:
        if step == "map":
            memory = mmap.mmap(-1, 1 << 16, flags=mmap.MAP_PRIVATE)
        elif step == "register":
            held.append(runtime.pool().register(memory))
        elif step == "release":
            held.pop().release()
            runtime.pool().flush()
            print(is_locked(memory))
        elif step == "munlockall":
            libc.munlockall()
        elif libc.mlockall(sum(FLAGS[flag] for flag in step.split("+"))):
            sys.exit("refused")
