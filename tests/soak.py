"""Threads, forks, signals, injected failures, loads and unloads over real io_uring, with data checks.

    python tests/soak.py [SECONDS]

It fails on a call after unload, a stale byte, a hang, or growth in memory, descriptors, threads or mappings.
"""

import collections
import contextlib
import ctypes
import faulthandler
import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy

import btl
import mpool
from memory import CApi, bytes_seen_by, libc, map_pages, pinned_slots
from support import PAGE, MiB, status_bytes

counts = collections.Counter()
stamps = itertools.count(1)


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
    map_pages(1, at=page) if chance.random() < 0.5 else libc.madvise(page, PAGE, 4)


def arrays(runtime, chance, address):
    array = numpy.empty(chance.choice([100, 10_000, 1_000_000]), "uint8")
    for pool in list(runtime.pools.values()):
        with pool.register(array) as registration:
            check_moves(pool, registration) if pool.name == "uring:0" else registration.segments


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
        chance.choice([remap, remap, arrays, blocks, from_c])(runtime, chance, address)
    except (mpool.TransportGoneError, mpool.FinalizedError, btl.TransportError):
        counts["refused after unload"] += 1
    except mpool.RegistrationError:
        counts["failed registrations"] += 1


def fork(runtime):
    if (child := os.fork()) == 0:
        status = 1
        try:
            with mpool.Runtime("uring") as own:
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
        if "/mpool/_" in frame.f_code.co_filename.replace("/btl/_transports/uring/device", "/mpool/_"):
            counts["interrupts"] += 1
            raise KeyboardInterrupt

    def during(self, chance, work):
        with contextlib.suppress(KeyboardInterrupt):
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
                work()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)


def cycle(seed, ring, interrupts):
    chance, crashes, stop = random.Random(seed), [], threading.Event()
    sim = btl.Simulated(
        "sim", backend="uring", max_calls=0, threading=chance.choice(["caller", "serialized"])
    )
    settings = {"max_regions": chance.choice([None, 16]), "checking": chance.random() < 0.5}
    runtime = mpool.Runtime(["uring", sim], report=None, finalize_timeout=60, **settings)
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
            name = chance.choice(["uring", "sim"])
            runtime.unload(name)
            runtime.load(sim if name == "sim" else name)
            counts["reloads"] += 1
        elif action < 0.3:
            sim.fail(chance.choice(["hca0", "hca1"]), "register", chance.choice(["EIO", "ENOMEM"]))
        elif action < 0.32:
            fork(runtime)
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
    assert not report.errors and not sim.violations, (str(report), sim.violations)
    assert (sim.registers, sim.loaded, pinned_slots(ring)) == (sim.deregisters, False, [])
    counts["runtimes"] += 1


def usage():
    gc.collect()
    return {
        "memory": status_bytes("RssAnon"),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
    }


def main(seconds):
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", DeprecationWarning)  # Forking with threads is the point.
    sys.setswitchinterval(1e-4)
    interrupts, started, warm = Interrupts(), time.monotonic(), None
    with mpool.Runtime("uring") as witness:  # It keeps the ring open, to be read after each finalize.
        for seed in itertools.count():
            faulthandler.dump_traceback_later(120, exit=True)
            cycle(seed, witness.pool().device, interrupts)
            if not warm and time.monotonic() - started > seconds / 5:
                warm = usage()
            elif time.monotonic() - started > seconds:
                break
        end = usage()
    print(dict(counts), {name: (warm[name], end[name]) for name in end}, sep="\n")
    # Each of some thousands of pools leaves its C table behind, as mpool.h promises.
    slack = {"memory": 8 * MiB, "descriptors": 0, "threads": 1, "mappings": 40}
    assert all(end[name] <= warm[name] + slack[name] for name in end), "something grew"


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 600)
