"""Devices that forbid overlap, and those that find a region by its address."""

import ctypes
import errno
import mmap
import random
import sys
import threading
import time

import numpy
import pytest

import btl
import mpool
from memory import FAKE, simulated, wait_until
from mpool._native.loader import native
from support import PAGE, MiB


class Driver:
    """Keeps books as CUDA does, and notes what was in a region's first bytes when it was deregistered."""

    def __init__(self, **traits):
        self.live, self.last_seen = {}, None
        self.component = btl.from_status_functions("cuda", self.register, self.deregister, **traits)

    def register(self, address, nbytes):
        if any(address < other + size and other < address + nbytes for other, size in self.live.items()):
            return 712
        self.live[address] = nbytes
        return 0

    def deregister(self, address):
        probe = bytearray(1)
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            try:
                memory.seek(address), memory.readinto(probe)
            except OSError:
                probe = None
        self.last_seen = probe
        return 0 if self.live.pop(address, None) else 713


def ones(library, nbytes):
    module = pytest.importorskip(library)
    return module.ones(nbytes, dtype=module.uint8)


def address_of(value):
    return value.ctypes.data if isinstance(value, numpy.ndarray) else value.data_ptr()


def loans(pool):
    return [index for index in pool._cache.regions() if native.noted_objects(index)[1] is not None]


def test_by_address_implies_no_overlap_and_an_alignment_of_one_unless_one_is_given():
    class Aligned(btl.Device):
        alignment = PAGE

    assert (btl.Device(by_address=True).overlap, btl.Device(by_address=True).alignment) == (False, 1)
    assert btl.Device(by_address=True, alignment=PAGE).alignment == Aligned(by_address=True).alignment == PAGE
    with pytest.raises(ValueError, match="overlap must be False with by_address"):
        btl.Device(by_address=True, overlap=True)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("mode", ["auto", "owner"])
@pytest.mark.parametrize("end", ["free", "resize", "last release"])
def test_a_region_is_the_whole_allocation_and_goes_before_its_memory(start, monitor, library, mode, end):
    driver = Driver(by_address=True)
    pool, value = (
        start(driver.component, cache=mode).pool(),
        ones(library, 64 * MiB + 3),
    )  # malloc unmaps this much.
    for part in (slice(10, 20), slice(MiB, None, 3), slice(None)):
        with pool.register(value[part]) as registration:
            assert registration.key == address_of(value)
    assert (driver.live, pool.stats().hits) == ({address_of(value): 64 * MiB + 3}, 2)
    if end == "resize":
        value.resize(1, refcheck=False) if library == "numpy" else value.untyped_storage().resize_(0)
    elif end == "free":
        del value
    else:
        with pool.register(value):
            del value
            pool._cache.table.has_work = 1  # So that the release goes through Python, which drops the object.
    assert (driver.live, driver.last_seen) == ({}, b"\1")


@pytest.mark.parametrize("mode", ["auto", "owner"])
@pytest.mark.parametrize("make", [lambda: bytearray(9000), lambda: mmap.mmap(-1, 9000, mmap.MAP_PRIVATE)])
def test_memory_whose_end_comes_unseen_is_not_kept_idle(start, monitor, mode, make):
    driver = Driver(by_address=True)
    pool, value = start(driver.component, cache=mode).pool(), make()
    with pool.register(memoryview(value)[5:9]) as part, pool.register(value) as entire:
        assert part.key == entire.key and list(driver.live.values()) == [9000]
    assert driver.live == {}
    pool.register_range(ctypes.addressof(ctypes.c_char.from_buffer(value)), 10).release()
    assert driver.live == {}


def test_by_address_splits_only_past_the_cap(start):
    driver = Driver(by_address=True, max_region_bytes=10_000)
    pool = start(driver.component, cache="owner").pool()
    with pool.register(numpy.ones(25_000, "uint8")) as registration:
        assert [segment.nbytes for segment in registration.segments] == [10_000, 10_000, 5000]
    with pool.register_range(FAKE, 100), pytest.raises(mpool.RegistrationError, match="two parts") as refused:
        pool.register_range(FAKE + 50, 100)
    assert refused.value.status == errno.EBUSY


@pytest.mark.parametrize("mode", ["auto", "owner", "manual"])
def test_without_overlap_a_region_goes_when_its_owner_ends(start, monitor, mode):
    caller, any_thread = Driver(), Driver(threading="serialized")
    pools = [start(driver.component, cache=mode).pool() for driver in (caller, any_thread)]
    value = numpy.ones(20_000, "uint8")  # From the malloc heap, so that no monitor sees the free.
    for pool in pools * 2:
        pool.register(value).release()
    assert [pool.stats().hits for pool in pools] == [1, 1]
    del value
    if mode != "manual":
        wait_until(lambda: not any_thread.live)
    assert len(caller.live) == 1
    for pool in pools:
        pool.progress()
    assert caller.live == any_thread.live == {}


