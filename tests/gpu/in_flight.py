"""Memory that the GPU still has to read. test_cuda.py runs each case in a process of its own.

Usage: in_flight.py CASE ARGUMENT...
"""

import ctypes
import itertools
import random
import signal
import sys
import threading
import time
import types

import numpy
import pytest
from driver import NON_BLOCKING, Event, address_of, cu, flags_at, library, stand_in, use_gpu

import btl
import mpool
from btl._spi import fences_of
from interrupting import interrupted
from support import KiB, MiB

IS_STAND_IN = hasattr(library, "stand_in_advance")


class Gpu:
    """Queues copies to fresh places on one GPU, and later checks what arrived."""

    def __init__(self, ordinal=0, nbytes=256 * MiB):
        self.context = use_gpu(ordinal)
        self.streams = [0, cu.cuStreamCreate(0), cu.cuStreamCreate(NON_BLOCKING)]
        self._start = self._next = cu.cuMemAlloc(nbytes)
        self._expected = []

    def send(self, address, nbytes, stream=-1):
        byte = len(self._expected) % 200 + 1
        ctypes.memset(address, byte, nbytes)
        cu.cuCtxPushCurrent(self.context)
        cu.cuMemcpyHtoDAsync(self._next, address, nbytes, self.streams[stream])
        cu.cuCtxPopCurrent()
        self._expected.append((self._next - self._start, nbytes, byte))
        self._next += nbytes

    def check(self):
        arrived = numpy.empty(self._next - self._start, "uint8")
        cu.cuCtxPushCurrent(self.context)
        cu.cuCtxSynchronize()
        cu.cuMemcpyDtoH(arrived.ctypes.data, self._start, arrived.nbytes)
        cu.cuCtxPopCurrent()
        wrong = [each for each in self._expected if (arrived[each[0] : each[0] + each[1]] != each[2]).any()]
        assert not wrong, f"{len(wrong)} of {len(self._expected)} copies have other bytes"
        assert not (IS_STAND_IN and stand_in("unpinned_in_use").value)


def every_byte_arrives(room, checking):
    import torch

    chance, gpus = random.Random(7), [Gpu(ordinal) for ordinal in range(2 if IS_STAND_IN else 1)]
    budget = {"full": 512 * KiB, "roomy": None}[room]
    with mpool.Runtime("cuda", pool_max_bytes=budget, checking=checking) as runtime:
        pool = runtime.pool()
        heap = pool.heap(torch.zeros(512 * KiB, dtype=torch.uint8))
        for _ in range(5000):
            nbytes, source = int(2 ** chance.uniform(0, 17)), chance.choice([runtime, pool, heap])
            gpu, stream = chance.choice(gpus), chance.randrange(3)
            kind = chance.choice(["block", "viewed", "array", "tensor", "numpy", "registered", "held", "off"])
            if kind in ("block", "viewed"):
                with source.alloc(nbytes) as block:
                    value = block.array() if kind == "viewed" else None
                    gpu.send(block.address, nbytes, stream)
            elif kind in ("array", "tensor"):
                value = source.empty(nbytes, torch.uint8 if kind == "tensor" else "uint8")
                gpu.send(address_of(value), nbytes, stream)
            elif kind == "numpy":
                with source.numpy_allocator(1):
                    value = numpy.empty(nbytes, "uint8")
                gpu.send(address_of(value), nbytes, stream)
            elif (
                chance.random() < 0.3
            ):  # Each of these waits for the GPU, which leaves less in flight for the others.
                value = torch.empty(nbytes, dtype=torch.uint8)
                with pool.register(value, cache=None if kind == "registered" else kind):
                    gpu.send(address_of(value), nbytes, stream)
            value = None
            if IS_STAND_IN and chance.random() < 0.1:
                library.stand_in_advance(chance.randrange(8))
        heap.close()
    assert runtime.finalize().ok
    for gpu in gpus:
        gpu.check()


def closing_a_heap_or_a_runtime_waits():
    gpu, memory = Gpu(), numpy.zeros(MiB, "uint8")
    with mpool.Runtime("cuda") as runtime:
        with runtime.pool().heap(memory) as heap:
            array = heap.empty(KiB, "uint8")
            gpu.send(address_of(array), KiB)
            del array
        memory[:] = 0
        with runtime.alloc(KiB) as block:
            gpu.send(block.address, KiB)
    gpu.check()


