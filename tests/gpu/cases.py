"""What test_cuda.py runs, each in a process of its own, since the driver is found through LD_LIBRARY_PATH.

Usage: cases.py CASE ARGUMENT...
"""

import contextlib
import errno
import itertools
import mmap
import os
import random
import sys
import threading
import warnings

import numpy
import pytest
from driver import PORTABLE, address_of, cu, flags_at, map_new, stand_in, use_gpu

import btl
import mpool
from interrupting import interrupted
from memory import become_unprivileged, counting
from support import PAGE, MiB


def pins_and_leaves_the_context_alone():
    with mpool.Runtime("cuda") as runtime:
        pool, array = runtime.pool(), numpy.ones(100_003, "uint8")
        for _ in range(3):
            pool.register(array[5:9]).release()
        assert (pool.name, pool.stats().hits, cu.cuCtxGetCurrent()) == ("cuda:0", 2, 0)
        context, address = use_gpu(), array.ctypes.data
        assert flags_at(address + 100_002) & PORTABLE
        box = [array]
        del array
        (thread := threading.Thread(target=box.clear)).start()
        thread.join()
        assert flags_at(address) is None
        with runtime.alloc(MiB) as block:
            assert flags_at(block.address) is not None and cu.cuCtxGetCurrent() == context
    assert runtime.finalize().ok and flags_at(block.address) is None


def pin_pins_a_tensor_in_place():
    import torch

    use_gpu()
    tensor, back, device = torch.arange(1 << 16), torch.zeros(1 << 16, dtype=torch.int64), cu.cuMemAlloc(MiB)
    address, nbytes = tensor.data_ptr(), tensor.nbytes
    with mpool.Runtime("cuda") as runtime:
        pool = runtime.pool()
        assert flags_at(address) is None
        generation = pool.pin(tensor[5:9]).generation
        pool.flush()
        assert tensor.data_ptr() == address and flags_at(address) & flags_at(address + nbytes - 1) & PORTABLE
        assert pool.pin(tensor.view(256, 256).t()).generation == generation
        cu.cuMemcpyHtoD(device, address, nbytes)
        cu.cuMemcpyDtoH(pool.pin(back).address, device, nbytes)
        assert torch.equal(back, torch.arange(1 << 16))
        tensor.untyped_storage().resize_(0)
        assert flags_at(address) is None
        tensor.untyped_storage().resize_(nbytes)
        address = tensor.data_ptr()
        assert pool.pin(tensor).generation != generation and flags_at(address) & PORTABLE
        pool.unpin(back)
        del tensor
        assert flags_at(address) is None and flags_at(back.data_ptr()) is None
        with pytest.raises(TypeError, match="could be unmapped unseen"):
            pool.pin(mmap.mmap(-1, MiB))
    assert runtime.finalize().ok


def an_interrupted_release_unpins():
    use_gpu()
    array = numpy.ones(MiB, "uint8")
    with mpool.Runtime("cuda") as runtime:
        # Ctrl-C must be able to end the wait for the GPU, which comes first. The next call then unpins.
        for files, next_call in (("cuda/device.py", int), ("", runtime.pool().progress)):
            for point in itertools.count():
                registration = runtime.pool().register(array, cache="off")
                was_reached = interrupted(point, registration.release, [f"/btl/_transports/{files}"])
                next_call()
                assert flags_at(array.ctypes.data) is None, point
                if not was_reached:
                    break
            assert point > 5
    assert runtime.finalize().ok


