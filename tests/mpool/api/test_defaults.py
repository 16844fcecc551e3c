"""With nothing set, the program behaves as it would without us, and what we keep does not grow."""

import ctypes
import sys

import numpy
import pytest

from memory import FAKE, counting
from support import PAGE, MiB


@pytest.mark.parametrize(
    "case",
    [
        "dates_come_first",
        "loads_and_unloads_keep_nothing",
        "a_reader_maps_each_chunk_once",
        "ctrl_c_before_a_fork_reaches_the_parent",
        pytest.param("call_sites_are_forgotten", marks=pytest.mark.extended),
        pytest.param("five_million_large_blocks", marks=pytest.mark.slow),
    ],
)
def test_case(program, case):
    program("defaults", case)


def test_a_fork_does_not_copy_a_released_array(program, uring, monitor):
    program("defaults", "a_fork_shares_a_released_array")


def test_the_memlock_budget_spares_a_device_that_linux_does_not_charge(program):
    result = program("defaults", "a_device_that_is_not_charged")
    assert (result.stdout, result.stderr) == ("228 3\n", "")


def test_the_memlock_budget_binds_a_device_that_it_charges_and_says_so_once(program):
    result = program("defaults", "a_device_that_is_charged")
    assert result.stdout.startswith("0 ") and result.stderr.count("RLIMIT_MEMLOCK is 8 MiB") == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: numpy.empty(9999, object),
        lambda: memoryview(numpy.empty(9999, object)),
        lambda: numpy.empty(9999, [("number", "f8"), ("name", object)]),
        lambda: (ctypes.py_object * 9999)(),
    ],
)
def test_a_heap_cannot_lie_over_python_objects(start, sim, make):
    runtime = start(sim)
    pool = runtime.pool()
    with pool.register(make()) as registration:
        for memory in (make(), registration):
            with pytest.raises(ValueError, match="Python objects"):
                pool.heap(memory)
    pool.heap(memoryview(numpy.empty(9999, [("Offset", "f8")]))).close()
    assert runtime.finalize().ok


def test_the_work_of_stats_grows_no_faster_than_the_heaps(start):
    pool = start(counting(), cache="manual").pool()

    def calls_with_more_heaps(first):
        for number in range(first, first + 100):
            with pool.register_range(FAKE + number * MiB, PAGE) as memory:
                pool.heap(memory, permanent=True)
        calls = []
        sys.setprofile(lambda *event: calls.append(0))
        pool.stats()
        sys.setprofile(None)
        return len(calls)

    assert calls_with_more_heaps(0) * 2.1 > calls_with_more_heaps(100)
