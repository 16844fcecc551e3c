"""Live blocks never overlap or change: each is filled with its own byte, across threads and failures."""

import collections
import contextlib
import ctypes
import gc
import itertools
import mmap
import random
import sys
import threading
from concurrent.futures import Future

import numpy
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import mpool
from memory import check_inventory, simulated
from support import PAGE, KiB, MiB

sizes = st.integers(1, 600) | st.integers(600, 20 * KiB) | st.integers(20 * KiB, 300 * KiB)
sources = st.sampled_from(["runtime", "pool", "heap", "runtime's heap"])


class HeapModel(RuleBasedStateMachine):
    """No rule has a precondition. What is live depends on how threads ran, and hypothesis needs the same choices."""

    @initialize(
        checking=st.booleans(), budget=st.sampled_from([None, MiB]), cap=st.sampled_from([None, 128 * KiB])
    )
    def start(self, checking, budget, cap):
        self.sims = [simulated("a", max_region_bytes=cap), simulated("b", overlap=False)]
        options = {"pool_max_bytes": budget, "pool_spare_bytes": 256 * KiB, "quarantine_bytes": 64 * KiB}
        self.runtime = mpool.Runtime(self.sims, report=None, cache="held", checking=checking, **options)
        self.live, self.views, self.fills = [], [], itertools.cycle(range(1, 200))
        self.checking, self.budget = checking, budget
        self.heap = self.runtime.pool().heap(mmap.mmap(-1, MiB), label="own memory")
        self.sources = {"runtime": self.runtime, "pool": self.runtime.pool(), "heap": self.heap}
        self.sources["runtime's heap"] = self.runtime.heap(mmap.mmap(-1, 64 * KiB))
        self.lent_bytes = MiB + 64 * KiB
        self.automatic, self.set_aside, self.awaited = [], [], []

    @rule(source=st.sampled_from(["heap", "runtime's heap"]), nbytes=sizes)
    def extend(self, source, nbytes):
        with contextlib.suppress(mpool.RegistrationError):
            self.sources[source].extend(mmap.mmap(-1, nbytes))
            self.lent_bytes += nbytes

    @rule(source=sources)
    def the_largest_free_block_fits_without_growing(self, source):
        before = self.sources[source].stats()
        if before.largest_free_bytes:
            self.live.append(self.filled(self.sources[source].alloc(before.largest_free_bytes)))
            assert self.sources[source].stats().total_reserved_bytes == before.total_reserved_bytes

    @rule(index=st.integers(0, 99), how=st.sampled_from(["free", "free_many"]))
    def free_under_a_transfer(self, index, how):
        if not self.live:
            return
        (block, fill), transfer = self.live.pop(index % len(self.live)), Future()
        raw = numpy.ctypeslib.as_array((ctypes.c_uint8 * block.nbytes).from_address(block.address))
        self.awaited.append((raw, fill, transfer))
        if how == "free":
            block.free(after=transfer)
        else:
            self.runtime.free_many([block.address], after=transfer)

    @rule(index=st.integers(0, 99))
    def end_a_transfer(self, index):
        if not self.awaited:
            return
        self.awaited.pop(index % len(self.awaited))[2].set_result(None)
        self.runtime.pool().progress()

    def allocate(self, nbytes, power, source, method="alloc"):
        try:
            block = getattr(self.sources[source], method)(nbytes, alignment=1 << power)
        except mpool.RegistrationError as error:
            assert method == "alloc" or not isinstance(error, mpool.LimitError)
            return None
        return block and self.filled(block, power)

    def filled(self, block, power=6):
        assert block.address % (1 << power) == 0
        block.array()[:] = fill = next(self.fills)
        return block, fill

    @rule(
        nbytes=sizes, power=st.integers(0, 15), source=sources, method=st.sampled_from(["alloc", "try_alloc"])
    )
    def alloc(self, nbytes, power, source, method):
        self.live += filter(None, [self.allocate(nbytes, power, source, method)])

    @rule(many=st.lists(sizes, max_size=6), source=sources, label=st.sampled_from([None, "a", "b"]))
    def alloc_many(self, many, source, label):
        with contextlib.suppress(mpool.RegistrationError):
            self.live += map(self.filled, self.sources[source].alloc_many(many, label=label))

    @rule(count=st.integers(0, 5))
    def free_many(self, count):
        self.runtime.free_many(block for block, _ in self.live[:count])
        del self.live[:count]

    @rule(nbytes=sizes, source=sources, by_numpy=st.booleans())
    def empty(self, nbytes, source, by_numpy):
        blocks = self.runtime.stats().blocks
        with contextlib.suppress(mpool.RegistrationError), self.sources[source].numpy_allocator(nbytes):
            array = (numpy if by_numpy else self.sources[source]).empty(nbytes, "uint8")
            self.keep_if_pooled(array, blocks)

    def keep_if_pooled(self, array, blocks_without_it):
        if self.runtime.stats().blocks > blocks_without_it:
            array[:] = fill = next(self.fills)
            self.automatic.append((array, fill))

    @rule(nbytes=st.none() | sizes)
    def resize_or_drop(self, nbytes):
        if not self.automatic:
            return
        array, fill = self.automatic.pop(0)
        if nbytes:
            kept, blocks = min(nbytes, len(array)), self.runtime.stats().blocks
            array.resize(nbytes, refcheck=False)
            assert (array[:kept] == fill).all()
            self.keep_if_pooled(array, blocks - 1)

    @rule()
    def put_aside(self):
        if not self.live:
            return
        self.set_aside.append(self.live.pop()[0])
        self.set_aside[-1].set_aside()

    @rule(index=st.integers(0, 99), how=st.sampled_from(["handle", "address", "viewed"]))
    def free(self, index, how):
        if not self.live:
            return
        block, fill = self.live.pop(index % len(self.live))
        if how == "viewed" and not self.checking:
            self.views.append((block.array(), fill))
        self.runtime.free(block.address if how == "address" else block)

    @rule(seed=st.integers(0, 999))
    def churn_on_threads(self, seed):
        def churn(chance):
            mine = []
            for _ in range(15):
                mine += filter(
                    None,
                    [self.allocate(int(2 ** chance.uniform(0, 17)), 6, chance.choice(list(self.sources)))],
                )
                if mine and chance.random() < 0.8:
                    block, fill = mine.pop(chance.randrange(len(mine)))
                    assert (block.array() == fill).all()
                    block.free()
            self.live += mine

        threads = [threading.Thread(target=churn, args=[random.Random(seed + index)]) for index in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    @rule(which=st.integers(0, 1), error=st.sampled_from(["EIO", "ENOMEM"]))
    def inject(self, which, error):
        self.sims[which].fail("0", "register", error)

    @rule()
    def trim(self):
        self.views.clear()
        while self.set_aside:
            self.set_aside.pop().return_to_pool()
        self.runtime.trim()

    @invariant()
    def blocks_are_apart_intact_and_registered(self):
        arrays = [(block.array(), fill) for block, fill in self.live] + self.views + self.automatic
        arrays += [(raw, fill) for raw, fill, _ in self.awaited]
        spans = sorted((array.ctypes.data, array.ctypes.data + array.nbytes) for array, _ in arrays)
        assert all(low[1] <= high[0] for low, high in itertools.pairwise(spans))
        assert all(array.min() == fill == array.max() for array, fill in arrays)
        stats = self.runtime.stats()
        assert (stats.blocks, stats.requested_bytes) == (
            len(self.live + self.automatic),
            sum(block.nbytes for block, _ in self.live + self.automatic),
        )
        in_chunks = stats.reserved_bytes - self.lent_bytes
        assert 0 <= in_chunks <= 2 * (self.budget or 1 << 40)
        heaps = [self.sources[name].stats() for name in ("heap", "runtime's heap")]
        rounding = sum(region.nbytes for region in self.sims[0].live) - stats.reserved_bytes
        assert 0 <= rounding < PAGE * sum(heap.chunks for heap in heaps)

    @invariant()
    def the_inventory_adds_up(self):
        check_inventory(self.runtime, self.sims)

    @invariant()
    def the_inventory_gives_each_block_its_state(self):
        by_state = collections.Counter()
        for row in self.runtime.inventory():
            if row.pool == "a:0":  # Every heap is registered with this pool.
                by_state[row.state] += row.nbytes
        # The rest of the last page of a heap's memory is held by the heap's registration.
        rounding = sum(region.nbytes for region in self.sims[0].live) - self.runtime.stats().reserved_bytes
        assert by_state["held"] == rounding + sum(block.nbytes for block, _ in self.live)
        assert by_state["viewed"] == sum(array.nbytes for array, _ in self.views + self.automatic)
        assert by_state["set-aside"] == sum(
            each.nbytes for each in self.set_aside + [raw for raw, *_ in self.awaited]
        )

    def teardown(self):
        if hasattr(self, "runtime"):
            for block, _ in self.live:
                block.free()
            self.automatic.clear()
            while self.awaited:
                self.end_a_transfer(0)
            self.heap.close()
            self.sources["runtime's heap"].close()
            self.trim()
            self.runtime.pool().flush()
            assert self.runtime.stats().spans == 0 and self.runtime.finalize().ok
            assert [(sim.violations, sim.live) for sim in self.sims] == [([], [])] * 2


@pytest.mark.untraced
def test_an_array_goes_at_once_though_the_device_refused_its_first_chunk(start, sim):
    pool = start(sim).pool()
    sim.fail("0", "register", "ENOMEM")
    gc.disable()
    try:
        pool.empty(600, "uint8")
        assert (sim.failures["register"], pool.stats().blocks) == (1, 0)
    finally:
        gc.enable()


@pytest.mark.parametrize("examples", [25, pytest.param(1000, marks=pytest.mark.slow)])
def test_live_blocks_never_overlap_or_change(examples):
    case, interval = HeapModel.TestCase, sys.getswitchinterval()
    case.settings = settings(max_examples=examples, stateful_step_count=30)
    sys.setswitchinterval(1e-5)
    try:
        case().runTest()
    finally:
        sys.setswitchinterval(interval)
