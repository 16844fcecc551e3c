"""How the public objects print, and that only their factories make them."""

import numpy
import pytest

import btl
import leakcheck
import mpool


@pytest.mark.parametrize("kind", [mpool.Block, mpool.Heap, mpool.Registration])
def test_a_handle_cannot_be_made_by_hand(kind):
    with pytest.raises(TypeError, match=f"a {kind.__name__} comes from"):
        kind()


def test_a_handle_prints_its_size_its_place_and_whether_it_has_ended(start, sim):
    pool, array = start(sim).pool(), numpy.zeros(1 << 16, "uint8")
    block, held, heap = pool.alloc(100), pool.register(array), pool.heap(array)
    assert repr(block).startswith(f"<mpool.Block of 100 bytes at {block.address:#x} from ")
    assert repr(held) == f"<mpool.Registration of 65536 bytes at {held.address:#x} on {pool.name}, held>"
    assert repr(heap).startswith("<mpool.Heap over 64 KiB of host memory at 0x")
    block.free(), held.release(), heap.close()
    assert [repr(each).rpartition(", ")[2] for each in (block, held, heap)] == [
        "freed>",
        "released>",
        "closed>",
    ]


def test_hints_print_as_they_were_given_and_can_be_keys():
    assert repr(btl.Hints(memory="host")) == "btl.Hints(memory=('host',))"
    assert len({btl.Hints(memory="host"), btl.Hints(memory="host"), btl.Hints()}) == 2


def test_a_report_prints_its_counts():
    report = leakcheck.snapshot()
    assert (
        repr(report) == f"<leakcheck.Report: {len(report.leaks)} loss records, {len(report.errors)} errors>"
    )


def test_dir_lists_the_names_that_btl_loads_on_demand():
    assert set(btl.__all__) <= set(dir(btl))
