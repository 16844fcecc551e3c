"""`pool.pin`. The bytes that io_uring moves, and its own list of slots, are the oracle."""

import ctypes
import errno
import gc
import itertools
import mmap
import threading
import weakref

import numpy
import pytest

import btl
import mpool
from interrupting import interrupted
from memory import bytes_seen_by, check_inventory, counting, pinned_slots, private_map, simulated
from mpool._api import pins
from support import PAGE, KiB, MiB

SETTINGS = [{}, {"monitor": "off"}, {"cache": "owner"}, {"cache": "held"}, {"cache": "off"}]
TRAITS = [{}, {"overlap": False}, {"by_address": True}, {"max_region_bytes": 64 * KiB}]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_pin_lasts_as_long_as_its_array(start, uring, settings):
    runtime = start("uring", **settings)
    pool, array = runtime.pool(), numpy.full(MiB, 7, "uint8")
    pin = pool.pin(array)
    pool.flush()
    assert pool.pin(array).generation == pin.generation and pool.stats().misses == 1
    assert bytes_seen_by(pool, pin) == bytes([7]) * 64
    watcher = weakref.ref(array)
    del array
    assert watcher() is None and not pinned_slots(pool.device)
    with pytest.raises(mpool.InvalidReleaseError, match="has ended"):
        _ = pin.key
    assert runtime.finalize().ok


@pytest.mark.parametrize("traits", TRAITS, ids=str)
@pytest.mark.parametrize("settings", SETTINGS[:3], ids=str)
def test_views_and_registrations_share_a_pin(start, traits, settings):
    sim = simulated(threading="serialized", **traits)
    runtime = start(sim, **settings)
    pool, array = runtime.pool(), numpy.zeros((8, 4096))
    row = pool.pin(array[3], label="kv")
    registers = sim.registers
    column = pool.pin(array[:, 8:16])
    assert (row.address, row.nbytes) == (array[3].ctypes.data, 32 * KiB)
    assert column.runs.tolist() == [[each[8:].ctypes.data, 64] for each in array]
    for view in row, column:
        under = [
            each
            for each in pool.pin(array).segments
            if each.address < view.address + view.nbytes and view.address < each.address + each.nbytes
        ]
        assert list(view.segments) == under and sim.registers == registers
    assert [(each.state, each.label) for each in runtime.inventory()] == [("pinned", "kv")]
    check_inventory(runtime, [sim])
    with pool.register(array[1]) as held:
        pool.unpin(array[5])
        assert {each.key for each in held.segments} <= {each.key for each in sim.live}
    with pytest.raises(mpool.InvalidReleaseError):
        _ = row.segments
    pool.unpin(array)
    pool.flush()
    assert not sim.live


def test_a_pin_is_no_leak_and_needs_no_release(start, sim):
    runtime, array = start(sim), numpy.ones(1000)
    with runtime.pool().pin(array) as pin:
        pin.release()
    assert pin.key == runtime.pool().pin(array).key and isinstance(pin, mpool.Registration)
    report = runtime.finalize()
    assert report.ok and not report.leaks and not sim.live
    with pytest.raises(mpool.TransportGoneError):
        _ = pin.key
    del array


@pytest.mark.untraced
def test_a_pinned_array_does_not_keep_a_finalized_transport():
    array, runtime = numpy.ones(1000), mpool.Runtime([counting()], monitor="off")
    runtime.pool().pin(array)
    device = weakref.ref(runtime.pool().device)
    runtime.finalize()
    del runtime
    gc.collect()
    assert device() is None


def test_a_pin_is_never_evicted(start, sim):
    pool, arrays = start(sim, max_regions=1).pool(), [numpy.ones(MiB), numpy.ones(MiB)]
    key = pool.pin(arrays[0]).key
    with pytest.raises(mpool.LimitError):
        pool.pin(arrays[1])
    assert pool.pin(arrays[0]).key == key
    del arrays[0]
    assert pool.pin(arrays[0]).key != key


