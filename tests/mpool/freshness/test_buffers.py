"""The kinds of object that can be registered."""

import array
import ctypes
import mmap
import sys
import types

import numpy
import pytest

from memory import bytes_seen_by, private_map
from support import PAGE, MiB

DATA = bytes(range(256)) * 64


def filled_map():
    mapping = private_map(len(DATA) // PAGE or 1)
    mapping[: len(DATA)] = DATA
    return mapping


BUFFERS = {
    "bytes": lambda: DATA,
    "bytearray": lambda: bytearray(DATA),
    "mmap": filled_map,
    "memoryview": lambda: memoryview(bytearray(b"skip" + DATA))[4:],
    "array": lambda: array.array("I", DATA),
    "ctypes": lambda: ctypes.create_string_buffer(DATA, len(DATA)),
    "ndarray": lambda: numpy.frombuffer(DATA, "float32").copy(),
    "view": lambda: numpy.frombuffer(b"skip" + DATA, "uint8")[4:].reshape(64, -1),
    "fortran": lambda: numpy.frombuffer(DATA, "uint8").reshape(64, -1).T,
    "dates": lambda: numpy.frombuffer(DATA, "datetime64[s]").view(numpy.recarray),
}


@pytest.mark.parametrize("kind", BUFFERS)
def test_the_device_sees_the_objects_bytes(start, uring, kind):
    pool, buffer = start(uring).pool(), BUFFERS[kind]()
    with pool.register(buffer) as miss, pool.register(buffer) as hit:
        assert (hit.address, hit.nbytes, hit.key) == (miss.address, miss.nbytes, miss.key)
        assert bytes_seen_by(pool, hit, len(DATA)) == DATA


def test_a_held_buffer_cannot_be_resized_or_closed(start, sim):
    pool, octets, mapping = start(sim).pool(), bytearray(100), private_map(1)
    for _ in ("miss", "hit"):
        with pool.register(octets), pool.register(mapping):
            for change in (octets.clear, mapping.close):
                with pytest.raises(BufferError):
                    change()
    octets.clear()
    mapping.close()


def closed_map():
    mapping = mmap.mmap(-1, PAGE)
    mapping.close()
    return mapping


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: numpy.zeros((4, 4))[:, 1], ValueError, "not contiguous"),
        (lambda: numpy.zeros(4)[::-1], ValueError, "not contiguous"),
        (lambda: memoryview(bytes(8))[::2], ValueError, "not contiguous"),
        (lambda: b"", ValueError, "empty"),
        (lambda: numpy.zeros(0), ValueError, "empty"),
        (lambda: [1, 2], TypeError, "cannot register a list"),
        (lambda: 4096, TypeError, "register_range"),
        (closed_map, ValueError, "closed"),
    ],
)
def test_what_cannot_be_registered_says_why(start, sim, make, error, words):
    with pytest.raises(error, match=words):
        start(sim).pool().register(make())
    assert sim.registers == 0


@pytest.mark.parametrize(
    "make", [lambda: numpy.zeros(MiB, "uint8"), lambda: memoryview(private_map(MiB // PAGE))]
)
def test_whole_covers_the_base_once(start, sim, make):
    pool, base = start(sim, cache="held").pool(), make()
    with pool.register(base[PAGE : 2 * PAGE][8:], whole=True) as first, pool.register(base[-10:]) as last:
        assert (first.nbytes, first.key, sim.registers) == (PAGE - 8, last.key, 1)
        assert first.address + MiB - PAGE - 18 == last.address


def test_torch_tensors(start, uring):
    torch = pytest.importorskip("torch")
    pool, tensor = start(uring).pool(), torch.arange(64 * 1024, dtype=torch.bfloat16).reshape(64, -1)
    with pool.register(tensor[3], whole=True) as row, pool.register(tensor.T) as transposed:
        assert (row.address, row.nbytes, row.key) == (tensor[3].data_ptr(), 2048, transposed.key)
        assert bytes_seen_by(pool, row, 2048) == bytes(tensor[3].view(torch.uint8).tolist())
    for bad, words in [(tensor[:, 0], "not contiguous"), (torch.empty(4, device="meta"), "on meta")]:
        with pytest.raises(ValueError, match=words):
            pool.register(bad)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was resized"):
        pool.register(tensor)


def test_importing_starts_nothing_and_a_runtime_needs_no_numba(child):
    child("""
        import os, sys
        import btl, leakcheck, mpool
        assert len(os.listdir("/proc/self/task")) == 1
        assert not {"numpy", "llvmlite", "rich", "btl._transports.uring", "btl._transports.mlock"} & set(sys.modules)
        with mpool.Runtime() as runtime:
            runtime.pool().register(b"x").release()
        assert not {"numba", "torch"} & set(sys.modules)
    """)


@pytest.mark.parametrize("module", ["numpy", "torch"])
def test_a_library_may_be_half_imported(start, sim, monkeypatch, module):
    pool = start(sim).pool()
    monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
    pool.register(b"bytes", whole=True).release()
    with pytest.raises(TypeError, match="cannot register a str"):
        pool.register("text")
