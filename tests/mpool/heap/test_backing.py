"""Huge pages, NUMA placement and shared pools, by the kernel's account."""

import pickle
import warnings
from pathlib import Path

import pytest

import mpool
from memory import counting
from mpool._heap.backing import why_no_transparent_pages
from support import MiB


def flags_of(address):
    for entry in Path("/proc/self/smaps").read_text().split("\n"):
        first = entry.partition(" ")[0]
        if "-" in first:
            low, high = (int(bound, 16) for bound in first.split("-"))
        elif first == "VmFlags:" and low <= address < high:
            return entry.split()
    raise AssertionError("not mapped")


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", ["transparent", "explicit"])
def test_huge_pages_or_the_reason_why_not(start, sim, kind, shared):
    with warnings.catch_warnings(record=True, action="always") as warned:
        runtime = start(sim, huge_pages=kind, shared=shared)
        blocks = [runtime.alloc(2 * MiB) for _ in range(2)]
    blocks[0].array()[:] = 1
    flags, reasons = flags_of(blocks[0].address), " ".join(str(each.message) for each in warned)
    assert all(region.address % (2 * MiB) == region.nbytes % (2 * MiB) == 0 for region in sim.live)
    assert reasons.count("vm.nr_hugepages") == (kind == "explicit" and "ht" not in flags)
    if "ht" not in flags:
        assert (
            ("hg" in flags)
            == (why_no_transparent_pages(shared) is None)
            != ("transparent huge pages are off" in reasons)
        )


def test_numa_placement(start):
    with (
        warnings.catch_warnings(record=True, action="always") as warned,
        start(counting(), numa_node=0).alloc(MiB) as block,
    ):
        if warned:
            assert "cannot be bound to NUMA node 0 (mbind: " in str(warned[0].message)
        else:
            assert f"{block.address:x} bind:0" in Path("/proc/self/numa_maps").read_text()
    with pytest.raises(ValueError, match="no such node"):
        start(counting(), numa_node=1000)


def test_another_process_maps_a_block(start, child, uring):
    runtime = start(uring, shared=True)
    with runtime.alloc(64), runtime.alloc(100) as block:
        block.view()[:4] = b"ping"
        program = """
            import pickle, sys
            view = pickle.loads(bytes.fromhex(sys.argv[1])).map()
            assert (len(view), view[:4]) == (100, b"ping")
            view[:4] = b"pong"
        """
        child(program, pickle.dumps(shared := block.share()).hex())
        assert block.view()[:4] == b"pong"
        for wrong in ({"offset": -200}, {"nbytes": 1 << 40}, {"nbytes": -1}):
            with pytest.raises(mpool.MpoolError, match="its chunk has only"):
                shared._replace(**wrong).map()
    runtime.trim()
    with runtime.alloc(100), pytest.raises(mpool.MpoolError, match="cannot map the block"):
        shared.map()
    with start(counting()).alloc(1) as private, pytest.raises(mpool.MpoolError, match="shared=True"):
        private.share()