def test_discarded_pages_give_a_new_key_and_no_error(start, uring, monitor):
    runtime, mapping = start("uring"), private_map(4)
    pool = runtime.pool()
    old = pool.pin(mapping)
    mapping.madvise(mmap.MADV_DONTNEED)
    mapping[:64] = b"n" * 64
    pool.progress()
    with pytest.raises(mpool.RegistrationError, match="pin again") as caught:
        _ = old.key
    assert caught.value.status == errno.ESTALE
    assert bytes_seen_by(pool, pool.pin(mapping)) == b"n" * 64 and len(pinned_slots(pool.device)) == 1
    mapping.close()
    assert runtime.finalize().ok


@pytest.mark.parametrize("settings", SETTINGS[:3], ids=str)
def test_a_pin_does_not_vouch_for_memory_that_has_gone(start, settings):
    pool, mapping = start(counting(), **settings).pool(), private_map(4)
    pin = pool.pin(mapping)
    address, key = pin.address, pin.key
    mapping.close()
    with pool.register_range(address, 4 * PAGE) as other:
        assert other.key != key


@pytest.mark.extended
@pytest.mark.parametrize("settings", SETTINGS[:3], ids=str)
@pytest.mark.parametrize("change", ["to zero and back", "grow", "share", "compiled"])
def test_a_pinned_tensor_may_move(start, uring, torch, settings, change):
    runtime, tensor = start("uring", **settings), torch.full((40 * MiB,), 1, dtype=torch.uint8)
    pool = runtime.pool()
    generation = pool.pin(tensor).generation
    if change == "to zero and back":
        tensor.untyped_storage().resize_(0).resize_(40 * MiB)
    elif change == "grow":
        tensor.resize_(41 * MiB)
    elif change == "share":
        tensor.share_memory_()
    else:
        torch.ops.inductor.resize_storage_bytes_(tensor, 41 * MiB)
    pin = pool.pin(tensor.fill_(2))
    assert bytes_seen_by(pool, pin) == bytes([2]) * 64 and pin.generation > generation
    assert len(pinned_slots(pool.device)) == 1
    del tensor
    assert not pinned_slots(pool.device) and runtime.finalize().ok


def test_an_array_of_a_heap_can_be_pinned(start, sim):
    runtime = start(sim)
    array = runtime.pool().empty(1000, "float32")
    assert runtime.pool().pin(array[10:]).key == runtime.pool().pin(array).key and sim.registers == 1
    del array
    assert runtime.stats().blocks == 0 and runtime.finalize().ok


def test_what_cannot_be_pinned_is_refused(start, sim):
    pool = start(sim).pool()
    with pytest.raises(TypeError, match="would not see its end"):
        pool.pin(bytearray(100))
    with pool.alloc(100) as block, pytest.raises(TypeError, match="own key"):
        pool.pin(block)
    with pytest.raises(ValueError, match="Python objects"):
        pool.pin(numpy.array([None]))
    array = numpy.ones(MiB)
    with pytest.raises(TypeError, match="does not keep its memory"):
        pool.heap(pool.pin(array))


def test_threads_that_pin_one_array_get_one_pin(start):
    pool = start(counting(threading="concurrent"), monitor="off").pool()
    for point in range(1000):
        array, pins = numpy.ones(1000), []

        def pin(array=array, pins=pins):
            pins.append(pool.pin(array))

        def on_another_thread(pin=pin):
            (thread := threading.Thread(target=pin)).start()
            thread.join()

        was_reached = interrupted(point, pin, by=on_another_thread)
        assert pins[0] is pins[-1] and pool.stats().regions == 1, point
        del array, pin, on_another_thread
        if not was_reached:
            break
    assert point > 20


