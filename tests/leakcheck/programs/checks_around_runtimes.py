"""Prints what `check` finds around runtimes that finalize inside and outside it."""

import leakcheck
import mpool


def leaked(body):
    try:
        with leakcheck.check():
            body()
    except leakcheck.LeakError as error:
        return [(leak.kind, leak.nbytes, len(leak.stack)) for leak in error.report.leaks]


def inside():
    with mpool.Runtime(report=None) as own:
        own.alloc(10)


rt = mpool.Runtime(report=None)
earlier = rt.alloc(1)
print(leaked(lambda: rt.alloc(2).free()), leaked(lambda: rt.alloc(3)), leaked(inside), leaked(rt.finalize))
