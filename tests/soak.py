"""Threads, forks, signals, injected failures, loads and unloads over real io_uring, with data checks.

    python tests/soak.py [SECONDS [MONITOR]]

Native threads churn malloc beside them. Without MONITOR, one process soaks each: both, hooks and userfaultfd.
It fails on a call after unload, a stale byte, a by_address region that outlives its memory, a hang,
or growth in memory, descriptors, threads or mappings.
"""

import collections
import contextlib
import ctypes
import faulthandler
import gc
import itertools
import mmap
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

import numpy
import torch
from churn import malloc_churn

import btl
import mpool
from btl._spi import live_region
from memory import MREMAP_FIXED, MREMAP_MAYMOVE, CApi, bytes_seen_by, libc, map_pages, pinned_slots
from mpool._freshness.patches import libc_address
from mpool._native.loader import native
from support import PAGE, MiB, status_bytes

counts = collections.Counter()
stamps = itertools.count(1)
cuda = btl.Simulated("cuda", {"0": 1}, max_calls=0, by_address=True)


def check_moves(pool, registration):
    """A fresh stamp must come out through the key."""
    stamp = next(stamps).to_bytes(8, "little")
    ctypes.memmove(registration.address, stamp, 8)
    assert bytes_seen_by(pool, registration, 8) == stamp, "stale bytes moved"
    counts["data checks"] += 1


def remap(runtime, chance, address):
    pool = runtime.pool("uring:0")
    for _ in range(4):
        first, mode = chance.randrange(12), chance.choice(["auto", "auto", "auto", "held", "off"])
        with pool.register_range(
            address + first * PAGE, chance.randint(8, 4 * PAGE), cache=mode
        ) as registration:
            check_moves(pool, registration)
    page = address + chance.randrange(16) * PAGE
    chance.choice(
        [
            lambda: map_pages(1, at=page),
            lambda: libc.madvise(page, PAGE, mmap.MADV_DONTNEED),
            lambda: libc.mremap(map_pages(1), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, page),
            lambda: [libc.mprotect(page, PAGE, access) for access in (0, mmap.PROT_READ | mmap.PROT_WRITE)],
        ]
    )()


def arrays(runtime, chance, address):
    array = numpy.empty(chance.choice([100, 10_000, 1_000_000]), "uint8")
    for pool in list(runtime.pools.values()):
        with pool.register(array) as registration:
            check_moves(pool, registration) if pool.name == "uring:0" else registration.segments


def new_object(chance):
    nbytes = chance.choice([100, 10_000, 1_000_000])
    return numpy.empty(nbytes, "uint8") if chance.random() < 0.5 else torch.empty(nbytes, dtype=torch.uint8)


def give_new_memory(objects, chance):
    """Ends the allocation of the list's one object, in any of the ways that the cache must see."""
    action = chance.random()
    if action < 0.4:
        objects.clear()
    elif isinstance(objects[0], numpy.ndarray):
        objects[0].resize(len(objects[0]) + chance.choice([8, 200_000]), refcheck=False)
    elif action < 0.7 or objects[0].is_shared():
        objects[0].set_(torch.empty_like(objects[0]))
    elif action < 0.8:
        objects[0].share_memory_()
    else:
        objects[0].untyped_storage().resize_(0)
        objects[0].untyped_storage().resize_(len(objects[0]))


def owners(runtime, chance, address):
    pool, objects, mode = runtime.pool("uring:0"), [], chance.choice(["auto", "owner"])
    for _ in range(3):
        objects = objects or [new_object(chance)]
        for start in (0, 8):
            with pool.register(objects[0][start:], cache=mode) as registration:
                check_moves(pool, registration)
        give_new_memory(objects, chance)


def keeps_its_memory(pool, address):
    """Whether the memory at this address waits for its region to be deregistered."""
    regions = {index: pool._cache.tables.region(index) for index in pool._cache.regions()}
    return any(
        region.start <= address < region.end and native.noted_objects(index)[1] is not None
        for index, region in regions.items()
    )


def by_address(runtime, chance, address):
    pool, objects = runtime.pool("cuda:0"), [new_object(chance)]
    with pool.register(objects[0][8:], cache=chance.choice(["auto", "owner"])) as registration:
        key, address = registration.key, registration.address
    if chance.random() < 0.1:
        cuda.fail("0", "deregister", "EAGAIN")
    give_new_memory(objects, chance)
    # Once its pool has closed, a region waits for the teardown.
    is_safe = keeps_its_memory(pool, address) or not (live_region(cuda, key) and pool._cache.table.open)
    assert is_safe, "a region outlived its memory"
    counts["ends of by_address regions"] += 1


def blocks(runtime, chance, address):
    pool = runtime.pool("uring:0")
    with chance.choice([runtime, pool]).alloc(int(2 ** chance.uniform(3, 19))) as block:
        block.array()[:] = fill = chance.randrange(256)
        with pool.register(block) as registration:
            check_moves(pool, registration)
        assert (block.array()[8:] == fill).all(), "a live block changed"


def from_c(runtime, chance, address):
    if chance.random() < 0.5:
        runtime.pool("uring:0").register_many(address + PAGE * numpy.arange(0, 16, 3), 8).release()
    elif threading.current_thread() is not threading.main_thread():  # An interrupt would lose the ticket.
        api = CApi(runtime.pool("uring:0"))
        api.release(api.acquire(address, PAGE))


def step(runtime, chance, address):
    try:
        chance.choice([remap, remap, arrays, owners, by_address, blocks, from_c])(runtime, chance, address)
    except (mpool.TransportGoneError, mpool.FinalizedError, btl.TransportError):
        counts["refused after unload"] += 1
    except mpool.RegistrationError:
        counts["failed registrations"] += 1


