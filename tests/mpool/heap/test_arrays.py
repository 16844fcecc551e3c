"""Arrays and tensors that are born registered: `empty` and `numpy_allocator`."""

import ctypes
import gc
import pickle
import sys
import threading

import numpy
import pytest

import btl
import leakcheck
import mpool
from memory import bytes_seen_by, counting, is_mapped, simulated
from support import TESTS, KiB, MiB, run

torch = pytest.importorskip("torch")


def made_by_numpy(pool, count):
    with pool.numpy_allocator(min_bytes=0):
        return numpy.ones(count, "uint8")


MAKERS = {
    "array": lambda pool, count: pool.empty(count, "uint8"),
    "tensor": lambda pool, count: pool.empty((count,), dtype=torch.uint8),
    "numpy's own": made_by_numpy,
}


def address_of(value):
    return value.data_ptr() if isinstance(value, torch.Tensor) else value.ctypes.data


@pytest.mark.parametrize(
    "dtype", ["<f4", numpy.int16, float, numpy.dtype("M8[s]"), [("a", "u1"), ("b", "f8")], "(2,3)u2"]
)
@pytest.mark.parametrize("shape", [5, (3, 4), [2, 1], (), (0, 3), numpy.int64(2), numpy.array([2, 2])])
def test_empty_is_shaped_like_numpys(start, sim, shape, dtype):
    pool, expected = start(sim).pool(), numpy.empty(shape, dtype)
    for _ in range(2):  # Python makes the first, and compiled code the second.
        array = pool.empty(shape, dtype)
        assert (array.shape, array.dtype, array.strides) == (expected.shape, expected.dtype, expected.strides)
        assert array.flags.writeable and pool.stats().requested_bytes == expected.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    "shape", [5, (3, 4), torch.Size([2, 1]), (), (0, 3), numpy.int64(2), (numpy.int32(2), 2)]
)
def test_empty_is_shaped_like_torchs(start, sim, shape, dtype):
    pool, expected = start(sim).pool(), torch.empty(shape, dtype=dtype)
    for _ in range(2):
        tensor = pool.empty(shape, dtype, alignment=512)
        assert (tensor.shape, tensor.dtype, tensor.data_ptr() % 512) == (expected.shape, dtype, 0)
        assert tensor.is_contiguous() and pool.stats().requested_bytes == expected.nbytes


@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [
        ((2, -1), "u1", ValueError),
        ((2**40, 2**40), "u1", ValueError),
        ((2**32, 2**32, 1), "u1", ValueError),
        ((1,) * 65, "u1", ValueError),
        (2.0, "u1", TypeError),
        (2, object, TypeError),
        (2 * MiB, "u1", mpool.LimitError),
    ],
)
def test_what_empty_refuses(start, sim, shape, dtype, error):
    pool = start(sim, pool_max_bytes=MiB).pool()
    pool.empty(1, "u1")
    with pytest.raises(error):
        pool.empty(shape, dtype)
    assert pool.stats().blocks == 0


@pytest.mark.parametrize("mode", ["auto", "owner", "held"])
@pytest.mark.parametrize("maker", MAKERS)
def test_they_always_hit_and_the_device_sees_their_bytes(start, uring, maker, mode):
    pool = start(uring, cache=mode, monitor="off").pool()
    pool.reserve(MiB)
    misses = pool.stats().misses
    for fill in range(1, 4):
        value = MAKERS[maker](pool, 64 * KiB)
        value[:] = fill
        with pool.register(value[8:]) as registration:
            assert bytes_seen_by(pool, registration) == bytes([fill]) * 64
    del value
    assert (pool.stats().misses, pool.stats().blocks) == (misses, 0)


@pytest.mark.parametrize("checking", [False, True])
@pytest.mark.parametrize("maker", MAKERS)
def test_memory_goes_back_with_the_last_view_on_any_thread(start, maker, checking):
    sim = simulated(threading="caller")
    runtime = start(sim, checking=checking, pool_spare_bytes=0, quarantine_bytes=0)
    views = [MAKERS[maker](runtime, MiB)[5:]]
    runtime.trim()
    assert len(sim.live) == 1
    thread = threading.Thread(target=views.clear)
    thread.start()
    thread.join()
    assert len(sim.live) == 1  # That thread may not call this device.
    runtime.trim()
    assert sim.live == []


