"""Acquires, releases and invalidates from a function that Numba compiled."""

import numba
import numpy

import mpool
from memory import counting
from mpool import jit


@numba.njit(nogil=True)
def key_of(api, array):
    ticket, base, nbytes, local, _remote, _handle = jit.acquire(api, array.ctypes.data, array.nbytes, 2)
    return local, jit.release(api, ticket), jit.release(api, ticket), jit.invalidate(api, base, nbytes)


with mpool.Runtime([counting()], cache="manual") as runtime:
    array = numpy.ones(10)
    assert [key_of(runtime.pool().c_api, array) for _ in range(2)] == [(1, 0, -22, 0), (2, 0, -22, 0)]
