"""A user's test suite for `leakcheck pytest --leakcheck`, with mpi4py, mlock and mpool."""

import ctypes
import mmap

import pytest
from mpi4py import MPI

import leakcheck
import mpool

libc = ctypes.CDLL(None)


def lock_a_page():
    page = mmap.mmap(-1, mmap.PAGESIZE)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(page))  # It stays mapped to the end.
    assert libc.mlock(ctypes.byref(ctypes.c_char.from_buffer(page)), ctypes.c_size_t(mmap.PAGESIZE)) == 0


@pytest.fixture(scope="session", autouse=True)
def finalizes_mpi():
    """It is not to blame for the memory that a test has left."""
    yield
    MPI.Finalize()


@pytest.fixture(scope="module")
def buffer():
    memory = MPI.Alloc_mem(100)
    yield memory
    MPI.Free_mem(memory)


@pytest.fixture(scope="module")
def rt():
    with mpool.Runtime("mlock") as runtime:
        yield runtime


def test_clean(buffer, rt):
    # More than the watcher's first table holds.
    for memory in [MPI.Alloc_mem(64) for _ in range(3000)]:
        MPI.Free_mem(memory)
    rt.alloc(64).free()


def test_leaks_mpi_memory(buffer):
    MPI.Alloc_mem(12345)  # @leak


def test_leaks_a_lock():
    lock_a_page()


def test_unlocks_what_is_not_locked():
    libc.munlock(ctypes.byref(ctypes.create_string_buffer(8)), ctypes.c_size_t(8))


def test_writes_after_free(rt):
    with rt.alloc(64) as block:
        address = block.address
    ctypes.memset(address, 0, 8)


@pytest.mark.allow_leaks(max_bytes=10)
def test_beyond_its_limit():
    with mpool.Runtime("mlock") as own:
        own.alloc(4321)


@pytest.mark.allow_leaks
def test_allowed_of_each_sort(rt):
    lock_a_page()
    MPI.Alloc_mem(4000)
    leakcheck.track(4096, 1, "buffer")
    rt.alloc(20)
    with mpool.Runtime("mlock") as own:
        own.alloc(300)


def test_last(buffer):
    pass
