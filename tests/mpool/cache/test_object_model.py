"""The cache against real arrays, tensors and mmaps that are freed, resized and reused. The bytes that io_uring reads
through each key are the oracle.

`python test_object_model.py MONITOR EXAMPLES KIND...` runs it in a process of its own.
"""

import ctypes
import functools
import itertools
import mmap
import os
import sys
import threading
import traceback
from concurrent.futures import Future

import numpy
import pytest
from churn import malloc_churn
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import btl
import mpool
from btl._spi import live_region, make
from mpool._base.libc import memory_file
from support import PAGE, run

SLOTS = 4
DEVICES = {
    "plain": {"alignment": PAGE},
    "no-overlap": {"alignment": PAGE, "overlap": False},
    "by-address": {"by_address": True},
}
slots = st.integers(0, SLOTS - 1)
sizes = st.sampled_from([200, 3000, 3000, 70_000, 300_000])
stamps = itertools.count(1)


class Thing:
    """One object. Only `value` refers to it, apart from the cache."""

    def __init__(self, kind, nbytes):
        self.kind, self.holds, self.pin = kind, 0, None
        if kind == "tensor":
            import torch

            self.value = torch.empty(nbytes, dtype=torch.uint8)
        elif kind == "array":
            self.value = numpy.empty(nbytes, "uint8")
        else:
            self.value = mmap.mmap(
                -1, nbytes, flags=mmap.MAP_SHARED if kind == "shared" else mmap.MAP_PRIVATE
            )

    @property
    def extent(self):
        if self.kind == "tensor":
            return self.value.data_ptr(), self.value.untyped_storage().nbytes()
        return ctypes.addressof(ctypes.c_char.from_buffer(self.value)), len(self.value)

    def view(self, part):
        whole = self.value if self.kind in ("array", "tensor") else memoryview(self.value)
        half = len(whole) // 2
        return {"all": self.value, "head": whole[:half], "tail": whole[half:]}[part]


def unless_unwatched(step):
    """With no monitor, a device that forbids overlap refuses a region of which a neighbour holds only a part."""

    @functools.wraps(step)
    def attempt(self, **arguments):
        try:
            step(self, **arguments)
        except mpool.RegistrationError as error:
            is_documented = (self.monitor, self.device) == ("off", "no-overlap") and self.segments_in_use()
            if not (is_documented and "unwatched and only partly held" in str(error)):
                raise

    return attempt


