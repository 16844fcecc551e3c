"""What the short programs of test_surroundings.py share: some ordinary work."""

import importlib

import numpy

import btl
import mpool

# These are imported now, because the unprivileged user that some tests become may not be able to read them.
for name in (
    "btl._transports.mlock.device",
    "btl._transports.uring.device",
    "difflib",
    "leakcheck._report.text",
    "mpool._tools.info",
):
    importlib.import_module(name)
with mpool.Runtime([], report=str) as warm_up:
    warm_up.alloc(1).view()


def work(*transports):
    try:
        with mpool.Runtime(*transports) as runtime:
            pool, array = runtime.pool(), numpy.ones(1000, "uint8")
            with runtime.alloc(100):
                for _ in range(2):
                    pool.register(array).release()
            print(pool.name, pool.stats().hits)
    except (mpool.MpoolError, btl.TransportError) as error:
        print(type(error).__name__, error)
