"""Takes steps that load libraries which patch libc too, with default settings and with userfaultfd blocked.

Usage: beside_patchers.py STEP...

`ours` fails if io_uring moves old bytes, also through a region from before the last step. It prints whether idle
regions are hit. `theirs` prints whether the other library still hears of an unmap.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import replacing
from replacing import count_of, helper, is_fresh

import mpool
from confining import USERFAULTFD, block_system_call
from memory import libc, map_pages
from support import PAGE

ADDRESS = replacing.middle_page()
UCM_EVENT_VM_UNMAPPED = 1 << 17
kept = {"news": lambda: count_of("events"), "but": []}


def ours():
    pool = (kept.get("runtime") or kept.setdefault("runtime", mpool.Runtime("uring"))).pool()
    libc.munmap(ADDRESS, PAGE)
    assert is_fresh(pool, replacing.refill(ADDRESS))
    outcome = replacing.try_every_way(pool, but=kept["but"])
    replacing.try_every_way(pool, [replacing.by_syscall])
    assert is_fresh(pool, ADDRESS)
    print(f"ours: {outcome}")


def theirs():
    page, before = map_pages(1), kept["news"]()
    libc.munmap(page, PAGE)
    print("theirs:", "deaf" if kept["news"]() == before else "heard")


def listen_to_ucx():
    """Its registration cache subscribes in the same way."""
    [path] = set(re.findall(r"/\S*/libucm[-.]\S*", Path("/proc/self/maps").read_text()))
    assert ctypes.CDLL(path).ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED, 0, helper.count_event, None) == 0
    kept["but"] = replacing.TO_A_FIXED_ADDRESS  # Some versions' hooks drop the last argument of mremap.


def ucx():
    ctypes.CDLL(os.environ.get("UCS_LIBRARY", "libucs.so.0"))
    listen_to_ucx()


def nixl():
    from nixl_cu12 import nixl_agent

    kept["nixl"] = nixl_agent("agent")
    listen_to_ucx()


def start_mpi():
    from mpi4py import MPI

    kept["mpi"] = MPI


def mpich():
    start_mpi()
    listen_to_ucx()


def openmpi():
    start_mpi()
    opal = ctypes.CDLL("libopen-pal.so.40", os.RTLD_NOLOAD)
    assert opal.opal_mem_hooks_register_release(helper.count_event, None) == 0


def mpi_finalize():
    kept["mpi"].Finalize()


def libfabric():
    """Only the providers for RDMA adapters start its hooks. So this makes a cache as they do."""
    library = ctypes.CDLL(path := os.environ["FABRIC_LIBRARY"])
    symbols = subprocess.check_output(["nm", "--defined-only", path], text=True).splitlines()
    offsets = {name.partition("@")[0]: int(offset, 16) for offset, _, name in map(str.split, symbols)}
    base = ctypes.cast(library.fi_version, ctypes.c_void_p).value - offsets["fi_version"]
    library.fi_getparams(ctypes.byref(ctypes.c_void_p()), ctypes.byref(ctypes.c_int()))  # This starts it.
    monitors = (ctypes.c_size_t * 32)(base + offsets["memhooks"])
    cache = (ctypes.c_char * PAGE).from_address(map_pages(1))
    make_cache = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(base + offsets["ofi_mr_cache_init"])
    assert make_cache(None, monitors, cache) == 0
    kept["news"] = lambda: cache.raw  # It counts what it is told.
    kept["but"] = replacing.TO_A_FIXED_ADDRESS


def exit_at_once():
    """NIXL's wheel crashes in its own exit handlers where there is no GPU."""
    sys.stdout.flush()
    os._exit(0)


sys.stdout.reconfigure(line_buffering=True)
block_system_call(USERFAULTFD)
for step in sys.argv[1:]:
    globals()[step]()