@pytest.mark.parametrize("checking", [False, True])
@pytest.mark.parametrize("maker", MAKERS)
def test_they_are_no_leak_and_outlive_the_runtime(maker, checking):
    with leakcheck.check(fail_on_warnings=True):
        runtime = mpool.Runtime([counting()], checking=checking)
        value = MAKERS[maker](runtime, MiB)
    value[:] = 3
    report = runtime.finalize()
    assert not report.leaks and not report.errors
    del runtime
    gc.collect()
    address = address_of(value)
    assert value.min() == 3 == value.max()
    del value
    assert not is_mapped(address)


@pytest.mark.parametrize("maker", MAKERS)
def test_a_raw_registration_keeps_the_memory_from_reuse(start, sim, maker):
    pool = start(sim).pool()
    address = address_of(value := MAKERS[maker](pool, 64 * KiB))
    with pytest.raises(mpool.InvalidFreeError, match="frees it by itself"):
        pool.free(address)
    with pool.register_range(address, 8):
        del value
        assert address_of(MAKERS[maker](pool, 64 * KiB)) != address
    assert address_of(MAKERS[maker](pool, 64 * KiB)) == address


def test_an_overrun_of_an_array_is_reported(start, sim):
    runtime = start(sim, checking=True)
    array = runtime.empty(100, "uint8")
    ctypes.memset(array.ctypes.data + 100, 0, 2)
    del array
    assert [error.message for error in runtime.finalize().errors] == ["Invalid write of size 2"]


@pytest.mark.parametrize("was_registered", [False, True])
@pytest.mark.parametrize("maker", ["array", "numpy's own"])
def test_a_resized_array_stays_in_its_heap_until_that_is_full(start, sim, maker, was_registered):
    pool = start(sim, pool_max_bytes=4 * MiB, cache="owner").pool()
    array = MAKERS[maker](pool, 100)
    array[:] = 4
    for count, pooled in [(MiB, MiB), (50, 50), (8 * MiB, 0), (60, 0)]:
        if was_registered:
            pool.register(array).release()
        array.resize(count, refcheck=False)
        assert (array[:50] == 4).all() and not array[100:].any()
        assert pool.stats().requested_bytes == pooled


def test_which_arrays_the_allocator_takes(start, sim):
    runtime = start(sim, pool_max_bytes=MiB)
    other_thread = []
    with runtime.numpy_allocator(label="outer"):
        runtime.empty(64 * KiB, "uint8")[:] = 255
        zeros, small, too_large = numpy.zeros(64 * KiB, "uint8"), numpy.ones(100), numpy.ones(MiB)
        assert not zeros.any() and runtime.stats().requested_bytes == 64 * KiB
        with runtime.pool().numpy_allocator(min_bytes=800):
            inner = small + 1
        thread = threading.Thread(target=lambda: other_thread.append(numpy.ones(64 * KiB)))
        thread.start()
        thread.join()
        copy = pickle.loads(pickle.dumps(zeros, protocol=4)).copy()
        parsed = numpy.fromstring("1 " * 9000, sep=" ")  # numpy grows this one without the GIL.
    outside = numpy.ones(64 * KiB, "uint8")
    assert runtime.pool().stats().requested_bytes == inner.nbytes
    assert runtime.stats().requested_bytes == zeros.nbytes + inner.nbytes + copy.nbytes + parsed.nbytes
    assert (too_large.sum(), parsed.sum(), outside.sum()) == (MiB, 9000, 64 * KiB)


def test_the_allocator_outlasts_its_runtime_and_a_transport_that_uses_numpy(start):
    def register(request):
        return int(numpy.ones(MiB).sum())

    runtime = start(btl.from_functions("busy", register, lambda key: None, threading="concurrent"))
    with runtime.numpy_allocator():
        before = numpy.ones(MiB)
        assert runtime.stats().chunks == 1 and runtime.finalize().ok
        assert (before + numpy.ones(MiB)).sum() == 2 * MiB
    with pytest.raises(mpool.FinalizedError), runtime.numpy_allocator():
        pass


@pytest.mark.parametrize(
    "command", [[], ["-m", "leakcheck", "--fail-on-warnings=yes", "--error-exitcode=9", sys.executable]]
)
def test_arrays_cross_a_fork_and_last_until_exit(command):
    result = run([sys.executable, *command, TESTS / "mpool/programs/forked_arrays.py"])
    assert result.returncode == 0, result.stderr