@pytest.mark.parametrize("library", ["numpy", "torch", "bytearray"])
@pytest.mark.parametrize("traits", [{}, {"by_address": True}])
@pytest.mark.parametrize("settings", [{"monitor": "off"}, {"cache": "owner"}, {}])
def test_an_unrelated_neighbour_never_makes_a_request_fail(start, library, traits, settings):
    driver, chance, held = Driver(**traits), random.Random(0), []
    runtime = start(driver.component, **settings)
    for _ in range(600):
        nbytes = chance.choice([chance.randrange(1, 3000), chance.randrange(3000, 100_000)])
        held.append(
            runtime.pool().register(bytearray(nbytes) if library == "bytearray" else ones(library, nbytes))
        )
        position = held[-1].address
        for segment in held[-1].segments:
            assert driver.live[segment.address] == segment.nbytes and segment.address <= position
            position = segment.address + segment.nbytes
        assert position >= held[-1].address + nbytes and (not traits or len(held[-1].segments) == 1)
        if len(held) > 8:
            held.pop(chance.randrange(9)).release()
    for registration in held:
        registration.release()
    runtime.pool().progress()
    assert not loans(runtime.pool()) and runtime.finalize().ok


def test_ctrl_c_at_a_free_does_not_leave_the_region(program):
    program("ctrl_c_at_a_free")


def test_a_free_inside_another_pools_call_and_a_passing_failure_do_not_delay_the_deregister(start):
    driver, failures = Driver(by_address=True, threading="concurrent"), [errno.EAGAIN] * 2
    real = driver.component.deregister

    def deregister(address):
        if failures:
            raise OSError(failures.pop(), "injected")
        real(address)

    driver.component.deregister = deregister
    pool, box = start(driver.component, cache="owner").pool(), [numpy.ones(64 * MiB, "uint8")]
    pool.register(box[0]).release()
    start(btl.from_functions("other", lambda request: box.clear(), lambda key: None)).pool().register(
        b"x"
    ).release()
    assert (driver.live, driver.last_seen, failures) == ({}, b"\1", [])


@pytest.mark.parametrize("end", ["resize", "free"])
@pytest.mark.untraced
def test_an_array_whose_region_a_neighbour_holds_can_be_resized_and_its_old_place_stays_taken(start, end):
    driver, arrays = Driver(), [numpy.full(3 * PAGE + 40, number, "uint8") for number in range(40)]
    pool = start(driver.component, cache="owner").pool()
    arrays.sort(key=address_of)
    position = next(
        n
        for n in range(39)
        if (address_of(arrays[n]) + 3 * PAGE + 39) // PAGE == address_of(arrays[n + 1]) // PAGE
    )
    first, second = arrays.pop(position), arrays.pop(position)
    place, number = address_of(first), first[0]
    registration = pool.register(first)
    with pool.register(second) as neighbour:
        assert neighbour.segments[0] == registration.segments[0]
        registration.release()
        if end == "resize":
            first.resize(2 * PAGE)
            assert address_of(first) != place and (first == number).all()
        del first
        others = [numpy.zeros(3 * PAGE + 40, "uint8") for _ in range(50)]
        assert ctypes.string_at(place, 3 * PAGE) == bytes([number]) * 3 * PAGE
    assert not loans(pool) and place not in map(address_of, others)


@pytest.mark.parametrize("level", ["caller", "concurrent"])
def test_a_free_waits_for_a_deregister_that_another_thread_has_begun(start, level):
    sim, has_begun = simulated(by_address=True, threading=level), threading.Event()
    pool, box = start(sim, cache="owner").pool(), [ones("torch", 4096)]
    pool.register(box[0]).release()
    sim.before_call = lambda call: (has_begun.set(), time.sleep(0.1))
    flusher = threading.Thread(target=pool.flush)
    flusher.start()
    assert has_begun.wait(20)
    box.clear()
    live, sim.before_call = sim.live, None
    flusher.join()
    assert live == []


@pytest.mark.parametrize("traits", [{"overlap": False}, {"by_address": True}])
def test_a_passing_failure_leaves_no_region_in_the_way(start, pages, traits):
    sim, address = simulated(**traits), pages(2)
    pool = start(sim, cache="manual").pool()
    pool.register_range(address, 100).release()
    sim.fail("0", "deregister", "EAGAIN")
    with pool.register_range(address, 5000, cache="held"):
        sim.fail("0", "deregister", "EINTR")
    assert (sim.live, sim.failures["deregister"]) == ([], 2)


@pytest.mark.parametrize("mode", ["owner", "held"])
def test_objects_of_one_batch_may_share_a_page(start, mode):
    memory, pool = mmap.mmap(-1, 4 * PAGE), start(simulated(overlap=False), cache=mode).pool()
    halves = [(ctypes.c_char * (PAGE + 100)).from_buffer(memory, offset) for offset in (8, PAGE + 200)]
    with pool.register_many(halves) as batch:
        assert [len(segments) for segments in batch.segments] == [1, 2]


@pytest.mark.parametrize("level", ["caller", "concurrent"])
def test_a_neighbour_that_comes_between_a_hold_and_its_record_is_served(start, level):
    driver = Driver(threading=level)
    pool, base, held = start(driver.component, cache="owner").pool(), numpy.ones(8 * PAGE, "uint8"), []
    pool._cache.table.needs_plans = True  # An ordinary miss gets its record with its region.
    cut = 4 * PAGE - base.ctypes.data % PAGE + 100
    first, second = (
        numpy.from_dlpack(part) for part in (base[:cut], base[cut:])
    )  # Two owners that share a page.
    other = threading.Thread(target=lambda: held.append(pool.register(second)))

    def overtake(frame, event, function):
        if event == "c_call" and function is native.record_planned:
            other.start()
            other.join(0.2)

    sys.setprofile(overtake)
    try:
        held.append(pool.register(first))
    finally:
        sys.setprofile(None)
    other.join()
    assert len(held) == 2
    for registration in held:
        registration.release()
