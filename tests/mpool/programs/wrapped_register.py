"""Wraps `Pool.register`, as a profiler or a test would, and checks that every call goes through the wrapper.

Usage: wrapped_register.py plain|wraps|patch before|after
"""

import functools
import sys
from unittest import mock

import mpool
from memory import counting

way, when = sys.argv[1:]
if when == "after":
    mpool.Runtime([counting()]).finalize()
original, calls, buffer = mpool.Pool.register, [], bytearray(100)


def wrapper(pool, value, **options):
    calls.append(value is buffer)
    return original(pool, value, **options)


def register_twice():
    with mpool.Runtime([counting()], cache="manual") as runtime:
        for _ in range(2):
            with runtime.pool().register(buffer) as registration:
                assert registration.key == 1
        assert runtime.pool().stats().hits == 1


patch = mock.patch.object(mpool.Pool, "register", wrapper)
if way == "patch":
    patch.start()
else:
    mpool.Pool.register = functools.wraps(original)(wrapper) if way == "wraps" else wrapper
for _ in range(2):
    register_twice()
    assert mpool.Pool.register is wrapper
assert calls == [True] * 4

# Once the wrapper is taken off, the next runtime serves the method from compiled code again.
if way == "patch":
    patch.stop()
else:
    mpool.Pool.register = original
register_twice()
assert len(calls) == 4 and type(mpool.Pool.register) is type(list.append)
