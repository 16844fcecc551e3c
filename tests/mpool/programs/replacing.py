"""Every way of replacing pages that libc offers, with the bytes that io_uring moves as the oracle.

Each way is given a route to Linux. It yields an address twice, with other pages behind it the second time. A hole is
filled by a call that no hook sees, so that only the call under test can have told the cache. An older Linux refuses
some of the advice, and the pages then stay.
"""

import ctypes
import mmap
import os

from memory import MAP_FIXED, MREMAP_FIXED, MREMAP_MAYMOVE, bytes_seen_by, libc, map_pages, touch
from mpool._base.libc import memory_file
from mpool._native.layout import SYSTEM_CALLS
from support import PAGE

IS_X86 = os.uname().machine == "x86_64"
NUMBERS = SYSTEM_CALLS._asdict() | {"shmdt": 67 if IS_X86 else 197, "pidfd_open": 434}
READ_WRITE, PRIVATE = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
MREMAP_DONTUNMAP, MAP_FIXED_NOREPLACE, SHM_REMAP = 4, 0x100000, 0o40000
MADV_DONTNEED_LOCKED, MADV_GUARD_INSTALL, MADV_GUARD_REMOVE = 24, 102, 103
HELPER = os.environ["HOOKED_LIBRARY"]  # It is built from freshness/hooked.c.
helper = ctypes.CDLL(HELPER)
Call = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * 7)


def count_of(name):
    return ctypes.c_long.in_dll(helper, name).value


def by_wrapper(name, *arguments):
    if not hasattr(libc, name):
        return by_syscall(name, *arguments)
    return Call((name, libc))(*[*arguments, *[0] * 7][:7])


def by_syscall(name, *arguments):
    return Call(("syscall", libc))(*[NUMBERS[name], *arguments, *[0] * 7][:7])


def inline(name, *arguments):
    return Call(("inline_call", helper))(*[NUMBERS[name], *arguments, *[0] * 7][:7])


def try_to_refill(address):
    return inline("mmap", address, PAGE, READ_WRITE, PRIVATE | MAP_FIXED_NOREPLACE, -1) == address


def refill(address):
    assert try_to_refill(address)
    return address


def middle_page():
    return map_pages(3) + PAGE


def munmap(call):
    yield (address := middle_page())
    call("munmap", address, PAGE)
    yield refill(address)


def map_fixed(call):
    yield (address := middle_page())
    yield call("mmap", address, PAGE, READ_WRITE, PRIVATE | MAP_FIXED, -1)


def mremap_shrinks(call):
    yield (address := middle_page())
    call("mremap", address - PAGE, 2 * PAGE, PAGE)
    yield refill(address)


def mremap_grows_and_moves(call):
    yield (address := middle_page())
    assert call("mremap", address, PAGE, 9 * PAGE, MREMAP_MAYMOVE) not in (address, -1)
    yield refill(address)


def mremap_leaves_it_empty(call):
    yield (address := middle_page())
    call("mremap", address, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_DONTUNMAP)
    yield address


def mremap_away(call):
    yield (address := middle_page())
    call("mremap", address, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, middle_page())
    yield refill(address)


def mremap_onto(call):
    yield (address := middle_page())
    yield call("mremap", middle_page(), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, address)


def dontneed(call):
    yield (address := middle_page())
    call("madvise", address, PAGE, mmap.MADV_DONTNEED)
    yield address


def dontneed_locked(call):
    yield (address := middle_page())
    call("madvise", address, PAGE, MADV_DONTNEED_LOCKED)
    yield address


def guard(call):
    yield (address := middle_page())
    call("madvise", address, PAGE, MADV_GUARD_INSTALL)
    inline("madvise", address, PAGE, MADV_GUARD_REMOVE)
    yield address


def process_madvise(call):
    yield (address := middle_page())
    process, ranges = by_syscall("pidfd_open", os.getpid()), (ctypes.c_size_t * 2)(address, PAGE)
    call("process_madvise", process, ctypes.addressof(ranges), 1, mmap.MADV_DONTNEED)
    os.close(process)
    yield address


