"""Ctrl-C is pending while arrays with idle regions are freed."""

import _thread
import operator

import numpy
import pytest

import mpool
from memory import counting

with mpool.Runtime([counting(by_address=True)], cache="owner") as runtime:
    arrays = [numpy.ones(5000) for _ in range(5)]
    runtime.pool().register_many(arrays).release()
    with pytest.raises(KeyboardInterrupt):
        # No signal is looked for between these two calls.
        list(map(operator.call, [_thread.interrupt_main, arrays.clear]))
        len(arrays)
    assert runtime.pool().stats().regions == 0
