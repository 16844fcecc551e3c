"""Unloads a shared library again and again, while C threads and one in Python miss, evict and release on it.

Usage: unload_under_c_threads.py TRANSPORT THREADS caller|serialized|concurrent ROUNDS
"""

import ctypes
import sys
import threading
import time
from pathlib import Path

import mpool
from books import Books
from memory import map_pages
from support import PAGE

library, threads_library, level, rounds = sys.argv[1:]
sys.setswitchinterval(1e-4)
books, threads, pages = Books(library, level), ctypes.CDLL(threads_library), map_pages(64)
current = ctypes.c_void_p.in_dll(threads, "current")
runtime = mpool.Runtime([books.transport], cache="manual", max_regions=8, report=None)
crashes, evictions, done = [], 0, False
threading.excepthook = crashes.append


def work():
    while not done:
        try:
            for page in range(0, 48, 2):
                with runtime.pools["books:0"].register_range(pages + page * PAGE, 64) as registration:
                    assert registration.key.remote == pages + page * PAGE
            runtime.pools["books:0"].flush()
        except mpool.TransportGoneError:
            pass
        time.sleep(1e-4)


current.value = runtime.pools["books:0"].c_api
threads.start_threads(ctypes.c_void_p(pages))
(worker := threading.Thread(target=work)).start()
for _ in range(int(rounds)):
    before = books.registers
    while books.registers < before + 20:
        time.sleep(1e-5)
    evictions += runtime.pools["books:0"].stats().evictions
    runtime.unload("books")
    if books.faults or books.is_open or library in Path("/proc/self/maps").read_text():
        crashes.append((books.faults, books.is_open))
        break
    runtime.load(books.transport)
    current.value = runtime.pools["books:0"].c_api
done = True
worker.join()
threads.stop_threads()
report = runtime.finalize()
wrong, refused = (ctypes.c_long.in_dll(threads, name).value for name in ("wrong", "refused"))
assert (crashes, wrong, books.faults) == ([], 0, {}), (crashes, wrong, books.faults)
assert report.ok and evictions and refused, str(report)
print(
    f"{rounds} unloads, {books.registers} registers, {books.deregisters} deregisters, {evictions} evictions"
)
