"""Owners: regions that are kept for as long as an object lives unchanged, with no monitor."""

import array
import ctypes
import gc
import logging
import mmap
import re
import sys
import threading
import weakref
from multiprocessing.shared_memory import SharedMemory

import numpy
import pytest

import mpool
from memory import address_of, counting, private_map, simulated
from support import PAGE, TESTS, MiB, need_program, run, status_bytes

pytestmark = pytest.mark.extended


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def device():
    return simulated(threading="serialized", memory=("host", "cuda"))


@pytest.fixture
def pool(start, device):
    return start(device, cache="owner").pool()


def hits_in(pool, *values, **options):
    before = pool.stats().hits
    for value in values:
        pool.register(value, **options).release()
    return pool.stats().hits - before


@pytest.mark.parametrize(("mode", "sorts"), [("owner", 6), ("auto", 3)])
def test_a_hit_on_an_unchanged_owner_makes_no_system_call(torch, uring, monitor, tmp_path, mode, sorts):
    trace = [need_program("strace"), "-o", tmp_path / "calls"]
    result = run([*trace, sys.executable, TESTS / "mpool/programs/owners_in_a_container.py", mode, tmp_path])
    assert re.findall(r" (\d+)\n", result.stdout) == ["99"] * sorts, result.stdout + result.stderr
    between = re.findall(r"the hits begin.*\n((?:.*\n)*?).*the hits end", (tmp_path / "calls").read_text())
    # The interpreter itself may hand the GIL to the reaper.
    assert [
        [call for call in calls.splitlines() if mode == "owner" or "futex" not in call] for calls in between
    ] == [[]] * sorts


@pytest.mark.parametrize(("mode", "source"), [("owner", "off"), ("auto", "userfaultfd"), ("auto", "hooks")])
@pytest.mark.untraced
def test_the_bytes_that_move_after_an_owner_changes(program, torch, uring, monitor, mode, source):
    assert program("owner_changes", mode, source).stdout == ""


@pytest.mark.untraced
def test_with_no_source_of_freshness_each_of_those_changes_sends_old_bytes(program, torch, uring):
    assert len(program("owner_changes", "manual", "off").stdout.split()) == 8