def leaves_what_others_pinned():
    use_gpu()
    array, allocated = numpy.ones(MiB, "uint8"), cu.cuMemHostAlloc(MiB, 0)
    cu.cuMemHostRegister(array.ctypes.data, array.nbytes, 0)
    with mpool.Runtime("cuda") as runtime:
        runtime.pool().register(array).release()
        runtime.pool().register_range(allocated + PAGE, PAGE).release()
        partly = numpy.ones(MiB, "uint8")
        cu.cuMemHostRegister(partly.ctypes.data, MiB // 2, 0)
        with pytest.raises(mpool.RegistrationError, match="pinned already") as refused:
            runtime.pool().register(partly)
        assert refused.value.status == 712
    cu.cuMemHostUnregister(array.ctypes.data)
    cu.cuMemHostUnregister(partly.ctypes.data)
    cu.cuMemFreeHost(allocated)


def read_only_memory():
    use_gpu()
    device, writable = cu.cuMemAlloc(PAGE), numpy.ones(PAGE, "uint8")
    pages = mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
    with mpool.Runtime("cuda") as runtime:
        with runtime.pool().register(writable, access=btl.Access.REMOTE_READ):
            cu.cuMemcpyDtoH(writable.ctypes.data, device, PAGE)
        is_refused = runtime.pool().device.needs_writable
        outcome = pytest.raises(mpool.RegistrationError) if is_refused else contextlib.nullcontext()
        with outcome, runtime.pool().register(pages) as registration:
            cu.cuMemcpyHtoD(device, registration.address, PAGE)


def every_live_object_can_be_copied_whole(mode, monitor):
    import torch

    use_gpu()
    chance, live, held, device = random.Random(0), [], [], cu.cuMemAlloc(MiB)
    with mpool.Runtime("cuda", cache=mode, monitor=monitor) as runtime:
        for _ in range(8000):
            step = chance.choice(["make", "register", "register", "release", "free"])
            if step == "make" or not live:
                nbytes = int(2 ** chance.uniform(0, 19))
                live.append(
                    numpy.ones(nbytes, "uint8")
                    if chance.random() < 0.5
                    else torch.ones(nbytes, dtype=torch.uint8)
                )
            elif step == "register":
                value = chance.choice(live)
                held.append(
                    runtime.pool().register(value[chance.randrange(len(value)) :: chance.choice([1, 3])])
                )
                del value
            while held and (len(held) > 6 or step == "release"):
                held.pop(chance.randrange(len(held))).release()
                step = "done"
            while live and (len(live) > 10 or step == "free"):
                live.pop(chance.randrange(len(live)))
                step = "done"
            for position in range(len(live)):
                cu.cuMemcpyHtoD(device, address_of(live[position]), len(live[position]))
        assert runtime.stats().hits > (50 if (mode, monitor) == ("auto", "off") else 1000)
        for registration in held:
            registration.release()
    assert runtime.finalize().ok


class DeviceArray:
    def __init__(self, address, nbytes):
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


def key_of(pool, address, nbytes):
    with pool.register_range(address, nbytes, memory="cuda:0") as registration:
        return registration.key


def a_new_allocation_gets_a_new_key(overlap):
    use_gpu()
    with mpool.Runtime([counting(memory="cuda", overlap=overlap == "overlap")]) as runtime:
        pool, stays, keys, addresses = runtime.pool(), cu.cuMemAlloc(4 * MiB), set(), set()
        first = key_of(pool, stays, 4 * MiB)
        for _ in range(200):
            comes_and_goes = cu.cuMemAlloc(4 * MiB)
            key = key_of(pool, comes_and_goes, 4 * MiB)
            assert key not in keys and key == key_of(pool, comes_and_goes + PAGE, PAGE)
            assert key_of(pool, stays, PAGE) == first
            keys.add(key), addresses.add(comes_and_goes)
            cu.cuMemFree(comes_and_goes)
        assert len(addresses) < 200 and pool.stats().regions <= 1 + len(addresses)
    assert runtime.finalize().ok


def even_while_the_old_one_is_held():
    use_gpu()
    runtime, address = mpool.Runtime([counting(memory="cuda")], report=None), cu.cuMemAlloc(4 * MiB)
    with runtime.pool().register_range(address, MiB, memory="cuda:0") as old:
        cu.cuMemFree(address)
        assert cu.cuMemAlloc(4 * MiB) == address
        assert key_of(runtime.pool(), address, MiB) != old.key
    assert [error.kind for error in runtime.finalize().errors] == ["unmapped-while-held"]


def a_range_over_several_mappings():
    use_gpu()
    size = 2 * MiB
    base = cu.cuMemAddressReserve(4 * size, 0, 0, 0)
    for number in range(3):
        map_new(base + number * size, size)
    with mpool.Runtime([counting(memory="cuda")]) as runtime:
        pool = runtime.pool()
        first = key_of(pool, base, 3 * size)
        assert key_of(pool, base, 3 * size) == first == key_of(pool, base + size, PAGE)
        cu.cuMemUnmap(base + size, size)
        map_new(base + size, size)
        assert key_of(pool, base, 3 * size) != first
        pool.flush()
        key_of(pool, base, 4 * size)  # The last quarter is not mapped, so nothing vouches for it.
        assert pool.stats().regions == 0


def a_pin_outlasts_the_next_mapping():
    use_gpu()
    size = 2 * MiB
    base = cu.cuMemAddressReserve(2 * size, 0, 0, 0)
    for address in (base, base + size):
        map_new(address, size)
    with mpool.Runtime([counting(memory="cuda")]) as runtime:
        pool, tensor = runtime.pool(), DeviceArray(base, size)
        key_of(pool, base, 2 * size)
        key = pool.pin(tensor).key
        cu.cuMemUnmap(base + size, size)
        map_new(base + size, size)
        key_of(pool, base + size, size)
        assert pool.pin(tensor).key == key


def remapped_memory_under_a_live_tensor_misses(mode):
    """As vLLM's sleep mode does it."""
    use_gpu()
    size = 2 * MiB
    map_new(base := cu.cuMemAddressReserve(size, 0, 0, 0), size)

    runtime, tensor = (
        mpool.Runtime([counting(memory="cuda")], cache=mode, report=None),
        DeviceArray(base, size),
    )
    pool = runtime.pool()
    for register in (
        pool.register,
        lambda value: pool.register_many([base], size, memory="cuda:0", owner=value),
    ):
        holder = pool.register(tensor) if mode == "held" else contextlib.nullcontext()
        with holder:
            register(tensor).release()
            misses = pool.stats().misses
            register(tensor).release()
            assert pool.stats().misses == misses
            cu.cuMemUnmap(base, size)
            map_new(base, size)
            register(tensor).release()
            assert pool.stats().misses == misses + 1
    assert "cuda.bindings" not in sys.modules


def a_leak_is_reported():
    runtime = mpool.Runtime("cuda", report=None)
    runtime.pool().register(numpy.ones(1000, "uint8"))
    report = runtime.finalize()
    assert [(leak.kind, leak.nbytes) for leak in report.leaks] == [("definite", 1000)] and not report.errors


def a_forked_child_calls_nothing():
    use_gpu()
    warnings.simplefilter("ignore", DeprecationWarning)
    device = cu.cuMemAlloc(MiB)
    with mpool.Runtime(["cuda", counting(memory="cuda")]) as runtime:
        box = [numpy.ones(MiB)]
        held = runtime.pool("cuda:0").register(box[0])
        key_of(runtime.pool("counting:0"), device, MiB)
        if os.fork() == 0:
            held.release()
            box.clear()
            runtime.finalize()
            with mpool.Runtime([counting(memory="cuda")]) as own:
                key_of(own.pool(), device, MiB)
            with pytest.raises(btl.UnavailableError, match="forked"):
                mpool.Runtime("cuda")
            os._exit(0)
        assert os.wait()[1] == 0 and flags_at(box[0].ctypes.data) is not None
        held.release()


# These need the stand-in's own books.


def out_of_memory_evicts():
    with mpool.Runtime("cuda", cache="owner") as runtime:
        stand_in("pinned_limit").value = 3 * MiB
        arrays = [numpy.ones(MiB, "uint8") for _ in range(8)]
        for array in arrays:
            runtime.pool().register(array).release()
        assert runtime.stats().evictions == 5
        with pytest.raises(mpool.LimitError, match="CUDA_ERROR_OUT_OF_MEMORY"):
            runtime.pool().register_many(arrays)
    assert (stand_in("pinned_bytes").value, stand_in("retained").value) == (0, 0)


def the_driver_shuts_down_first():
    runtime, array = mpool.Runtime("cuda", cache="owner"), numpy.ones(MiB)
    runtime.pool().register(array).release()
    runtime.alloc(100).free()
    stand_in("is_shutting_down").value = 1
    assert runtime.finalize().ok


def it_uses_the_threads_own_gpu():
    use_gpu(1)
    with mpool.Runtime("cuda") as runtime:
        assert (runtime.pool().name, runtime.pool().device.needs_writable) == ("cuda:1", True)
        assert stand_in("retained").value == 0
    with mpool.Runtime([btl.Cuda(device=0)]) as runtime:
        assert (runtime.pool().name, stand_in("retained").value) == ("cuda:0", 1)
        with pytest.raises(mpool.RegistrationError) as refused:
            runtime.pool().register_range(PAGE, PAGE, memory="cuda:0")
        assert refused.value.status == errno.ENOTSUP
    with pytest.raises(btl.UnavailableError, match="CUDA_ERROR_INVALID_DEVICE"):
        mpool.Runtime([btl.Cuda(device=7)])


def it_makes_no_context_while_one_exists():
    use_gpu(1)
    seen = []

    def start():
        with mpool.Runtime("cuda") as runtime, runtime.alloc(100):
            seen.append((runtime.pool().name, stand_in("retained").value))

    (thread := threading.Thread(target=start)).start()
    thread.join()
    assert seen == [("cuda:1", 0)]


def it_waits_for_the_program_to_choose_a_gpu():
    with mpool.Runtime("cuda") as runtime:
        use_gpu(1)
        runtime.alloc(100).free()
        assert stand_in("retained").value == 0


def the_memlock_limit_costs_no_hits():
    mpool.Runtime("cuda").finalize()
    become_unprivileged(8 * MiB)
    with mpool.Runtime("cuda") as runtime:
        pool, array = runtime.pool(), numpy.ones(4 * MiB, "uint8")
        for _ in range(100):
            pool.register(array).release()
            pool.empty(4 * MiB, "uint8")
            pool.progress()
        assert (pool.stats().hits, pool.stats().total_reserved_bytes) == (99, 4 * MiB)


def a_hit_is_one_driver_call():
    use_gpu()
    with mpool.Runtime([counting(memory="cuda")]) as runtime:
        small, neighbour = cu.cuMemAlloc(100), cu.cuMemAlloc(100)
        first, before = key_of(runtime.pool(), small, 100), stand_in("pointer_queries").value
        assert [key_of(runtime.pool(), small, 100) for _ in range(10)] == [first] * 10
        assert stand_in("pointer_queries").value == before + 10
        assert key_of(runtime.pool(), neighbour, 100) != first  # It shares the page, and has another id.


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
