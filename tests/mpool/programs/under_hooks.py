"""What the cache does with default settings, where userfaultfd is blocked. Each case prints what it found.

Usage: under_hooks.py CASE...
"""

import ctypes
import mmap
import os
import sys

import replacing
from replacing import count_of, helper, is_fresh, try_every_way
from surroundings import block_system_call

import mpool
from interrupting import interrupted
from memory import MREMAP_MAYMOVE, libc, map_pages, touch, wait_until
from mpool._freshness import machine_code, patches
from mpool._freshness.hooks import hooks_monitor
from mpool._native import layout
from mpool._state.tables import process_tables
from support import PAGE

MUNMAP, PR_SET_MDWE = patches.libc_address("munmap"), 65
HEADER = process_tables().header
LOCK = ctypes.c_size_t(ctypes.addressof(HEADER) + layout.ProcessTables.lock.offset)


def cached_page(pool):
    address = replacing.middle_page()
    assert is_fresh(pool, address) and touch(pool, address, PAGE)
    return address


def every_way(pool):
    print(try_every_way(pool))


def every_way_that_valgrind_knows(pool):
    unknown = [replacing.process_madvise, replacing.remap_file_pages, replacing.mremap_leaves_it_empty]
    print(try_every_way(pool, but=[*unknown, replacing.brk]))


def why_not(_):
    print(hooks_monitor().install())


def mprotect(pool):
    for call in (replacing.by_wrapper, replacing.by_syscall):
        address = cached_page(pool)
        call("mprotect", address, PAGE, replacing.READ_WRITE)
        assert touch(pool, address, PAGE)
        with pool.register_range(address, PAGE):  # Its holder is not at fault, since the pages stay.
            call("mprotect", address, PAGE, mmap.PROT_READ)
        try:
            print(touch(pool, address, PAGE))
        except mpool.RegistrationError:
            print("refused")


def growing_in_place(pool):
    """The last page of a mapping, and that of the heap, is held while it grows."""
    address = replacing.middle_page()
    libc.munmap(address + PAGE, PAGE)
    with pool.register_range(address, PAGE):
        assert libc.mremap(address, PAGE, 2 * PAGE, MREMAP_MAYMOVE, 0) == address
        print(touch(pool, address, PAGE))
    with pool.register_range(address := replacing.by_wrapper("sbrk", 100), 100):
        replacing.by_wrapper("sbrk", PAGE)
        print(touch(pool, address, 100))


def with_the_lock_held(pool):
    """A hook that wanted the lock could not have it, and would give up every region."""
    address, other = cached_page(pool), cached_page(pool)
    helper.discard_holding(LOCK, ctypes.c_size_t(address + PAGE))
    print(touch(pool, other, PAGE))
    helper.discard_holding(LOCK, ctypes.c_size_t(address))
    print(is_fresh(pool, address), touch(pool, address, PAGE))


def in_signal_handlers(pool):
    address, checked, microseconds = cached_page(pool), 0, 300
    while count_of("events") < 300 or checked < 300:
        helper.discard_on_a_timer(ctypes.c_size_t(address), ctypes.c_long(microseconds))
        checked_before = checked
        for _ in range(50):
            before, was_fresh = count_of("rounds"), is_fresh(pool, address)
            if count_of("events") == before:  # No handler was running, on any thread.
                assert was_fresh
                checked += 1
        # About half of the turns are to meet a signal, however slow the machine is.
        microseconds = (
            min(microseconds * 2, 999_999) if checked - checked_before < 25 else microseconds // 2 + 20
        )
    helper.discard_on_a_timer(ctypes.c_size_t(address), ctypes.c_long(0))
    wait_until(lambda: count_of("events") == count_of("rounds"))
    print(is_fresh(pool, address), touch(pool, address, PAGE), flush=True)
    os._exit(0)  # The report would blame the handler, which also discarded the page while it was held.


def in_children(pool):
    address = cached_page(pool)
    assert helper.discard_in_a_child(LOCK, ctypes.c_size_t(address), False) == 0
    print(touch(pool, address, PAGE))
    assert helper.discard_in_a_child(LOCK, ctypes.c_size_t(address), True) == 0
    print(is_fresh(pool, address), flush=True)
    if (child := os.fork()) == 0:
        libc.munmap(address, PAGE)
        with mpool.Runtime("uring") as own:
            print(try_every_way(own.pool()), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def after_finalize(pool):
    address = cached_page(pool)
    assert runtime.finalize().ok
    map_pages(1, at=address)
    with mpool.Runtime("uring") as second:
        print(is_fresh(second.pool(), address))
        print(try_every_way(second.pool()))


def at_exit(pool):
    """Threads go on mapping while Python ends, with regions in the cache."""
    cached_page(pool)
    helper.start_mapping(2)
    wait_until(lambda: count_of("rounds") > 100)
    print(count_of("failures"))
    sys.exit()


def interrupt_the_installing(_):
    point = 0
    while interrupted(point, hooks_monitor().install):
        point += 1 + point // 30
    print(point > 100)


def forbid_new_code(_):
    assert libc.prctl(PR_SET_MDWE, 1, 0, 0, 0) == 0


def forbid_mremap(_):
    block_system_call(layout.SYSTEM_CALLS.mremap)
    replacing.IN_PRIVATE_MEMORY[:] = [
        way for way in replacing.IN_PRIVATE_MEMORY if "mremap" not in way.__name__
    ]


def hide_a_site(_):
    machine = machine_code.ARCHITECTURES[os.uname().machine]
    sites = machine.sites
    machine.sites = lambda *code: (site for site in sites(*code) if site.number != layout.SYSTEM_CALLS.brk)


def is_patched(_):
    code = patches._code_of(patches.read_maps(), MUNMAP, frozenset())
    print(
        "pristine"
        if code.read(code.start, code.end).startswith(code.in_file(code.start, code.end))
        else "patched"
    )


def overwrite(code):
    """As a debugger does, with no call that a hook could see."""
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), code, MUNMAP)


def remove_the_patch(_):
    overwrite(PRISTINE)


def patch_as_a_stranger(_):
    """`push 11; pop rax` takes the place of `mov eax, 11`, so the call is made, and cannot be recognized."""
    overwrite(PRISTINE.replace(b"\xb8\x0b\0\0\0", b"\x6a\x0b\x58\x90\x90"))


def patch_as_gvisor(_):
    table = map_pages(1, at=0x60000)
    place = MUNMAP + PRISTINE.index(original := b"\xb8\x0b\0\0\0\x0f\x05")
    back = b"\x48\xb9" + (place + 7).to_bytes(8, "little") + b"\xff\xe1"  # Through rcx.
    ctypes.memmove(table, trap := (table + 8).to_bytes(8, "little") + original + back, len(trap))
    libc.mprotect(table, PAGE, mmap.PROT_READ | mmap.PROT_EXEC)
    overwrite(PRISTINE.replace(original, b"\xff\x24\x25" + table.to_bytes(4, "little")))


def keep_a_page(pool):
    kept.append(cached_page(pool))


def replace_that_page(pool):
    libc.munmap(address := kept.pop(), PAGE)
    print(is_fresh(pool, replacing.refill(address)))


PRISTINE, kept = ctypes.string_at(MUNMAP, 16), []
replacing.block_userfaultfd()
runtime = mpool.Runtime("uring")
for case in sys.argv[1:]:
    globals()[case](runtime.pool())
assert runtime.finalize().ok
