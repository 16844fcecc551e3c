"""Takes steps that load libraries which patch libc, and prints what the cache does in between.

Usage: beside_patchers.py STEP...

userfaultfd is blocked. `check` prints whether an idle region was hit. It fails if io_uring moves old bytes, also
through a region that was made before the steps since the last check.
"""

import ctypes
import mmap
import os
import sys
import threading
import warnings

from surroundings import block_system_call

import mpool
from memory import bytes_seen_by, libc, map_pages, touch
from mpool._freshness.hooks import why_unavailable
from mpool._freshness.userfaultfd import _USERFAULTFD
from support import PAGE

MUNMAP = ctypes.cast(getattr(libc, "__munmap"), ctypes.c_void_p).value
PRISTINE = ctypes.string_at(MUNMAP, 16)
ADDRESS = map_pages(1, at=1 << 44)
kept = {}


def start(monitor):
    try:
        kept["runtime"] = mpool.Runtime("uring", monitor=monitor)
    except mpool.MpoolError as error:
        print(error)


def hooks():
    start("hooks")


def auto():
    start("auto")


def finalize():
    assert kept.pop("runtime").finalize().ok


def check():
    pool = kept["runtime"].pool()
    for _ in range(2):
        libc.munmap(ADDRESS, PAGE)
        ctypes.memmove(map_pages(1, at=ADDRESS), text := os.urandom(8), 8)
        with pool.register_range(ADDRESS, PAGE) as registration:
            assert bytes_seen_by(pool, registration, 8) == text
    print("hit" if touch(pool, ADDRESS, PAGE) else "miss")


def is_patched():
    print("pristine" if ctypes.string_at(MUNMAP, 16) == PRISTINE else "patched")


def ask():
    print(why_unavailable())


def versions():
    with open("/proc/self/maps") as maps:
        print(*{"wheel" if "/libucx/" in line else "system" for line in maps if "/libuc" in line})


def ucx():
    kept["ucx"] = ctypes.CDLL("libucs.so.0")


def dlclose():
    libc.dlclose(ctypes.c_void_p(kept.pop("ucx")._handle))


def transport():
    with mpool.Runtime("ucx", cache="held") as runtime:
        runtime.pool().register(bytearray(PAGE)).release()


def nixl():
    from nixl_cu12 import nixl_agent

    kept["nixl"] = nixl_agent("agent")


def mpi():
    from mpi4py import MPI

    kept["mpi"] = MPI
    assert ctypes.CDLL("libopen-pal.so.40", os.RTLD_NOLOAD).opal_mem_hooks_support_level(), "it did not patch"


def mpi_finalize():
    kept["mpi"].Finalize()


def overwrite(code):
    assert libc.mprotect(MUNMAP & -PAGE, 2 * PAGE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC) == 0
    ctypes.memmove(MUNMAP, code, len(code))


def unpatch():
    kept["patch"] = ctypes.string_at(MUNMAP, 16)
    overwrite(PRISTINE)


def repatch():
    overwrite(kept["patch"])


def stranger():
    """A patch that nobody reports for: `push 11; pop rax` in place of `mov eax, 11`."""
    overwrite(bytes.fromhex("6a0b589090") + PRISTINE[5:])


def thread_in_a_hook():
    thread = threading.Thread(target=ctypes.CDLL("libucm.so.0").ucm_event_enter)
    thread.start(), thread.join()


def fork():
    """The child takes the remaining steps, and then the parent does."""
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    elif "runtime" in kept:
        libc.munmap(ADDRESS, PAGE)
        auto()


def exit_at_once():
    """NIXL's wheel crashes in its own exit handlers where there is no GPU."""
    os._exit(0)


def churn():
    """Threads go on unmapping while Python ends."""

    def work():
        while True:
            libc.free(libc.malloc(40 << 20))

    for _ in range(2):
        threading.Thread(target=work, daemon=True).start()


sys.stdout.reconfigure(line_buffering=True)
warnings.simplefilter("always", RuntimeWarning)
warnings.showwarning = lambda message, *_: "hooks have stopped" in str(message) and print("warning")
block_system_call(_USERFAULTFD[os.uname().machine])
for step in sys.argv[1:]:
    globals()[step]()
