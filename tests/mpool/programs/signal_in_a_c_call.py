"""A signal arrives inside the device's register or deregister, under a call from C or the end of an owner.

Usage: signal_in_a_c_call.py WHERE SIGNAL. Prints what reached the program.
"""

import signal
import sys
import time

import numpy

import btl
import mpool
from memory import FAKE, CApi

where, name = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
component = btl.from_functions(
    "t",
    lambda request: signal.raise_signal(getattr(signal, name)) if where == "miss" else 1,
    lambda key: signal.raise_signal(getattr(signal, name)),
    threading="serialized",
)
pool = mpool.Runtime([component], cache="owner", report=None).pool()
try:
    if where == "free":
        array = numpy.ones(1)
        pool.register(array).release()
        del array
    else:
        api = CApi(pool)
        api.release(api.acquire(FAKE, 1))
    time.sleep(0.01)
    print("nothing")
except BaseException as error:
    print(repr(error))
