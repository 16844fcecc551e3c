import errno
import mmap
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import btl
from btl._core.registry import make
from btl._transports.uring.slots import SlotTable
from driven import run_program
from support import PAGE


def slots(fd):
    listing = Path(f"/proc/self/fdinfo/{fd}").read_text()
    # An empty slot has no bytes, or is at the address -1.
    found = re.findall(r"^ *(\d+): (0x(?!f{16})\w+)/([1-9]\d*)$", listing, re.M)
    return {int(slot): (int(address, 16), int(nbytes)) for slot, address, nbytes in found}


def wait_for_transfers(device, count):
    deadline = time.monotonic() + 10
    while len(device._results) < count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.fixture
def device():
    component = make("uring")
    try:
        yield component.open()[0]
    except btl.UnavailableError as error:
        pytest.skip(str(error))
    component.close()


@pytest.fixture
def pipe():
    ends = os.pipe()
    yield ends
    for end in ends:
        os.close(end)


def test_the_kernel_lists_what_is_registered(device, pages):
    first, second = device.register(pages.request(0, 2)), device.register(pages.request(1, 3))
    assert slots(device.fileno()) == {
        first.local: (pages.at(0), 2 * PAGE),
        second.local: (pages.at(1), 3 * PAGE),
    }
    device.deregister(first)
    assert list(slots(device.fileno())) == [second.local]


def test_close_unpins_though_someone_holds_the_ring_and_leaves_no_descriptor(pages, pipe):
    before = os.listdir("/proc/self/fd")
    (device,) = make("uring").open()
    key = device.register(pages.request())
    device.write_fixed(pipe[1], pages.address, 1, key)
    copy = os.dup(device.fileno())
    device.close()
    assert slots(copy) == {}
    os.close(copy)
    assert os.listdir("/proc/self/fd") == before
    for call in device.fileno, lambda: device.register(pages.request()), lambda: device.deregister(key):
        with pytest.raises(btl.TransportError, match="closed"):
            call()


def test_bytes_move_at_offsets_and_a_stale_slot_moves_the_old_ones(device, pages, tmp_path):
    key = device.register(pages.request())
    pages.write(b"old")
    with open(tmp_path / "file", "w+b") as file:
        assert device.write_fixed(file.fileno(), pages.address, 3, key, offset=2) == 3
        assert device.read_fixed(file.fileno(), pages.address + 3, 100, key, offset=3) == 2
        assert pages.read(5) == b"oldld"
        pages.remap(0)
        pages.write(b"new")
        device.write_fixed(file.fileno(), pages.address, 3, key, offset=5)
        device.write_fixed(file.fileno(), pages.address, 3, device.register(pages.request()), offset=8)
        assert file.read() == b"\0\0oldoldnew"


def test_an_old_key_does_not_reach_its_slots_next_tenant(device, pages, pipe):
    old = device.register(pages.request())
    device.deregister(old)
    assert device.register(pages.request()).local == old.local
    for call in lambda: device.deregister(old), lambda: device.write_fixed(pipe[1], pages.address, 1, old):
        with pytest.raises(btl.TransportError, match="not registered"):
            call()


def test_bad_ranges_are_explained_and_are_no_exhaustion(device, pages, pipe):
    pages.protect(1, mmap.PROT_READ)
    with pytest.raises(btl.TransportError, match="writable") as caught:
        device.register(pages.request(0, 2))
    assert (caught.type, caught.value.status) == (btl.TransportError, errno.EFAULT)
    assert slots(device.fileno()) == {}
    with pytest.raises(ValueError, match="empty"):
        device.register(btl.Request(0, 0, btl.Access.NONE))
    with pytest.raises(btl.TransportError, match="inside the key's region"):
        device.write_fixed(pipe[1], pages.at(1), 1, device.register(pages.request()))


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_full_table_is_exhaustion(device, pages, monkeypatch, is_whole):
    if not is_whole:
        monkeypatch.setattr("btl._transports.uring.slots.RING_SLOTS", 8)
        device.max_regions, device._slots = 8, SlotTable(device._ring)
    elif os.geteuid():
        pytest.skip("the whole table is past an ordinary user's RLIMIT_MEMLOCK")
    request = pages.request()
    keys = [device.register(request) for _ in range(device.max_regions)]
    with pytest.raises(btl.ExhaustedError, match="slots"):
        device.register(request)
    device.deregister(keys[5])
    assert device.register(request).local == keys[5].local


def test_waiting_reads_block_nobody_and_get_their_own_results(device, pages):
    key, pipes = device.register(pages.request(0, 2)), [os.pipe() for _ in range(40)]
    pages.write(b"x" * 40)
    with ThreadPoolExecutor(len(pipes)) as threads:
        reads = [threads.submit(device.read_fixed, source, pages.at(1), 99, key) for source, _ in pipes]
        try:
            wait_for_transfers(device, len(pipes))
            for count, (_, sink) in enumerate(pipes, 1):
                assert device.write_fixed(sink, pages.address, count, key) == count
            assert [read.result(10) for read in reads] == list(range(1, 41))
        finally:
            device.close()
    for ends in pipes:
        os.close(ends[0])
        os.close(ends[1])


def test_close_cancels_a_waiting_read(device, pages, pipe):
    key = device.register(pages.request())
    with ThreadPoolExecutor(1) as threads:
        read = threads.submit(device.read_fixed, pipe[0], pages.address, 4, key)
        wait_for_transfers(device, 1)
        device.close()
        os.write(pipe[1], b"late")
        with pytest.raises(btl.TransportError, match="closed"):
            read.result(10)
    assert pages.read(4) == bytes(4)


def test_an_interrupted_read_never_lands(device, pages, pipe):
    key = device.register(pages.request())
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            device.read_fixed(pipe[0], pages.address, 4, key)
    finally:
        signal.signal(signal.SIGALRM, previous)
    os.write(pipe[1], b"late")
    device.write_fixed(pipe[1], pages.at(0) + 8, 1, key)
    assert pages.read(4) == bytes(4)


def test_a_forked_child_drops_the_ring_and_leaves_its_parents_pins(device):
    result = run_program("forked_ring")
    assert (result.stdout, result.stderr) == ("keptkept", "")


def test_a_transfer_inside_the_start_of_another_is_refused_and_spoils_nothing(device):
    result = run_program(
        "nested_transfer",
        timeout=20,
    )
    assert (result.stdout, result.stderr) == (f"0 {errno.EDEADLK}\n", "")


def test_ctrl_c_while_the_ring_opens_leaves_no_descriptor(device):
    result = run_program("interrupted_ring")
    assert (result.stdout, result.stderr) == ("0\n", "")