def test_ctrl_c_in_a_pin_keeps_nothing(start, sim, monkeypatch):
    monkeypatch.setattr(
        "sys.unraisablehook", lambda _: None
    )  # pytest's would keep the frames, and so the array.
    pool = start(sim, cache="owner").pool()
    for point in range(1000):
        arrays = [numpy.ones(1000)]
        was_reached = interrupted(point, lambda: pool.pin(arrays[0]), ["/mpool/_"])  # noqa: B023
        arrays.clear()
        gc.collect(0)
        pool.flush()
        assert not sim.live, point
        if not was_reached:
            break
    assert point > 20


@pytest.mark.parametrize("traits", [{}, {"by_address": True}])
def test_a_tensor_from_numpy_is_pinned_for_as_long_as_its_array_lives(start, traits):
    torch, sim, array = pytest.importorskip("torch"), simulated(**traits), numpy.ones(10_000)
    pool = start(sim).pool()
    window = pool.pin(torch.from_numpy(array[100:200]))
    assert (window.address, window.nbytes) == (array[100:].ctypes.data, 800)
    assert window.key == pool.pin(torch.from_numpy(array)).key == pool.pin(array).key and sim.registers == 1
    del array
    pool.progress()
    assert not sim.live


def test_a_views_pin_has_only_the_segments_that_cover_the_view(start):
    pool = start(simulated(alignment=PAGE, max_region_bytes=2 * PAGE)).pool()
    whole = numpy.frombuffer(private_map(8), "uint8")
    segments = pool.pin(whole).segments
    assert len(segments) == 4
    assert pool.pin(whole[3 * PAGE : 5 * PAGE]).segments == segments[1:3]
    inside = pool.pin(whole[5 * PAGE : 6 * PAGE])
    assert (inside.key, inside.offset) == (segments[2].key, PAGE)


def test_a_view_of_a_whole_allocation_has_only_the_segments_that_cover_it(start):
    pool = start(simulated(alignment=PAGE, max_region_bytes=2 * PAGE)).pool()
    whole = numpy.frombuffer(private_map(8), "uint8")
    across, inside = whole[3 * PAGE : 5 * PAGE], whole[5 * PAGE : 6 * PAGE]
    with pool.register(whole) as everything, pool.register(inside, whole=True) as one:
        segments = everything.segments
        assert (one.key, one.offset) == (segments[2].key, PAGE)
        with pool.register_many([across, inside], whole=True) as batch:
            assert batch.segments == [segments[1:3], segments[2:3]]


@pytest.fixture
def array():
    """It has neighbours in malloc's heap, so the pages on either side of it are mapped."""
    arrays = sorted((numpy.empty(4 * PAGE, "uint8") for _ in range(200)), key=lambda each: each.ctypes.data)
    trios = zip(arrays, arrays[1:], arrays[2:], strict=False)
    yield next(middle for low, middle, high in trios if high.ctypes.data - low.ctypes.data < 9 * PAGE)


@pytest.mark.parametrize("earlier", ["idle", "held", "merged"])
def test_a_pin_outlasts_its_neighbours_pages(start, array, earlier):
    pool = start(counting()).pool()
    before = (array.ctypes.data & -PAGE) - PAGE
    wide = pool.register_range(before, (4 if earlier == "merged" else 7) * PAGE)
    if earlier != "held":
        wide.release()
    key = pool.pin(array).key
    if earlier == "held":
        wide.release()
    pool.invalidate(before, PAGE)
    assert pool.pin(array).key == key


def test_a_pin_outlasts_a_larger_region_over_it(start, array):
    pool = start(counting()).pool()
    key = (pin := pool.pin(array)).key
    pool.register_range(array.ctypes.data - PAGE, 6 * PAGE).release()
    assert pin.key == key


