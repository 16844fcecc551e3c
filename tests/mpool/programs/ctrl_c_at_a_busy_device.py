"""Ctrl-C arrives while a miss waits for a device that a C caller is stalled in."""

import signal
import sys
import threading
import time

import books
import memory
import mpool

kept = books.Books(sys.argv[1])
pool = mpool.Runtime([kept.transport], cache="held").pool()
api, kept.is_stalled = memory.CApi(pool), 1
(caller := threading.Thread(target=lambda: api.release(api.acquire(4096, 1)))).start()
while not kept.inside:
    time.sleep(0.001)
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    pool.register_range(1 << 20, 1)
except KeyboardInterrupt:
    kept.is_stalled = 0
caller.join()
print(kept.registers, kept.faults)