def a_chunk_is_pinned_again_only_behind_a_fence():
    gpu = Gpu()
    with mpool.Runtime("cuda") as runtime:
        pool = runtime.pool()
        busy, lost = pool.empty(64 * KiB, "uint8"), pool.empty(64 * KiB, "uint8")
        gpu.send(address_of(busy), busy.nbytes)
        pool.invalidate(address_of(lost), lost.nbytes)
        before = pool.stats()
        pool.register(lost).release()
        assert pool.stats().total_registered_bytes == 2 * before.registered_bytes
        gpu.check()


def memory_that_cuda_reaches_is_fenced_with_any_pools(sort, transports):
    gpu = Gpu()
    pinned = numpy.ctypeslib.as_array((ctypes.c_uint8 * MiB).from_address(cu.cuMemHostAlloc(MiB, 0)))
    pools = {"none": [], "other": [btl.Simulated("sim")], "unloaded": ["cuda"]}[transports]
    with mpool.Runtime(pools) as runtime:
        heap = runtime.heap(bytearray(100) if sort == "extended" else pinned, permanent=True)
        if sort == "extended":
            heap.extend(pinned)
        if transports == "unloaded":
            runtime.unload("cuda")
        for _ in range(50):
            array = heap.empty(300 * KiB, "uint8")
            gpu.send(address_of(array), array.nbytes)
            del array
        assert heap.stats().largest_free_bytes == MiB
        if sort == "closed":
            heap.close()
            pinned[:] = 0
    pinned[:] = 0
    gpu.check()
    assert not IS_STAND_IN or (stand_in("live_events").value, contexts_retained()) == (0, [1, 0])


def device_memory_is_fenced():
    gpu, source = Gpu(), cu.cuMemHostAlloc(KiB, 0)
    with mpool.Runtime([btl.Simulated("sim", memory=("host", "cuda"))]) as runtime:
        pool, address = runtime.pool(), cu.cuMemAlloc(KiB)
        with pool.register_range(address, KiB, memory="cuda:0") as whole, pool.heap(whole) as heap:
            with heap.alloc(KiB):
                cu.cuMemcpyHtoDAsync(address, source, KiB, gpu.streams[-1])
                copied = Event(gpu.streams[-1])
            with heap.alloc(KiB):
                assert copied.query()


# These need the stand-in's own books.


def contexts_retained():
    return list((ctypes.c_long * 2).in_dll(library, "stand_in_retained"))


def ordinary_memory_starts_nothing_and_is_not_fenced():
    for step in (int, lambda: cu.cuInit(0), use_gpu):
        step()
        before = contexts_retained()
        with mpool.Runtime([]) as runtime, runtime.heap(numpy.empty(MiB, "uint8")) as heap:
            heap.alloc(KiB).free()
            assert heap.stats().set_aside_bytes == 0 and contexts_retained() == before
        is_started = library.cuDevicePrimaryCtxGetState(0, *[ctypes.byref(ctypes.c_int())] * 2) == 0
        assert is_started == (step is not int)


def await_waits(count):
    while stand_in("waits").value < count:
        time.sleep(0.01)


def on_another_thread(work):
    (thread := threading.Thread(target=work, daemon=True)).start()
    thread.join(10)
    assert not thread.is_alive()


def frees_are_fenced_in_batches_and_nothing_waits():
    gpu = Gpu()
    with mpool.Runtime("cuda") as runtime:
        runtime.reserve(64 * MiB)
        for _ in range(2000):
            with runtime.alloc(16 * KiB) as block:
                gpu.send(block.address, block.nbytes)
        assert stand_in("waits").value == 0 and 0 < stand_in("fences").value < 10
        assert runtime.stats().set_aside_bytes == 2000 * 16 * KiB
        assert {row.state for row in runtime.inventory()} == {"set-aside", "spare"}
        gpu.check()
        runtime.pool().progress()
        assert runtime.stats().set_aside_bytes == 0
    assert stand_in("live_events").value == 0


def a_heap_stays_small_while_the_gpu_keeps_up(events="available"):
    gpu = Gpu()
    stand_in("has_no_events").value = events == "refused"
    with mpool.Runtime("cuda") as runtime:
        for _ in range(200):
            array = runtime.empty(MiB, "uint8")
            gpu.send(address_of(array), MiB)
            del array
            library.stand_in_advance(1)
        is_old = not hasattr(library, "cuCtxRecordEvent")
        assert (
            runtime.stats().peak_reserved_bytes <= (128 if is_old else 8 if events == "refused" else 3) * MiB
        )
    gpu.check()


