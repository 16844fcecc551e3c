"""Registers a buffer through the verbs transport on transports/adapter.c, and prints what the device offers."""

import ctypes
import signal
import sys

import btl
import mpool

signal.signal(signal.SIGINT, signal.default_int_handler)
if "old-linux" in sys.argv:
    UNAME26 = 0x20000
    ctypes.CDLL(None).personality(UNAME26)
btl.Verbs.probe = lambda self: None  # The stand-in has no entry in /sys.
try:
    with mpool.Runtime([btl.Verbs()]) as runtime:
        pool = runtime.pool()
        pool.register(bytearray(100)).release()
        offer = f"{pool.device.access.name} {','.join(pool.device.capabilities)}"
    print(offer)
except KeyboardInterrupt:
    print("interrupted")