@pytest.mark.parametrize("mode", ["auto", "owner"])
@pytest.mark.parametrize("rounds", [5_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_the_remap_race_on_arrays(program, monitor, mode, rounds):
    result = program("array_race", rounds, mode, timeout=1500)
    assert (result.stdout, "Traceback" in result.stderr) == ("0 stale\n", False), result.stderr


@pytest.mark.parametrize("mode", ["auto", "owner"])
@pytest.mark.untraced
def test_released_objects_work_as_before_after_finalize_in_a_child_and_at_exit(program, torch, monitor, mode):
    result = program("owners_outlive", mode)
    assert (result.stdout, result.stderr) == ("used\n" * 3, "")


def arrow_buffer():
    return pytest.importorskip("pyarrow").array(range(5000)).buffers()[1]


def from_safetensors():
    pytest.importorskip("safetensors")
    from safetensors.numpy import load, save

    return load(save({"weights": numpy.ones(5000)}))["weights"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: numpy.ones(5000),
        lambda: numpy.ones(5000, "datetime64[s]")[7:],
        lambda: numpy.ma.ones(5000),
        lambda: memoryview(numpy.ones(5000))[1:],
        lambda: numpy.frombuffer(bytearray(5000), "uint8")[1:],
        lambda: numpy.from_dlpack(numpy.ones(5000)),
        lambda: mmap.mmap(-1, PAGE),
        lambda: numpy.frombuffer(mmap.mmap(-1, PAGE)),
        lambda: memoryview(bytes(5000)),
        lambda: (ctypes.c_char * 5000)(),
        lambda: pytest.importorskip("torch").ones(5000)[5:],
        lambda: pytest.importorskip("torch").ones(5000).numpy(),
        lambda: pytest.importorskip("torch").ones(5000).untyped_storage(),
        arrow_buffer,
        from_safetensors,
    ],
)
def test_a_region_is_kept_until_its_owner_ends_and_does_not_keep_it(pool, device, make):
    value = make()
    assert (hits_in(pool, value, value, value), len(device.live)) == (2, 1)
    del value
    assert device.live == []


def test_tensors_in_a_safetensors_file(pool, device, torch, tmp_path):
    safetensors = pytest.importorskip("safetensors")
    from safetensors.torch import save_file

    save_file({"a": torch.ones(5000), "b": torch.zeros(5000)}, tmp_path / "weights")
    with safetensors.safe_open(tmp_path / "weights", "pt") as file:
        tensors = [file.get_tensor(name) for name in "ab"]
    assert hits_in(pool, *tensors * 3) == 4
    del tensors, file
    assert device.live == []


@pytest.mark.parametrize(
    "make", [lambda: bytes(5000), lambda: bytearray(5000), lambda: array.array("b", bytes(5000))]
)
def test_memory_with_no_known_owner_is_shared_only_while_held(pool, device, make):
    value = make()
    with pool.register(value):
        assert hits_in(pool, value) == 1
    assert device.live == []


def test_it_starts_no_thread_and_does_not_keep_raw_ranges(pool, device, pages):
    threads, owner = set(threading.enumerate()), numpy.ones(MiB, "uint8")
    pool.register_range(pages(1), PAGE).release()
    assert device.live == []
    assert hits_in(pool, owner, owner) == 1
    pool.register_range(owner.ctypes.data, PAGE).release()
    assert (pool.stats().hits, set(threading.enumerate()) <= threads) == (1, True)


def test_a_raw_range_is_kept_for_the_object_that_is_named_as_its_owner(pool, device, pages):
    owner = numpy.ones(MiB, "uint8")
    for _ in range(2):
        pool.register_range(owner.ctypes.data, PAGE, owner=owner).release()
        pool.register_many(owner.ctypes.data + PAGE * numpy.array([10, 20]), PAGE, owner=owner).release()
        pool.register_range(pages(1), PAGE, owner=owner).release()  # Not within it.
    assert (pool.stats().hits, len(device.live)) == (3, 3)
    del owner
    assert device.live == []


def test_auto_never_takes_an_owner_as_the_only_proof(start, sim, monitor):
    pool, mapping = start(sim).pool(), private_map(4)
    assert hits_in(pool, mapping, mapping) == 1
    mapping.madvise(mmap.MADV_DONTNEED)
    assert hits_in(pool, mapping) == 0
    shared = mmap.mmap(-1, PAGE)
    assert (hits_in(pool, shared, shared, cache="owner"), hits_in(pool, shared)) == (1, 0)


def test_a_caller_device_is_not_called_by_a_free(start, sim):
    pool = start(sim, cache="owner").pool()
    pool.register(numpy.ones(5000)).release()
    assert sim.deregisters == 0
    pool.progress()
    assert sim.deregisters == 1


def test_a_closed_or_resized_mmap_is_noticed_at_its_next_use_or_by_progress(pool, device):
    mapping, shared = private_map(4), SharedMemory(create=True, size=PAGE)
    shared.unlink()
    assert hits_in(pool, mapping, shared, mapping, shared.buf) == 2
    mapping.resize(2 * PAGE)
    assert (hits_in(pool, mapping), len(device.live)) == (0, 2)
    shared.close()
    mapping.close()
    for _ in range(100):
        pool.progress()
    assert device.live == []


def test_mlock_keeps_a_region_for_its_owner(start):
    pool, value, mapping = start("mlock", cache="owner").pool(), numpy.ones(MiB, "uint8"), private_map(16)
    before = status_bytes("VmLck")
    assert hits_in(pool, value, value) == 1 and status_bytes("VmLck") - before >= MiB
    value.resize(2 * MiB, refcheck=False)
    assert status_bytes("VmLck") == before
    assert hits_in(pool, *[memoryview(mapping)[:PAGE]] * 2) == 0
    mapping.resize(64 * PAGE)


def test_an_owner_in_a_cycle_ends_when_it_is_collected(pool, device, torch):
    cycle = [torch.ones(5000), numpy.ones(5000)]
    cycle.append(cycle)
    hits_in(pool, *cycle[:2])
    storage = weakref.ref(cycle[0].untyped_storage())
    del cycle
    gc.collect()
    assert (storage(), device.live) == (None, [])


def test_an_exception_passes_through_the_end_of_an_owner(pool, device):
    def registered():
        pool.register(value := numpy.ones(5000)).release()
        return value

    with pytest.raises(ZeroDivisionError):
        [registered(), 1 / 0]
    assert device.live == []


@pytest.mark.parametrize("mode", ["auto", "owner", "held", "off"])
def test_a_held_storage_refuses_to_be_resized_or_shared(start, sim, torch, mode):
    runtime, tensor = start(sim, cache=mode), torch.ones(5000)
    with runtime.pool().register(tensor[10:20]):
        for move in (lambda: tensor.untyped_storage().resize_(0), tensor.share_memory_):
            with pytest.raises(BufferError, match="Release its registrations"):
                move()
    with runtime.pool().register(tensor.share_memory_()):
        assert tensor.share_memory_().sum() == 5000  # It moves nothing now.
    assert runtime.finalize().ok


@pytest.mark.parametrize("mode", ["auto", "owner", "held"])
@pytest.mark.parametrize("how", ["alone", "in a batch"])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_held_object_that_moves_all_the_same_is_reported_once(start, sim, mode, how, library):
    runtime, value = start(sim, cache=mode), pytest.importorskip(library).ones(MiB)
    with runtime.pool().register(value) if how == "alone" else runtime.pool().register_many([value]):
        value.resize_(8 * MiB) if library == "torch" else value.resize(8 * MiB, refcheck=False)
    [error] = runtime.finalize().errors
    assert (error.kind, error.count, error.stack[0].file) == ("unmapped-while-held", 1, __file__)


def test_set_on_a_held_tensor_is_no_misuse(start, sim, torch):
    runtime, tensor = start(sim), torch.ones(5000)
    with runtime.pool().register(tensor) as registration:
        tensor.set_(torch.zeros(5000))
        assert ctypes.c_float.from_address(registration.address).value == 1
    assert runtime.finalize().ok


def test_auto_advises_once_when_it_keeps_missing_on_memory_that_it_cannot_watch(start, caplog):
    pool, shared = start(counting()).pool(), mmap.mmap(-1, PAGE)
    with caplog.at_level(logging.WARNING, "mpool"):
        hits_in(pool, *[shared] * 100, cache="held")
        hits_in(pool, *[shared] * 10)
        assert caplog.records == []
        assert hits_in(pool, *[shared] * 100) == 0
    [record] = caplog.records
    assert all(remedy in record.message for remedy in ('cache="owner"', 'cache="manual"'))


def test_monitor_off_keeps_nothing(start, sim):
    pool, mapping = start(sim, monitor="off").pool(), private_map(1)
    pool.register_range(address_of(mapping), PAGE).release()
    assert sim.live == []


def test_a_monitor_that_was_asked_for_and_is_blocked_is_an_error(program):
    assert "a seccomp profile that allows" in program("blocked_monitor").stdout
    with pytest.raises(ValueError, match="auto, userfaultfd, hooks or off"):
        mpool.Runtime([], monitor="ucx")


def test_owners_are_made_and_ended_safely_among_threads(program, torch):
    program("owners_under_threads")


@pytest.mark.extended
def test_a_held_tensor_on_a_queue_is_sent_after_its_release(program, torch):
    result = program("held_tensor_on_a_queue")
    assert (result.stdout, result.stderr) == ("7 True\n", "")
