"""Unloads and reloads a transport 1,000 times while three threads register and allocate.

Usage: unload_under_threads.py caller|concurrent
"""

import sys
import threading
import time

import mpool
from memory import private_map, simulated

sys.setswitchinterval(1e-5)
sim, buffers = simulated(threading=sys.argv[1], max_calls=0), [private_map(1) for _ in range(4)]
runtime, done, refusals, crashes = mpool.Runtime([sim]), False, [], []
threading.excepthook = crashes.append


def work(mode):
    while not done:
        try:
            pool = runtime.pools["sim:0"]
            for buffer in buffers:
                with pool.register(buffer, cache=mode) as registration, runtime.alloc(64):
                    _ = registration.key
        except mpool.TransportGoneError:
            refusals.append(time.sleep(1e-4))


threads = [threading.Thread(target=work, args=[mode]) for mode in ("auto", "held", "off")]
for thread in threads:
    thread.start()
for _ in range(1000):
    while not (sim.live or crashes):
        time.sleep(1e-4)
    runtime.unload("sim")
    assert not sim.loaded and sim.registers == sim.deregisters
    runtime.load(sim)
done = True
for thread in threads:
    thread.join()
assert not crashes, crashes
assert runtime.finalize().ok and not sim.violations, (str(runtime.finalize()), sim.violations)
assert sim.registers == sim.deregisters >= 1000 and refusals
