"""Ctrl-C ends a finalize during a deregister, and the program finalizes again."""

import signal
import threading

import btl
import mpool

signal.signal(signal.SIGINT, signal.default_int_handler)
sim, may_return = btl.Simulated("sim", {"0": 1}, threading="concurrent"), threading.Event()
runtime = mpool.Runtime([sim])
runtime.alloc(64, permanent=True)


def interrupt(call):
    if call.name == "deregister":
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        may_return.wait(20)


sim.before_call = interrupt
try:
    runtime.finalize()
except KeyboardInterrupt:
    print(sim.deregisters, sim.loaded)
    threading.Timer(0.1, may_return.set).start()
print(runtime.finalize().ok, sim.deregisters, sim.loaded, sim.violations)
