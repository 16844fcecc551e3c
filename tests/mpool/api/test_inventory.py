"""What is pinned, and labels on registrations."""

import inspect
import threading

import numpy
import pytest

from memory import FAKE, CApi, check_inventory, private_map, simulated, touch
from support import PAGE, KiB, MiB


def test_every_state(start, sim):
    runtime = start(sim, cache="manual", pool_chunk_bytes=MiB)
    pool = runtime.pool()
    touch(pool, FAKE, 3 * PAGE)
    pool.register_range(FAKE + MiB, 10, permanent=True, label="ring")
    freed, aside = pool.alloc(3000, label="freed"), pool.alloc(500, label="late")
    kept = [freed.array(), runtime.empty(100, "u1", label="empty")]
    freed.free(), aside.set_aside()
    with pool.alloc(1000, label="page"), pool.register_range(FAKE + 2 * MiB, PAGE, label="weights"):
        assert check_inventory(runtime, [sim]) == {
            ("idle", ""): (1, 3 * PAGE),
            ("permanent", "ring"): (1, PAGE),
            ("held", "weights"): (1, PAGE),
            ("held", "page"): (1, 1000),
            ("viewed", "freed"): (1, 3000),
            ("viewed", "empty"): (1, 100),
            ("set-aside", "late"): (1, 500),
            ("spare", ""): (2, 2 * MiB - 4600),
        }
    kept.clear()
    assert runtime.stats().viewed_bytes == 0
    runtime.finalize()
    assert runtime.inventory() == ()


def test_rows_name_their_line_and_print_as_a_table(start, sim):
    runtime = start(sim, cache="manual")
    line = inspect.currentframe().f_lineno + 1
    held = [runtime.pool().register_range(FAKE + n * MiB, 64 * KiB, label="{kv}") for n in range(3)]
    (row,) = runtime.inventory()
    assert (row.pool, row.stack[0].file, row.stack[0].line) == ("sim:0", __file__, line)
    assert str(runtime.inventory()).splitlines() == [
        "Pool   State  Count     Size  Label  Made at",
        f"sim:0  held       3  192 KiB  {{kv}}   test_inventory.py:{line}",
        "Total                192 KiB",
    ]
    for registration in held:
        registration.release()


def test_a_shared_byte_counts_once(start, sim):
    runtime = start(sim, cache="manual")
    pool = runtime.pool()
    with (
        pool.register_range(FAKE + 1, 4 * PAGE - 2, label="whole"),
        pool.register_range(FAKE + PAGE, 100, label="part"),
        pool.alloc(PAGE, label="block") as block,
        pool.register(block, label="again"),
    ):
        rows = check_inventory(runtime, [sim])
    sizes = [rows["held", label] for label in ("whole", "part", "block", "again")]
    assert sizes == [(1, 4 * PAGE - 100), (1, 100), (1, PAGE), (1, 0)]


def test_segments_batches_and_c_holders(start):
    sim = simulated(max_region_bytes=2 * PAGE)
    runtime = start(sim, cache="manual")
    pool, arrays = runtime.pool(), [private_map(1), private_map(1)]
    touch(pool, FAKE + 2 * MiB, PAGE)
    api = CApi(pool)
    ticket = api.acquire(FAKE + 2 * MiB, PAGE)
    with (
        pool.register_range(FAKE, 5 * PAGE, label="long"),
        pool.register_many([FAKE + MiB, FAKE + MiB + 4 * PAGE], PAGE, label="ranges"),
        pool.register_many(arrays, label="objects"),
        pool.alloc(5 * PAGE, label="oversize"),
    ):
        assert check_inventory(runtime, [sim]) == {
            ("held", "long"): (1, 5 * PAGE),
            ("held", "ranges"): (2, 2 * PAGE),
            ("held", "objects"): (2, 2 * PAGE),
            ("held", "oversize"): (1, 5 * PAGE),
            ("held", ""): (1, PAGE),
        }
    api.release(ticket)


@pytest.mark.parametrize("memory", ["mapping", "device", "block", "empty"])
def test_a_heap_over_the_callers_memory(start, memory):
    sim = simulated(memory=("host", "cuda"))
    runtime = start(sim)
    pool, outer = runtime.pool(), None
    if memory == "device":
        outer = pool.register_range(FAKE, MiB, memory="cuda:0")
    elif memory == "block":
        outer = pool.alloc(MiB)
    under = outer or (pool.empty(MiB, "u1") if memory == "empty" else private_map(MiB // PAGE))
    with pool.heap(under, label="store") as heap, heap.alloc(64 * KiB, label="page"):
        rows = check_inventory(runtime, [sim])
    assert (rows["held", "page"], rows["spare", "store"]) == ((1, 64 * KiB), (1, MiB - 64 * KiB))
    if outer:
        outer.__exit__()


def test_a_report_shows_a_registrations_label(start, sim):
    runtime = start(sim)
    runtime.pool().register(numpy.zeros(10), label="weights")
    runtime.pool().register_many([numpy.zeros(10)], label="batch")
    runtime.pool().register(numpy.zeros(10))
    origins = sorted(origin for leak in runtime.finalize().leaks for origin in leak.origins)
    assert origins == [
        f"registration (sim:0){tail}" for tail in ("", ' labelled "batch"', ' labelled "weights"')
    ]


@pytest.mark.parametrize(("label", "error"), [(5, TypeError), ("a\nb", ValueError), ("x" * 81, ValueError)])
def test_a_bad_label_registers_nothing(start, sim, label, error):
    with pytest.raises(error, match="label"):
        start(sim).pool().register(numpy.zeros(10), label=label)
    assert sim.registers == 0


def test_it_can_be_read_while_other_threads_work(start):
    sim = simulated(threading="concurrent")
    runtime, stop = start(sim, cache="manual", max_idle_bytes=4 * PAGE, pool_spare_bytes=0), threading.Event()

    def work():
        number = 0
        while not stop.is_set():
            number += 1
            with (
                runtime.alloc(1 << number % 20),
                runtime.pool().register_range(FAKE + number % 9 * MiB, PAGE),
            ):
                runtime.pool().heap(private_map(4)).close()

    worker = threading.Thread(target=work)
    worker.start()
    try:
        for _ in range(300):
            assert all(row.nbytes >= 0 for row in runtime.inventory()) and min(runtime.stats().values()) >= 0
    finally:
        stop.set(), worker.join()
    check_inventory(runtime, [sim])