def events_are_used_again():
    gpu = Gpu()
    with mpool.Runtime("cuda") as runtime:
        for _ in range(20 * 3):
            with runtime.alloc(4 * MiB) as block:
                gpu.send(block.address, KiB)
            if runtime.stats().set_aside_bytes == 12 * MiB:
                runtime.trim()
        assert stand_in("live_events").value <= 4
    gpu.check()


def an_event_outlives_the_wait_for_it():
    gpu, memory, component = Gpu(), cu.cuMemHostAlloc(KiB, 0), btl.Cuda()
    (device,) = component.open()
    gpu.send(memory, KiB)
    stand_in("is_stalled").value = 1
    assert not fences_of(device).record().wait(0.01)
    await_waits(1)
    component.close()
    assert stand_in("live_events").value == 1
    stand_in("is_stalled").value = 0


def blocks_that_another_thread_takes_back_are_room():
    gpu = Gpu()
    with mpool.Runtime("cuda") as runtime, runtime.pool().heap(numpy.zeros(MiB + 64, "uint8")) as heap:

        def send():
            with heap.alloc(MiB) as block:
                gpu.send(block.address, KiB)

        def take_back():
            cu.cuCtxSynchronize()
            on_another_thread(runtime.pool().progress)

        send()
        for point in itertools.count():
            if not interrupted(point, send, ["/mpool/_heap/"], by=take_back):
                break
        assert point > 20
    gpu.check()


def a_thread_that_makes_a_fence_keeps_no_other_waiting():
    use_gpu()
    with mpool.Runtime("cuda") as runtime:
        pool, array = runtime.pool(), numpy.ones(KiB)
        for point in itertools.count():
            held = pool.register(array, cache="off")
            fence = fences_of(pool.device).record
            if not interrupted(point, fence, by=lambda held=held: on_another_thread(held.release)):
                break
        held.release()
        assert point > 20


def an_interrupted_free_leaves_a_fence():
    gpu = Gpu()
    with mpool.Runtime("cuda", pool_max_bytes=MiB) as runtime:
        runtime.alloc(MiB).free(after=Event(0))  # The first has more points than the rest.
        for point in itertools.count():
            with runtime.alloc(MiB) as block:
                gpu.send(block.address, KiB)
                event = Event(gpu.streams[-1])
                was_reached = interrupted(point, lambda: block.free(after=event))  # noqa: B023
            while not (block := runtime.try_alloc(MiB)):
                cu.cuEventSynchronize(event.handle)
            gpu.send(block.address, KiB)
            block.free()
            if not was_reached:
                break
        assert point > 20
    gpu.check()


def an_interrupted_close_still_ends_the_heap():
    gpu = Gpu()
    with mpool.Runtime("cuda", cache="held") as runtime:
        heap = runtime.pool().heap(numpy.zeros(MiB, "uint8"))
        with heap.alloc(KiB) as block:
            gpu.send(block.address, KiB)
        stand_in("is_stalled").value = 1
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            heap.close()
        stand_in("is_stalled").value = 0
        gpu.check()
        runtime.pool().progress()
        assert runtime.stats().registered_bytes == 0


def a_wait_at_a_limit_keeps_to_its_timeout_and_can_be_interrupted():
    gpu = Gpu()
    with mpool.Runtime("cuda", pool_max_bytes=MiB) as runtime:
        with runtime.alloc(MiB) as block:
            gpu.send(block.address, MiB)
        stand_in("is_stalled").value = 1
        assert runtime.try_alloc(MiB, timeout=0.05) is None
        await_waits(1)
        cu.cuStreamBeginCapture(gpu.streams[1], 0)
        assert runtime.try_alloc(MiB, timeout=0.05) is None
        cu.cuStreamEndCapture(gpu.streams[1], ctypes.byref(ctypes.c_size_t()))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            runtime.alloc(MiB)
        stand_in("is_stalled").value = 0
        with runtime.alloc(MiB) as block:
            gpu.send(block.address, MiB)
    gpu.check()


