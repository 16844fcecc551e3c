"""An adapter with no active port, on a native transport that is really unloaded."""

import signal
import sys

import numpy
import pytest

import btl
from memory import pinned_slots
from support import TESTS, MiB, run, status_bytes


def test_a_block_leaked_in_an_orphaned_pool_gives_one_record(program, openib):
    report = program("portless_adapter", "leak", openib, "hca0:2,hca1:0").stderr
    assert "1,048,576 bytes in 1 blocks are definitely lost in loss record 1 of 1" in report
    assert "(portless_adapter.py:22)" in report
    assert "Orphaned pool openib:hca1 (no active port) held 1,048,576 bytes" in report
    assert "deregistered at finalize, before openib was unloaded" in report


def test_with_no_port_at_all_the_component_goes_at_start_up(program, openib):
    assert (
        program("portless_adapter", "no_port", openib, "hca0:0,hca1:0").stderr.count("has no active port")
        == 1
    )


def test_control_the_raw_function_crashes_after_the_same_unload(openib):
    result = run(
        [sys.executable, TESTS / "mpool/programs/portless_adapter.py", "raw_call", openib, "hca0:2,hca1:0"]
    )
    assert (result.returncode, result.stdout) == (-signal.SIGSEGV, "unloaded\n")


@pytest.mark.parametrize("leak", [False, True])
@pytest.mark.parametrize("native", [False, True])
def test_locked_pages_follow_the_books(start, openib, native, leak):
    before = status_bytes("VmLck")
    runtime = start(btl.from_library(openib, options="devices=hca0:1") if native else "mlock")
    block, registration = runtime.alloc(MiB), runtime.pool().register(numpy.ones(MiB, "uint8"))
    assert status_bytes("VmLck") - before == runtime.pool().stats().registered_bytes >= 2 * MiB
    if not leak:
        block.free()
        registration.release()
    assert runtime.finalize().ok is not leak
    assert status_bytes("VmLck") == before


@pytest.mark.parametrize("leak", [False, True])
def test_the_rings_slots_follow_the_books(start, uring, leak):
    device = start(uring).pool().device  # A second user keeps the ring open, to be read afterwards.
    runtime = start(uring)
    block, registration = runtime.alloc(MiB), runtime.pool().register(numpy.ones(MiB, "uint8"))
    segments = [*block.segments["uring:0"], *registration.segments]
    assert sorted(pinned_slots(device)) == sorted(segment[:2] for segment in segments)
    if not leak:
        block.free()
        registration.release()
    assert runtime.finalize().ok is not leak
    assert pinned_slots(device) == []