def brk(call):
    while True:
        address = -(-by_wrapper("sbrk", 3 * PAGE) // PAGE) * PAGE
        end = inline("brk", 0)
        yield address
        if inline("brk", 0) == end:  # Otherwise malloc has put something above it.
            break
    call("brk", address), call("brk", end)
    yield address


def attach(call, address, flags):
    segment = libc.shmget(0, PAGE, 0o1600)
    address = call("shmat", segment, address, flags)
    libc.shmctl(segment, 0, None)
    return address


def shmat_over_it(call):
    yield (address := middle_page())
    yield attach(call, address, SHM_REMAP)


def dlclose(_):
    for _attempt in range(5):
        name = f"{HELPER}.{os.getpid()}"
        with open(HELPER, "rb") as original, open(name, "wb") as copy:
            copy.write(original.read())
        library = ctypes.CDLL(name)
        os.unlink(name)
        yield (address := ctypes.addressof(ctypes.c_char.in_dll(library, "zeroed_data")) + (1 << 19) & -PAGE)
        libc.dlclose(ctypes.c_void_p(library._handle))
        # This hole is large, so an allocator in this thread or another may have put an arena there already.
        if try_to_refill(address):
            yield address
            return
    raise AssertionError("dlclose never left a hole")


def shmdt(call):
    yield (address := attach(call, 0, 0))
    call("shmdt", address)
    yield refill(address)


def shared_pages(file=-1):
    return libc.mmap(0, 2 * PAGE, READ_WRITE, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS * (file < 0), file, 0)


def remove(call):
    yield (address := shared_pages())
    call("madvise", address, PAGE, mmap.MADV_REMOVE)
    yield address


def remap_file_pages(call):
    yield (address := shared_pages())
    call("remap_file_pages", address, PAGE, 0, 1)
    yield address


def emptied_by_another_process(punches_a_hole):
    with open(memory_file("changed"), "r+b") as file:
        file.truncate(2 * PAGE)
        yield (address := shared_pages(file.fileno()))
        assert helper.empty_in_a_child(file.fileno(), ctypes.c_long(2 * PAGE), punches_a_hole) == 0
        yield address


def another_process_truncates(_):
    return emptied_by_another_process(punches_a_hole=False)


def another_process_punches_a_hole(_):
    return emptied_by_another_process(punches_a_hole=True)


TO_A_FIXED_ADDRESS = [mremap_leaves_it_empty, mremap_away, mremap_onto]
WITH_NO_EVENT = [guard, shmat_over_it]  # userfaultfd does not see these.
IN_PRIVATE_MEMORY = [
    *(munmap, map_fixed, mremap_shrinks, mremap_grows_and_moves, *TO_A_FIXED_ADDRESS),
    *(dontneed, dontneed_locked, process_madvise, brk, dlclose, *WITH_NO_EVENT),
]
IN_SHARED_MEMORY = [
    shmdt,
    remove,
    remap_file_pages,
    another_process_truncates,
    another_process_punches_a_hole,
]


def is_fresh(pool, address):
    ctypes.memmove(address, text := os.urandom(8), 8)
    with pool.register_range(address, PAGE) as registration:
        return bytes_seen_by(pool, registration, 8) == text


def try_every_way(pool, routes=(by_wrapper, by_syscall), *, but=()):
    """Fails if old bytes move. Returns "hits" if private memory was hit before every change, or "misses" if never."""
    outcomes = set()
    for way in IN_PRIVATE_MEMORY + IN_SHARED_MEMORY:
        for call in routes if way not in but else ():
            for turn, address in enumerate(way(call)):
                assert is_fresh(pool, address), f"old bytes moved after {way.__name__}, {call.__name__}"
                if turn == 0 and way in IN_PRIVATE_MEMORY:
                    outcomes.add("hits" if touch(pool, address, PAGE) else "misses")
    return " and ".join(sorted(outcomes))