def a_drop_outwaits_another_thread_that_waits_for_the_gpu():
    """That thread has claimed the array's region. The drop may return, but the memory must wait."""
    gpu = Gpu()
    with mpool.Runtime("cuda", cache="owner") as runtime:
        pool, box = runtime.pool(), [numpy.ones(MiB, "uint8")]
        pool.register(box[0]).release()
        address = address_of(box[0])
        gpu.send(address, MiB)
        stand_in("is_stalled").value = 1
        (flushing := threading.Thread(target=pool.flush, daemon=True)).start()
        await_waits(1)
        (dropping := threading.Thread(target=box.clear, daemon=True)).start()
        dropping.join(1.5)
        others = [numpy.full(MiB, 255, "uint8") for _ in range(4)]
        assert flushing.is_alive() and address not in map(address_of, others)
        stand_in("is_stalled").value = 0
        dropping.join()
        flushing.join()
        assert flags_at(address) is None
    gpu.check()


def an_event_stands_in_for_the_fence(sort):
    gpu = Gpu()

    class CUevent(int):
        pass

    with mpool.Runtime("cuda", pool_max_bytes=2 * MiB) as runtime:
        runtime.reserve(2 * MiB)
        slow, quick = runtime.alloc_many([MiB, MiB])
        gpu.send(quick.address, MiB, 1)
        gpu.send(slow.address, MiB, 2)
        event = Event(gpu.streams[1])
        quick.free(after=event if sort == "object" else CUevent(event.handle))
        assert runtime.try_alloc(MiB) is None
        cu.cuEventSynchronize(event.handle)
        stand_in("is_stalled").value = 1
        with runtime.alloc(MiB) as block:
            stand_in("is_stalled").value = 0
            gpu.send(block.address, MiB)
        slow.free()
    gpu.check()


def an_event_says_nothing_of_a_view_that_outlives_it():
    gpu = Gpu()
    with mpool.Runtime("cuda", pool_max_bytes=MiB) as runtime:
        block = runtime.alloc(MiB)
        view = block.array()
        gpu.send(block.address, KiB)
        block.free(after=Event(gpu.streams[-1]))
        cu.cuCtxSynchronize()
        runtime.pool().progress()
        gpu.send(address_of(view), KiB)
        del view
        with runtime.alloc(MiB) as block:
            gpu.send(block.address, KiB)
    gpu.check()


def a_capture_is_never_spoiled(sort):
    gpu = Gpu()
    stream, is_capturing = gpu.streams[1 if "blocking" in sort else 2], False

    def is_current_stream_capturing():
        if "blocking" in sort:  # torch's current stream is the legacy one, and it raises the driver's answer.
            raise RuntimeError("operation would make the legacy stream depend on a capturing blocking stream")
        return sort == "torch-current" and is_capturing

    if "torch" in sort:
        torchs = types.SimpleNamespace(cuda_stream=stream, stream_id=1)
        sys.modules["torch.cuda"] = types.SimpleNamespace(
            is_initialized=lambda: True,
            is_current_stream_capturing=is_current_stream_capturing,
            current_stream=lambda: torchs,
            graph=types.SimpleNamespace(default_capture_stream=None if sort == "torch-current" else torchs),
        )
    with mpool.Runtime("cuda", cache="owner") as runtime:
        pool, dropped, kept = runtime.pool(), numpy.ones(MiB, "uint8"), numpy.ones(MiB, "uint8")
        pool.register(dropped).release()
        address, held, block = address_of(dropped), pool.register(kept, cache="held"), pool.alloc(KiB)
        gpu.send(address_of(kept), MiB, 0)
        gpu.send(block.address, KiB, 0)
        pool.register(idle := numpy.ones(MiB, "uint8")).release()
        gpu.send(address_of(idle), MiB, 0)
        event = Event(0)
        cu.cuStreamBeginCapture(stream, 0)
        is_capturing = True
        block.free(after=event)
        held.release()
        for _ in range(20):
            array = pool.empty(MiB, "uint8")
            gpu.send(address_of(array), MiB, 0)
            del array
        del dropped
        assert flags_at(address) is None
        pool.register(numpy.ones(MiB, "uint8")).release()
        pool.progress(), pool.flush(), runtime.trim()
        assert flags_at(address_of(kept)) is not None and pool.stats().reserved_bytes >= 20 * MiB
        cu.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_size_t()))
        is_capturing = False
        pool.flush()
        assert pool.stats().regions == 0
    gpu.check()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
