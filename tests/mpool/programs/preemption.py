"""Stops one operation at each point where threads can switch, and runs another on a second thread meanwhile.

Usage: preemption.py FIRST SECOND,SECOND,... VARIANT
"""

import contextlib
import errno
import itertools
import mmap
import sys
import threading

import leakcheck
import mpool
from memory import CApi, libc, map_pages, simulated, touch
from support import PAGE

BLOCKED_SECONDS = 0.01  # If the second has not ended by then, it probably waits for the first.
MISUSES = mpool.InvalidFreeError, mpool.InvalidReleaseError
ENDINGS = {"free", "free_address"}, {"release"}  # Of two from one set, exactly one must fail.
# The devices' traits, and the runtime's settings.
VARIANTS = {
    "caller": ({}, {}),
    "concurrent": ({"threading": "concurrent"}, {"max_idle_bytes": 3 * PAGE}),
    "strict": ({"threading": "serialized", "overlap": False}, {"checking": True}),
}


class Stage:
    """Two pools, an idle region, a held one, a block from a heap that has been retired, and a `Heap`."""

    def __init__(self, traits, settings):
        self.sims = a, b, _ = [simulated(name, **traits) for name in "abc"]
        self.runtime = mpool.Runtime([a], report=None, max_regions=6, pool_chunk_bytes=8 * PAGE, **settings)
        self.pool, self.address = self.runtime.pool(), map_pages(16)
        self.block, self.viewed = self.runtime.alloc(64), self.runtime.alloc(64)
        self.runtime.load(b)
        touch(self.pool, self.address, 2 * PAGE)
        self.held = self.pool.register_range(self.address + 8 * PAGE, PAGE, cache="held")
        self.kept = self.pool.register_range(self.address + 10 * PAGE, PAGE)
        self.heap = self.pool.heap(mmap.mmap(-1, 4 * PAGE))
        self.blocks, self.registrations, self.errors = [self.viewed], [self.kept], []

    def alloc(self):
        self.blocks.append(self.runtime.alloc(64))

    def pool_alloc(self):
        self.blocks.append(self.pool.alloc(64))

    def many(self):
        self.runtime.free_many(self.runtime.alloc_many([64, 9 * PAGE]))

    def empty(self):
        self.pool.empty(64, "uint8").resize(9 * PAGE, refcheck=False)

    def heap_alloc(self):
        try:
            self.blocks.append(self.heap.alloc(PAGE, label="new"))
        except mpool.MpoolError as error:
            if "is closed" not in str(error):
                raise

    def new_heap(self):
        with self.pool.heap(mmap.mmap(-1, PAGE)) as heap, heap.alloc(1):
            pass

    def close_heap(self):
        self.heap.close()

    def free(self):
        self.block.free()

    def free_address(self):
        self.runtime.free(self.block.address)

    def view(self):
        self.viewed.view()[0] = 1

    def hold_block(self):
        self.registrations.append(self.pool.register(self.viewed))

    def keys(self):
        assert None not in (self.kept.key, *self.viewed.keys.values())

    def stats(self):
        assert self.runtime.stats().regions >= 0

    def snapshot(self):
        assert len(leakcheck.snapshot().errors) == 0

    def miss(self):
        self.registrations.append(self.pool.register_range(self.address + PAGE, 2 * PAGE))

    def batch(self):
        self.registrations.append(
            self.pool.register_many([self.address + PAGE, self.address + 12 * PAGE], PAGE)
        )

    def release(self):
        self.held.release()

    def invalidate(self):
        self.pool.invalidate(self.address, 16 * PAGE)

    def remap(self):
        map_pages(1, at=self.address)

    def c_call(self):
        api = CApi(self.pool)
        if (ticket := api.acquire(self.address + 14 * PAGE, PAGE)) < 0:
            assert ticket in (-errno.ENODEV, -errno.ENOSPC), ticket
        else:
            assert api.release(ticket) in (0, -errno.ENODEV)

    def other_runtime(self):
        if self.pool.device.overlap:
            with mpool.Runtime([self.sims[0]], report=self.errors.append) as runtime:
                touch(runtime.pool(), self.address + 4 * PAGE, PAGE)

    def flush(self):
        self.runtime.trim()
        self.pool.flush()

    def load(self):
        with contextlib.suppress(ValueError):  # It is loaded already.
            self.runtime.load(self.sims[2])

    def unload(self):
        self.runtime.unload("a")

    def finalize(self):
        self.runtime.finalize()

    def perform(self, name):
        try:
            getattr(self, name)()
        except (mpool.TransportGoneError, mpool.FinalizedError, mpool.LimitError):
            pass
        except Exception as error:
            self.errors.append(error)

    def check(self, is_misuse):
        assert len(self.errors) == is_misuse and all(isinstance(each, MISUSES) for each in self.errors), (
            self.errors
        )
        assert len({block.address for block in self.blocks}) == len(self.blocks)
        for handle in (self.block, self.held, *self.blocks, *self.registrations, self.heap):
            handle.__exit__()
        for owner in (self.runtime, self.pool):
            assert owner._heap_table == 0 or owner._heap_table == owner._heap.address
        with contextlib.suppress(mpool.FinalizedError), self.runtime.alloc(64) as block:
            assert set(block.keys) == {
                name for name, pool in self.runtime.pools.items() if pool.state == "owned"
            }
        report = self.runtime.finalize()
        assert len(report.errors) <= is_misuse, str(report)
        for sim in self.sims:
            assert not (sim.violations or sim.loaded or sim.live), (sim.violations, sim.loaded, sim.live)
        world = self.runtime._context.tables.header
        assert (world.first_heap, world.first_cache, world.borrowed_heaps) == (0, 0, 0), (
            "the kernels still point to a table"
        )
        libc.munmap(self.address, 16 * PAGE)


def preempt(stage, point, first, second):
    """Returns whether the first operation has that many points."""
    seen, other = itertools.count(), threading.Thread(target=stage.perform, args=[second])

    def profile(frame, event, argument):
        if event in ("call", "c_return") and "/mpool/_" in frame.f_code.co_filename and next(seen) == point:
            other.start()
            other.join(BLOCKED_SECONDS)

    sys.setprofile(profile)
    stage.perform(first)
    sys.setprofile(None)
    if other.ident is None:
        return False
    other.join()
    return True


def main(first, seconds, variant):
    runs = 0
    for second in seconds.split(","):
        for point in itertools.count():
            stage = Stage(*VARIANTS[variant])
            was_reached = preempt(stage, point, first, second)
            try:
                stage.check(was_reached and any({first, second} <= ending for ending in ENDINGS))
            except AssertionError as error:
                error.add_note(f"{second} ran at point {point} of {first}")
                raise
            runs += 1
            if not was_reached:
                break
    print(runs)


if __name__ == "__main__":
    main(*sys.argv[1:])
