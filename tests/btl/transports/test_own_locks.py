"""The program's own mlock and mlockall beside the mlock transport. Linux's flags for each page are the oracle."""

import ctypes
import errno
import itertools
import random
from pathlib import Path

import pytest

import btl
from btl._core.registry import make
from btl._spi import resume_deregister_of
from btl._transports.mlock import ownership
from driven import run_program
from interrupting import interrupted
from support import PAGE

MLOCK_ONFAULT = 1
libc = ctypes.CDLL(None)
libc.mlock2.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
libc.munlock.argtypes = [ctypes.c_size_t] * 2
libc.mincore.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_char_p]


def flags_by_page(pages):
    found = {}
    for words in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not words[0].endswith(":"):
            low, high = ((int(edge, 16) - pages.address) // PAGE for edge in words[0].split("-"))
        elif words[0] == "VmFlags:":
            found |= dict.fromkeys(range(max(low, 0), min(high, pages.COUNT)), words)
    return found


def locked(pages):
    return {page for page, flags in flags_by_page(pages).items() if "lo" in flags}


def lock(pages, first, count, flags=0):
    assert libc.mlock2(pages.at(first), count * PAGE, flags) == 0
    return set(range(first, first + count))


@pytest.fixture
def device(pages):
    (device,) = make("mlock").open()
    yield device
    device.close()
    libc.munlock(pages.address, pages.COUNT * PAGE)


@pytest.mark.parametrize("listed_from", [0, 256], ids=["by-mapping", "by-page"])
def test_what_is_locked_is_the_union_of_the_programs_pages_and_ours(device, pages, monkeypatch, listed_from):
    monkeypatch.setattr(ownership, "_PAGES_WORTH_A_LISTING", listed_from)
    chance, held, theirs = random.Random(1), [], set()
    for _ in range(120):
        first, count = chance.randrange(44), chance.randint(1, 20)
        ours = {page for _, covered in held for page in covered}
        if held and chance.random() < len(held) / 4:
            device.deregister(held.pop(chance.randrange(len(held)))[0])
        elif chance.random() < 0.5:
            held.append((device.register(pages.request(first, count)), range(first, first + count)))
        else:
            for page in set(range(first, first + count // 2)) - ours:
                if count % 3:
                    theirs |= lock(pages, page, 1, chance.choice([0, MLOCK_ONFAULT]))
                else:
                    libc.munlock(pages.at(page), PAGE)
                    theirs.discard(page)
        assert locked(pages) == theirs.union(*(covered for _, covered in held))
    device.close()
    assert locked(pages) == theirs != set()


def test_a_lock_on_fault_keeps_its_flag_and_the_pages_come_in(device, pages):
    lock(pages, 0, 8, MLOCK_ONFAULT)
    before, key = flags_by_page(pages), device.register(pages.request(2, 4))
    assert libc.mincore(pages.at(2), 4 * PAGE, resident := ctypes.create_string_buffer(4)) == 0
    assert resident.raw == b"\1" * 4
    device.deregister(key)
    assert flags_by_page(pages) == before


@pytest.mark.parametrize("bad_page", [3, 9], ids=["in-its-lock", "behind-it"])
def test_a_failed_register_spares_the_programs_lock(device, pages, bad_page):
    theirs = lock(pages, 2, 3)
    pages.protect(bad_page, 0)
    with pytest.raises(btl.TransportError, match="PROT_NONE") as caught:
        device.register(pages.request(0, 12))
    assert caught.value.status == errno.EFAULT and locked(pages) == theirs


def test_with_no_listing_of_mappings_each_page_is_asked_about(device, pages, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(ownership, "_PAGES_WORTH_A_LISTING", 0)
    monkeypatch.setattr(ownership, "open", refuse, raising=False)
    theirs = lock(pages, 2, 3)
    key = device.register(pages.request(0, 12))
    assert locked(pages) == set(range(12))
    device.deregister(key)
    assert locked(pages) == theirs


def test_an_interrupt_at_any_point_spares_the_programs_lock(device, pages):
    theirs = lock(pages, 2, 1) | lock(pages, 4, 3)
    for point in itertools.count():
        keys = []

        def register_and_deregister(keys=keys):
            keys.append(device.register(pages.request(1, 4)))
            device.deregister(keys[0])

        was_reached = interrupted(point, register_and_deregister)
        for key in keys:
            resume_deregister_of(device)(key)
        assert locked(pages) == theirs, point
        if not was_reached:
            break
    assert point > 20


@pytest.mark.parametrize(
    ("steps", "outcomes"),
    [
        ("map current+onfault register release", "True"),
        ("future+onfault map register release", "True"),
        ("future map register release", "True"),
        ("map future register release", "False"),
        ("map register current+onfault release", "True"),
        ("map register current+onfault release map register release", "True False"),
        ("current+onfault map register current+onfault release", "True"),
        ("map register current+onfault release munlockall register release", "True False"),
    ],
)
def test_mlockall_survives_and_our_own_locks_still_end(steps, outcomes):
    result = run_program("own_locks", *steps.split())
    if "refused" in result.stderr:
        pytest.skip("mlockall needs CAP_IPC_LOCK, or a large RLIMIT_MEMLOCK")
    assert (result.stdout.split(), result.stderr) == (outcomes.split(), "")