def test_a_pin_outlasts_a_larger_region_that_another_thread_is_making(start, array):
    keys, is_inside, may_return = itertools.count(1), threading.Event(), threading.Event()

    def register(request):
        if request.nbytes > 5 * PAGE:
            is_inside.set()
            may_return.wait(10)
        return next(keys)

    pool = start(btl.from_functions("t", register, lambda key: None)).pool()
    pool.register(array).release()
    other = threading.Thread(target=lambda: pool.register_range(array.ctypes.data - PAGE, 6 * PAGE).release())
    other.start()
    assert is_inside.wait(10)
    pin = pool.pin(array)
    may_return.set()
    other.join()
    assert pin.key == 1


def test_a_pin_is_watched_though_an_unwatched_region_came_first(start, uring):
    pool, memory = start("uring").pool(), private_map(4)
    array = numpy.frombuffer(memory, "uint8")
    array[:] = 7
    with pool.register(array, cache="held"):
        pool.pin(array)
    memory.madvise(mmap.MADV_DONTNEED)
    array[:] = 9
    assert bytes_seen_by(pool, pool.pin(array), 4) == bytes([9] * 4)


def test_a_pin_of_a_file_outlasts_its_neighbours_pages(start, tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(4 * PAGE))
    pool = start(counting()).pool()
    with open(path, "r+b") as file:
        maps = [mmap.mmap(file.fileno(), 2 * PAGE) for _ in range(20)]
    arrays = {array.ctypes.data: array for array in (numpy.frombuffer(each, "uint8") for each in maps)}
    low = next(address for address in arrays if address + 2 * PAGE in arrays)
    pool.register_range(low, 4 * PAGE).release()
    key = pool.pin(arrays[low]).key
    pool.invalidate(low + 2 * PAGE, 2 * PAGE)
    assert pool.pin(arrays[low]).key == key


@pytest.mark.parametrize("alignment", [PAGE, 16 * PAGE])
def test_pins_on_the_same_pages_share_a_region(start, alignment):
    pool = start(counting(alignment=alignment)).pool()
    arrays = [numpy.empty(200, "uint8") for _ in range(100)]
    segments = {pool.pin(each).segments[0] for each in arrays}
    assert len(segments) == len({(each.address, each.nbytes) for each in segments})


def test_a_pin_in_several_segments_shares_those_that_fit(start):
    pool = start(counting(max_region_bytes=2 * PAGE)).pool()
    array = numpy.frombuffer(private_map(8), "uint8")
    with pool.register(array) as registration:
        assert pool.pin(array).segments == registration.segments


@pytest.mark.parametrize("settings", [{"monitor": "off"}, {"cache": "owner"}, {"cache": "held"}], ids=str)
def test_a_pin_shares_no_wider_region_that_others_hold(start, array, settings):
    pool = start(counting(), **settings).pool()
    before = (array.ctypes.data & -PAGE) - PAGE
    with pool.register_range(before, 7 * PAGE, cache="held"):
        shares_it = pool.register(array, cache="held")
    with shares_it:
        pin = pool.pin(array)
    pool.invalidate(before, PAGE)
    assert pin.key == 2


def test_a_pin_whose_region_is_replaced_before_it_begins_takes_another(start, array, monkeypatch):
    pool, complete, margins = start(counting()).pool(), pins.complete, [PAGE, PAGE]

    def overtaken(*arguments, **keywords):
        complete(*arguments, **keywords)
        if margins:
            pool.register_range(array.ctypes.data - margins.pop(), 6 * PAGE).release()
            pool.flush()

    monkeypatch.setattr(pins, "complete", overtaken)
    assert pool.pin(array).key == 5


def test_a_pin_keeps_no_region_but_its_own_from_being_replaced(start):
    pool, memory = start(counting()).pool(), numpy.frombuffer(private_map(16), "uint8")
    part = (ctypes.c_char * PAGE).from_address(memory.ctypes.data)
    pool.pin(part)
    with pool.register(memory[: 4 * PAGE]):
        pool.register(memory).release()
    assert pool.stats().regions == 2
