"""Real memory and plain transports for the tests of mpool."""

import ctypes
import itertools
import mmap
import os
import re
import time
from pathlib import Path

import btl
from mpool._base.libc import memory_file
from support import PAGE

MAP_FIXED, MREMAP_MAYMOVE, MREMAP_FIXED = 0x10, 1, 2
FAKE = 1 << 40  # An address for cache="manual", where nothing is dereferenced or watched.

libc = ctypes.CDLL(None, use_errno=True)  # Its calls release the GIL.
for _name in ("mmap", "mremap", "malloc", "realloc"):
    getattr(libc, _name).restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.mremap.argtypes = [*[ctypes.c_size_t] * 3, ctypes.c_int, ctypes.c_size_t]
libc.munmap.argtypes = libc.realloc.argtypes = [ctypes.c_size_t] * 2
libc.madvise.argtypes = libc.mprotect.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
libc.malloc.argtypes = libc.free.argtypes = [ctypes.c_size_t]


def map_pages(pages, at=0, flags=0):
    flags |= mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (MAP_FIXED if at else 0)
    address = libc.mmap(at, pages * PAGE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    assert address != -1, os.strerror(ctypes.get_errno())
    return address


def private_map(pages):
    return mmap.mmap(-1, pages * PAGE, flags=mmap.MAP_PRIVATE)


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def is_mapped(address):
    return libc.madvise(address & -PAGE, PAGE, mmap.MADV_NORMAL) == 0


def pinned_slots(device):
    """The kernel's list of the ring's slots, as (address, nbytes). An empty one has no bytes, or is at -1."""
    listing = Path(f"/proc/self/fdinfo/{device.fileno()}").read_text()
    return [
        (int(address, 16), int(nbytes))
        for address, nbytes in re.findall(r"\d+: 0x(?!f{16})(\w+)/(\d+)", listing)
        if int(nbytes)
    ]


def bytes_seen_by(pool, registration, nbytes=64):
    """What the kernel reads through the registration's key."""
    file = memory_file("seen")
    try:
        pool.device.write_fixed(file, registration.address, nbytes, registration.key)
        return os.pread(file, nbytes, 0)
    finally:
        os.close(file)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.001)


def counting(name="counting", **traits):
    """A device that does nothing. Its keys count its registers."""
    keys = itertools.count(1)
    return btl.from_functions(name, lambda request: next(keys), lambda key: None, **traits)


def simulated(name="sim", **options):
    return btl.Simulated(name, devices={"0": 1}, **options)


def check_inventory(runtime, sims):
    """Its bytes are those that the transports have, and the figures are its sums."""
    rows, stats = runtime.inventory(), runtime.stats()

    def nbytes(*states):
        return sum(row.nbytes for row in rows if row.state in states)

    live = sum(region.nbytes for sim in sims for region in sim.live)
    assert sum(row.nbytes for row in rows) == stats.registered_bytes == live
    figures = stats.held_bytes, stats.idle_bytes, stats.viewed_bytes
    assert figures == (nbytes("held", "permanent", "pinned"), nbytes("idle"), nbytes("viewed"))
    return {(row.state, row.label): (row.count, row.nbytes) for row in rows}


def calls_of(component, *names):
    return [call for call in component.calls if call.name in names]


def touch(pool, address, nbytes, **options):
    """Registers and releases. Returns whether it was a hit."""
    before = pool.stats().hits
    pool.register_range(address, nbytes, **options).release()
    return pool.stats().hits > before


def become_unprivileged(memlock):
    """In a child that has started a runtime before, so that all that it needs is loaded."""
    import resource

    resource.setrlimit(resource.RLIMIT_MEMLOCK, (memlock, memlock))
    if os.geteuid() == 0:
        user = 40000 + os.getpid() % 20000  # io_uring counts a user's pins across processes.
        os.setgid(user)
        os.setuid(user)
        libc.prctl(4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, so that /proc/self stays ours.


class CApi:
    """mpool.h through ctypes."""

    def __init__(self, pool):
        _, self.cache, acquire, release, invalidate = (ctypes.c_size_t * 5).from_address(pool.c_api)
        word = ctypes.c_size_t
        self._acquire = ctypes.CFUNCTYPE(ctypes.c_int64, word, word, word, ctypes.c_uint32, ctypes.c_void_p)(
            acquire
        )
        self._release = ctypes.CFUNCTYPE(ctypes.c_int, word, ctypes.c_int64)(release)
        self._invalidate = ctypes.CFUNCTYPE(ctypes.c_int, word, word, word)(invalidate)

    def acquire(self, address, nbytes, flags=btl.Access.ALL):
        region = (ctypes.c_uint64 * 5)()
        ticket = self._acquire(self.cache, address, nbytes, flags, region)
        self.region = tuple(region)
        return ticket

    def release(self, ticket):
        return self._release(self.cache, ticket)

    def invalidate(self, address, nbytes):
        return self._invalidate(self.cache, address, nbytes)