def fork(runtime, monitor):
    if (child := os.fork()) == 0:
        status = 1
        try:
            with mpool.Runtime("uring", monitor=monitor) as own:
                remap(own, random.Random(), map_pages(16))
            status = not (own.finalize().ok and runtime.finalize().ok)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0, "a forked child failed"
    counts["forks"] += 1


class Interrupts:
    """Raises KeyboardInterrupt from a real signal, at a random moment inside mpool."""

    def __init__(self):
        signal.signal(signal.SIGALRM, self.handle)
        sys.unraisablehook = lambda unraisable: None

    def handle(self, number, frame):
        files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
        # A simulated device stands for one that cannot finish an interrupted deregister, which is a reported failure.
        is_simulated = any("/btl/_transports/simulated/" in file for file in files)
        if "/mpool/_" in files[0] or ("/btl/_transports/uring/device" in files[0] and not is_simulated):
            counts["interrupts"] += 1
            raise KeyboardInterrupt

    def during(self, chance, work):
        with contextlib.suppress(KeyboardInterrupt):
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
                work()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)


def cycle(seed, ring, interrupts, monitor):
    chance, crashes, stop = random.Random(seed), [], threading.Event()
    sim = btl.Simulated(
        "sim", backend="uring", max_calls=0, threading=chance.choice(["caller", "serialized"])
    )
    settings = {"max_regions": chance.choice([None, 16]), "checking": chance.random() < 0.5}
    runtime = mpool.Runtime(
        ["uring", sim, cuda], report=None, monitor=monitor, finalize_timeout=60, **settings
    )
    addresses = [map_pages(16) for _ in range(4)]

    def work(index):
        own = random.Random(seed * 4 + index)
        try:
            while not stop.is_set():
                step(runtime, own, addresses[index])
        except BaseException as error:
            crashes.append(error)

    threads = [threading.Thread(target=work, args=[index]) for index in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for _ in range(40):
        action = chance.random()
        if action < 0.1:
            name = chance.choice(["uring", "sim", "cuda"])
            runtime.unload(name)
            runtime.load({"sim": sim, "cuda": cuda}.get(name, name))
            counts["reloads"] += 1
        elif action < 0.15:
            sim.fail(chance.choice(["hca0", "hca1"]), "deregister", chance.choice(["EAGAIN", "EINTR"]))
        elif action < 0.3:
            sim.fail(chance.choice(["hca0", "hca1"]), "register", chance.choice(["EIO", "ENOMEM"]))
        elif action < 0.32:
            fork(runtime, monitor)
        elif action < 0.34:
            # As another patcher begins. The hooks are given up and tested again, while the other threads go on.
            assert libc.mprotect(libc_address("munmap") & -PAGE, PAGE, mmap.PROT_READ | mmap.PROT_EXEC) == 0
            counts["lapses of the hooks"] += 1
        else:
            # An interrupt between `register` and `with` leaks, as it would for any program.
            pool = runtime.pool("uring:0")
            with contextlib.suppress(mpool.LimitError):
                interrupts.during(
                    chance, lambda pool=pool: pool.register_range(addresses[0], 1, cache="off").release()
                )
            step(runtime, chance, addresses[0])
    interrupts.during(chance, runtime.finalize)
    report = runtime.finalize()
    stop.set()
    for thread in threads:
        thread.join()
    for address in addresses:
        libc.munmap(address, 16 * PAGE)
    if crashes:
        raise crashes[0]
    assert not report.errors, str(report)
    for transport in (sim, cuda):
        assert (transport.registers, transport.loaded, transport.violations) == (
            transport.deregisters,
            False,
            [],
        )
    assert pinned_slots(ring) == []
    counts["passing deregister failures"] += sim.failures["deregister"]
    counts["runtimes"] += 1


def usage():
    gc.collect()
    libc.malloc_trim(0)
    return {
        "memory": status_bytes("RssAnon"),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
    }


def soak(seconds, monitor):
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", DeprecationWarning)  # Forking with threads is the point.
    torch.set_num_threads(1)
    sys.setswitchinterval(1e-4)
    interrupts, started, seeds = Interrupts(), time.monotonic(), itertools.count()

    def run_cycle():
        faulthandler.dump_traceback_later(120, exit=True)
        with malloc_churn():
            cycle(next(seeds), witness.pool().device, interrupts, monitor)

    def usage_after(duration):
        """`malloc_trim` leaves the top of each thread's arena, which moves the memory by some MiB from one cycle to
        the next. A leak raises even the lowest reading, so that is the one that counts."""
        while time.monotonic() - started < duration:
            run_cycle()
        memory = []
        for _ in range(8):
            run_cycle()
            memory.append(usage()["memory"])
        return usage() | {"memory": min(memory)}

    # The witness keeps the ring open, to be read after each finalize.
    with mpool.Runtime("uring", monitor=monitor) as witness:
        warm, end = usage_after(seconds / 5), usage_after(seconds)
    print(monitor, dict(counts), {name: (warm[name], end[name]) for name in end}, sep="\n")
    # Each of some thousands of pools leaves its C table behind, as mpool.h promises.
    slack = {"memory": 8 * MiB, "descriptors": 0, "threads": 1, "mappings": 40}
    files = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    assert all(end[name] <= warm[name] + slack[name] for name in end), f"something grew. Open files: {files}"


def main(seconds="600", monitor=None):
    if monitor:
        return soak(float(seconds), monitor)
    children = [
        subprocess.Popen([sys.executable, __file__, seconds, each])
        for each in ("auto", "hooks", "userfaultfd")
    ]
    statuses = [child.wait() for child in children]
    return any(statuses)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
