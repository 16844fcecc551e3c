"""What test_defaults.py runs in a process of its own. Usage: defaults.py CASE"""

import gc
import mmap
import os
import signal
import sys
import threading
import tracemalloc
import warnings

import numpy

import btl
import mpool
from memory import FAKE, become_unprivileged, counting, libc
from support import PAGE, KiB, MiB


def dates_come_first():
    with mpool.Runtime([counting()]) as runtime, runtime.pool().register(numpy.zeros(999, "M8[s]")) as held:
        assert held.nbytes == 999 * 8


def copied_by_a_fork():
    reader, writer = os.pipe()
    if not os.fork():
        with open("/proc/self/smaps_rollup") as counts:
            os.write(writer, counts.read().partition("Private_Dirty:")[2].split()[0].encode())
        os._exit(0)
    os.wait()
    return int(os.read(reader, 99)) * KiB


def a_fork_shares_a_released_array():
    warnings.simplefilter("ignore", DeprecationWarning)
    with mpool.Runtime("uring", max_idle_bytes=None) as runtime:
        pool, array = runtime.pool(), numpy.ones(6 * MiB, "uint8")
        unpinned = copied_by_a_fork()
        with pool.register(array):
            assert copied_by_a_fork() > unpinned + 4 * MiB
        assert pool.stats().regions == 1 and copied_by_a_fork() < unpinned + 3 * MiB


def ctrl_c_before_a_fork_reaches_the_parent():
    warnings.simplefilter("ignore", DeprecationWarning)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    has_forked, was_interrupted = threading.Event(), False

    def deregister(key):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        has_forked.wait(30)

    transport = btl.from_functions("slow", lambda request: 1, deregister, threading="concurrent")
    with mpool.Runtime([transport], cache="manual") as runtime:
        runtime.pool().register_range(FAKE, PAGE).release()
        try:
            if not os.fork():
                os._exit(7)
        except KeyboardInterrupt:
            was_interrupted = True
        has_forked.set()
        assert was_interrupted and os.waitstatus_to_exitcode(os.wait()[1]) == 7


def hits_under_the_memlock_limit(transport):
    mpool.Runtime([counting()]).finalize()
    become_unprivileged(8 * MiB)
    arrays = [numpy.ones(400 * KiB, "uint8") for _ in range(12)]
    with mpool.Runtime([transport], cache="owner") as runtime:
        for array in arrays * 20:
            runtime.pool().register(array).release()
            runtime.alloc(3 * MiB).free()
        print(runtime.stats().hits, runtime.stats().total_reserved_bytes // MiB)


def a_device_that_is_not_charged():
    hits_under_the_memlock_limit(counting(by_address=True))


def a_device_that_is_charged():
    libc.mlock.argtypes = libc.munlock.argtypes = libc.munmap.argtypes

    def register(request):
        assert libc.mlock(request.address, request.nbytes) == 0
        return request.address, request.nbytes

    hits_under_the_memlock_limit(btl.from_functions("locks", register, lambda key: libc.munlock(*key)))


def bytes_kept_for_each(step, before, count):
    for number in range(before):
        step(number)
    gc.collect()
    tracemalloc.start()
    for number in range(before, before + count):
        step(number)
    gc.collect()
    return tracemalloc.get_traced_memory()[0] // count


def loads_and_unloads_keep_nothing():
    with mpool.Runtime([]) as runtime:

        def reload(number):
            runtime.load(counting())
            runtime.pool().register_range(FAKE, PAGE, cache="manual").release()
            runtime.pool().alloc(64).free()
            runtime.unload("counting")

        assert bytes_kept_for_each(reload, 10, 300) < 300
        assert runtime.stats().misses == 310


def call_sites_are_forgotten():
    runtime = mpool.Runtime([], report=None)

    def allocate(number):
        return eval(compile("runtime.alloc(64)", f"generated-{number}.py", "eval"), {"runtime": runtime})

    def allocate_and_free(number):
        allocate(number).free()

    for number in range(9000):
        allocate_and_free(number)
    leaked = allocate(-1)
    assert bytes_kept_for_each(allocate_and_free, 0, 40_000) < 100
    assert [leak.stack[0].file.rpartition("/")[2] for leak in runtime.finalize().leaks] == ["generated--1.py"]
    del leaked


def a_reader_maps_each_chunk_once():
    with mpool.Runtime([], shared=True) as runtime:
        runtime.reserve(8 * MiB)
        blocks = runtime.alloc_many([32 * KiB] * 200)
        blocks[7].view()[0] = 7
        before = len(os.listdir("/proc/self/fd"))
        views = [block.share().map() for block in blocks]
        assert views[7][0] == 7 and len({id(view.obj) for view in views}) == 1
        assert len(os.listdir("/proc/self/fd")) == before + 1
        del views
        assert len(os.listdir("/proc/self/fd")) == before
        runtime.free_many(blocks)


def five_million_large_blocks():
    count, nbytes = 5_000_000, 16 * KiB + mmap.PAGESIZE
    with mpool.Runtime([counting()], cache="manual") as runtime:
        memory = runtime.pool().register_range(FAKE, count * nbytes)
        with memory, runtime.pool().heap(memory) as heap:
            heap.free_many(heap.alloc_many([nbytes] * count))


globals()[sys.argv[1]]()
