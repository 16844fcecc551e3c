"""What the hooks cost the calls that touch no region, in a process with 1,000 regions.

Patches are never removed, so the other side is a second copy of libc, which `dlmopen` loads and nobody patches. Both
sides then have the same mappings, and take turns on one thread.
"""

import ctypes
import os
import tempfile

from measuring import PAGE, best_of, build_library, do_nothing, every_second_page, row, timed

import mpool

ROUNDS, REPEATS = 500, 2000
LM_ID_NEWLM = -1
LOOPS = {"map_and_unmap": "mmap and munmap of no region", "ask_for_parent": "syscall(SYS_getppid)"}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        path, loader = build_library("hooks.c", scratch), ctypes.CDLL(None)
        loader.dlmopen.restype = ctypes.c_void_p
        apart = loader.dlmopen(ctypes.c_long(LM_ID_NEWLM), path.encode(), os.RTLD_NOW)
        libraries = ctypes.CDLL(path), ctypes.CDLL(path, handle=apart)
    _mapping, addresses = every_second_page(1000)
    with mpool.Runtime([do_nothing()], monitor="hooks", max_idle_bytes=None) as runtime:
        runtime.pool().register_many(addresses, PAGE).release()
        for name, measure in LOOPS.items():
            sides = [
                timed(lambda loop=library[name]: loop(ctypes.c_long(ROUNDS)), ROUNDS) for library in libraries
            ]
            row(f"{measure}, with hooks: without", *best_of(*sides, repeats=REPEATS), "ns", at_most=1.05)
        assert runtime.pool().stats().regions == len(addresses)
