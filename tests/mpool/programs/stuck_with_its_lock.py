"""A register call takes the transport's own lock, says so, and waits for Ctrl-C."""

import signal
import threading
import time

import btl
import mpool

signal.signal(signal.SIGINT, signal.default_int_handler)
lock = threading.Lock()


def register(request):
    if request.nbytes > 1 << 20:
        lock.acquire()
        print("locked", flush=True)
        while True:  # Python notices a signal that comes just before a sleep only when that ends.
            time.sleep(0.05)


component = btl.from_functions("t", register, lambda key: lock.acquire())
with mpool.Runtime([component], finalize_timeout=0.2) as runtime:
    runtime.alloc(64)
    runtime.alloc(2 << 20)
