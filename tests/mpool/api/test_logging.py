"""The logger "mpool"."""

import logging

import numpy
import pytest

from memory import FAKE, libc, map_pages, simulated, touch, wait_until
from support import PAGE, MiB


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.DEBUG, "mpool")
    return lambda: caplog.messages


def test_a_runtimes_life(start, sim, lines):
    runtime = start(sim, cache="manual")
    assert [touch(runtime.pool(), FAKE, PAGE) for _ in range(2)] == [False, True]
    assert len(lines()) == 2
    runtime.finalize(), runtime.finalize()
    assert lines() == [
        "sim is loaded, with sim:0",
        f"sim:0 registered {PAGE >> 10} KiB at {FAKE:#x}",
        f"sim:0 deregisters {PAGE >> 10} KiB at {FAKE:#x}: its transport is being unloaded",
        "sim is unloaded at finalize",
    ]


def another(pool):
    touch(pool, FAKE + MiB, PAGE)


@pytest.mark.parametrize(
    ("traits", "settings", "action", "reason"),
    [
        ({}, {"max_regions": 1}, another, "evicted to stay within the pool's most regions or bytes"),
        ({}, {"max_idle_bytes": 2 * PAGE}, another, "evicted to stay within max_idle_bytes"),
        ({"capacity_bytes": 2 * PAGE}, {}, another, "evicted because a device is full"),
        ({}, {}, lambda pool: pool.flush(), "flushed"),
        ({}, {}, lambda pool: pool.invalidate(FAKE, 1), "invalidated by the program"),
        ({}, {}, lambda pool: touch(pool, FAKE, 3 * PAGE), "replaced by a region that overlaps it"),
        ({}, {"cache": "off"}, id, "released, and not kept idle"),
    ],
)
def test_each_deregister_has_its_reason(start, lines, traits, settings, action, reason):
    pool = start(simulated(**traits), **{"cache": "manual", **settings}).pool()
    touch(pool, FAKE, 2 * PAGE)
    action(pool)
    assert [line.partition(": ")[2] for line in lines() if "deregisters" in line] == [reason]
    pool.flush()
    pool.register_range(FAKE, PAGE, cache="off").release()  # In a slot that had another reason.
    assert lines()[-1].endswith("released, and not kept idle")


def test_an_owners_end(start, sim, lines):
    pool = start(sim, cache="owner").pool()
    pool.register(numpy.zeros(10)).release()
    pool.progress()
    assert lines()[-1].endswith("invalidated because its owner ended or moved")


def test_an_unmap_is_logged_with_no_further_call(start, monitor, lines):
    pool, address = start(simulated(threading="concurrent")).pool(), map_pages(1)
    touch(pool, address, PAGE)
    libc.munmap(address, PAGE)
    wait_until(
        lambda: lines()[-1].endswith("invalidated because its memory was unmapped, moved or discarded")
    )


def test_a_handler_runs_outside_the_devices_lock_and_cannot_fail_a_call(start, sim, lines):
    pool, locked = start(sim, cache="off").pool(), []

    def broken(record):
        locked.append(pool._cache.gate.table.holder != 0)
        raise RuntimeError

    logging.getLogger("mpool").addFilter(broken)
    try:
        pool.register_range(FAKE, PAGE).release()
    finally:
        logging.getLogger("mpool").removeFilter(broken)
    assert (locked, sim.live) == ([False, False], [])


def test_a_program_that_does_not_log_imports_nothing_for_it(child):
    child("""
        import sys, btl, mpool
        with mpool.Runtime([btl.from_functions("nic", id, id)], cache="off") as runtime:
            runtime.pool().register(bytearray(1)).release()
        assert "logging" not in sys.modules
    """)


def test_a_closed_stream_at_exit_prints_no_traceback(program):
    result = program("logs_to_a_closed_stream")
    assert result.stderr == "" and "counting is unloaded at exit" in result.stdout
