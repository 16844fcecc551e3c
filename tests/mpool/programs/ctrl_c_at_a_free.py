"""Ctrl-C is pending while objects with idle regions are freed."""

import _thread
import operator

import numpy
import pytest

import mpool
from memory import FAKE, counting


class DeviceArray:
    def __init__(self, address):
        self.__cuda_array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (100,),
            "data": (address, False),
        }


for traits, arrays in (
    ({"by_address": True}, [numpy.ones(5000) for _ in range(5)]),
    ({"memory": ("host", "cuda")}, [DeviceArray(FAKE * number) for number in range(1, 6)]),
):
    with mpool.Runtime([counting(threading="serialized", **traits)], cache="owner") as runtime:
        runtime.pool().register_many(arrays).release()
        assert runtime.pool().stats().regions == 5
        with pytest.raises(KeyboardInterrupt):
            # No signal is looked for between these two calls.
            list(map(operator.call, [_thread.interrupt_main, arrays.clear]))
            len(arrays)
        assert runtime.pool().stats().regions == 0