class ObjectModel(RuleBasedStateMachine):
    def __init__(self, monitor, kinds):
        super().__init__()
        self.monitor, self.kinds, self.things, self.held = monitor, kinds, {}, []
        self.runtime = None
        self.waiting = []  # The segments, extent, object and future of each release that waits.

    @initialize(
        device=st.sampled_from(sorted(DEVICES)),
        mode=st.sampled_from(["auto", "owner"]),
        threads=st.sampled_from(["caller", "serialized"]),
    )
    def start(self, device, mode, threads):
        self.device, self.mode, self.wire = device, mode, memory_file("wire")
        uring = make("uring")
        (self.ring,) = uring.open()
        # The kernel takes any bytes, though the transport asks for whole pages.
        exact = btl.from_functions(
            "exact",
            self.ring.register,
            self.ring.deregister,
            close=uring.close,
            alignment=1,
            threading="serialized",
        )
        self.sim = btl.Simulated("t", {"0": 1}, backend=exact, threading=threads, **DEVICES[device])
        self.runtime = mpool.Runtime([self.sim], report=None, cache=mode, monitor=self.monitor)
        self.pool, self.failures_planned = self.runtime.pool(), 0
        for slot in range(SLOTS):
            self.things[slot] = Thing(self.kinds[slot % len(self.kinds)], 3000)

    def assert_reaches(self, segments, address, nbytes):
        """A new stamp at each end of each segment must come out through its key."""
        assert len(segments) == 1 or self.device == "no-overlap"
        position = address
        for segment in segments:
            region = live_region(self.sim, segment.key)
            assert region.address <= position
            end = min(region.address + region.nbytes, address + nbytes)
            length = min(8, end - position)
            for place in (position, end - length):
                stamp = next(stamps).to_bytes(8, "little")[:length]
                ctypes.memmove(place, stamp, length)
                self.ring.write_fixed(self.wire, place, length, region.backend_key)
                assert os.pread(self.wire, length, 0) == stamp, "stale bytes moved"
            position = end
        assert position == address + nbytes

    def free_if_unused(self, thing, *, on_another_thread=False):
        if thing.holds or thing in self.things.values():
            return
        extent = thing.extent
        if on_another_thread:
            worker = threading.Thread(target=delattr, args=[thing, "value"])
            worker.start()
            worker.join()
            if thing.kind in ("array", "tensor") and any(
                region.address == extent[0] for region in self.sim.live
            ):
                # Its deregister waits for our next call, so its memory must wait too.
                assert Thing(thing.kind, extent[1]).extent[0] != extent[0] or self.device != "by-address"
                self.pool.progress()
        else:
            del thing.value
        self.sim.note_freed(*extent)
        self.assert_pin_has_ended(thing)
        self.use_by_address(*extent)

    def assert_pin_has_ended(self, thing):
        if thing.pin:
            with pytest.raises((mpool.InvalidReleaseError, mpool.RegistrationError)):
                _ = thing.pin.segments
        thing.pin = None

    def use_by_address(self, address, nbytes):
        if self.device == "by-address":
            self.sim.use("0", address, nbytes)

    @rule(slot=slots, kind=st.integers(0, 3), nbytes=sizes, on_another_thread=st.booleans())
    def replace(self, slot, kind, nbytes, on_another_thread):
        self.free_if_unused(self.things.pop(slot), on_another_thread=on_another_thread)
        self.things[slot] = Thing(self.kinds[kind % len(self.kinds)], nbytes)

    @rule(slot=slots, nbytes=sizes, how=st.sampled_from(["empty and back", "set", "share", "grow"]))
    def resize(self, slot, nbytes, how):
        thing = self.things[slot]
        address, before = thing.extent
        if thing.kind == "tensor" and thing.holds and thing.value.untyped_storage().resizable():
            with pytest.raises(BufferError):
                thing.value.untyped_storage().resize_(0)
        if thing.holds or thing.kind not in ("array", "tensor") or nbytes == before:
            return
        if thing.kind == "array":
            # A neighbour's registration may be keeping it alive, and then numpy must refuse.
            if sys.getrefcount(thing.value) > 2:
                assert self.device == "no-overlap"
                return
            thing.value.resize(nbytes, refcheck=False)
        elif how == "set" or thing.value.is_shared():
            thing.value.set_(thing.value.new_empty(nbytes))
        elif self.device == "no-overlap" and self.segments_in_use():
            return  # A neighbour may hold the page that they share.
        elif how == "share":
            thing.value.share_memory_()
        elif how == "empty and back":
            thing.value.untyped_storage().resize_(0)
            thing.value.untyped_storage().resize_(before)
        else:
            thing.value.resize_(before + nbytes)
            for _ in range(2):
                self.pool.progress()  # torch moves it unseen, and the cache finds that out here.
        self.sim.note_freed(address, before)
        self.assert_pin_has_ended(thing)

    @rule(
        slot=slots,
        part=st.sampled_from(["all", "all", "head", "tail"]),
        mode=st.sampled_from([None, None, None, "auto", "owner", "held"]),
        keep=st.booleans(),
    )
    @unless_unwatched
    def register(self, slot, part, mode, keep):
        thing = self.things[slot]
        registration = self.pool.register(thing.view(part), cache=mode)
        thing.holds += 1
        self.held.append((registration, thing))
        self.assert_reaches(registration.segments, registration.address, registration.nbytes)
        if not keep:
            self.release(-1)

    @rule(slot=slots)
    def an_unchanged_owner_hits(self, slot):
        thing = self.things[slot]
        can_stay = self.device == "plain" or (
            self.device == "by-address" and thing.kind in ("array", "tensor")
        )
        if can_stay and not thing.holds:
            self.pool.flush()
            self.pool.register(thing.value, cache="owner").release()
            registers = self.sim.registers
            self.pool.register(thing.view("tail"), cache="owner").release()
            assert self.sim.registers == registers or self.segments_in_use()

    @rule(chosen=st.lists(slots, min_size=1, max_size=3))
    @unless_unwatched
    def register_many(self, chosen):
        with self.pool.register_many([self.things[slot].value for slot in chosen]) as batch:
            for slot, segments in zip(chosen, batch.segments, strict=True):
                self.assert_reaches(segments, *self.things[slot].extent)

    @rule(index=st.integers(0, 9))
    def release(self, index):
        if self.held:
            registration, thing = self.held.pop(index % len(self.held))
            registration.release()
            thing.holds -= 1
            self.free_if_unused(thing)

    @rule(slot=slots, part=st.sampled_from(["all", "head", "tail"]))
    @unless_unwatched
    def pin(self, slot, part):
        thing, registers = self.things[slot], self.sim.registers
        was_pinned, thing.pin = thing.pin, self.pool.pin(thing.view(part))
        thing.whole_pin = self.pool.pin(thing.value)
        assert not was_pinned or self.sim.registers == registers

    @rule(slot=slots)
    def unpin(self, slot):
        self.pool.unpin(self.things[slot].value)
        self.assert_pin_has_ended(self.things[slot])

    @rule(index=st.integers(0, 9))
    def release_after_a_transfer(self, index):
        if self.held:
            registration, thing = self.held.pop(index % len(self.held))
            extent, future = (registration.address, registration.nbytes), Future()
            self.waiting.append((registration.segments, extent, thing, future))
            registration.release(after=future)

    @rule(index=st.integers(0, 9))
    def finish_a_transfer(self, index):
        if self.waiting:
            *_, thing, future = self.waiting.pop(index % len(self.waiting))
            future.set_result(None)
            self.pool.progress()
            thing.holds -= 1
            self.free_if_unused(thing)

    def segments_in_use(self):
        """With the address and size that they must reach, for each registration, pin and release that waits."""
        things = {
            *self.things.values(),
            *(each[1] for each in self.held),
            *(each[2] for each in self.waiting),
        }
        # A view's pin holds all of its object, but lists only the segments under the view.
        pins = [pin for each in things if each.pin for pin in (each.pin, each.whole_pin)]
        handles = [registration for registration, _ in self.held] + pins
        return [(each.segments, (each.address, each.nbytes)) for each in handles] + [
            each[:2] for each in self.waiting
        ]

    @rule(number=st.sampled_from(["EAGAIN", "EINTR"]), nth=st.integers(1, 2))
    def fail_in_passing(self, number, nth):
        if self.failures_planned - self.sim.failures["deregister"] < 2:
            self.failures_planned += 1
            self.sim.fail("0", "deregister", number, nth)

    @rule()
    def flush(self):
        self.pool.flush()
        held = {segment.key for segments, _ in self.segments_in_use() for segment in segments}
        assert {region.key for region in self.sim.live} == held

    @invariant()
    def every_key_and_address_is_good(self):
        for segments, extent in self.segments_in_use():
            self.assert_reaches(segments, *extent)
        for thing in self.things.values():
            self.use_by_address(*thing.extent)
        assert self.sim.violations == []

    def teardown(self):
        if isinstance(sys.exception(), Exception):
            traceback.print_exc()  # Where a failure does not recur, Hypothesis may say only that it is flaky.
        for *_, future in self.waiting:
            future.set_result(None)
        if self.runtime:
            report = self.runtime.finalize()
            os.close(self.wire)
            assert (report.errors, self.sim.live, self.sim.violations) == ([], [], [])
            assert sum(leak.blocks for leak in report.leaks) == len(self.held)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("monitor", "examples", "first"),
    [
        ("userfaultfd", 40, "tensor"),
        ("hooks", 40, "array"),
        slow("off", 300, "tensor"),
        slow("userfaultfd", 1000, "tensor"),
        slow("hooks", 1000, "tensor"),
    ],
)
def test_objects_are_never_served_stale(uring, monitor, examples, first):
    if first == "tensor":
        pytest.importorskip("torch")
    result = run(
        [sys.executable, __file__, monitor, examples, first, "array", "private", "shared"], timeout=1200
    )
    if "is not available" in result.stderr:
        pytest.skip(result.stderr.splitlines()[-1])
    assert result.returncode == 0, result.stdout + result.stderr


if __name__ == "__main__":
    mpool.Runtime([], report=None, monitor=sys.argv[1]).finalize()
    options = settings(
        max_examples=int(sys.argv[2]),
        stateful_step_count=40,
        deadline=None,
        derandomize=True,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # Addresses differ from run to run, so a failing case cannot be shrunk.
    )
    with malloc_churn():
        run_state_machine_as_test(lambda: ObjectModel(sys.argv[1], sys.argv[3:]), settings=options)
