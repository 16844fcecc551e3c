"""Released arrays and tensors are used after finalize, in a forked child, and at the interpreter's exit."""

import atexit
import copy
import os
import pickle
import sys
import warnings

import numpy
import torch

import mpool
from memory import counting


def registered(pool):
    values = numpy.arange(50_000), torch.arange(50_000), numpy.arange(50_000)
    for value in values * 2:
        pool.register(value).release()
    return list(values)


def use(values):
    array, tensor = values.pop(0), values.pop(0)
    for value in (array, tensor):
        assert pickle.loads(pickle.dumps(value))[-1] == copy.deepcopy(value)[-1] == 49_999
    del value
    array.resize(200_000)
    tensor.untyped_storage().resize_(0)
    values.clear()
    print("used", flush=True)


torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
warnings.simplefilter("ignore", DeprecationWarning)
runtime = mpool.Runtime([counting(overlap=False)], cache=sys.argv[1])
in_child, after_finalize, at_exit, never_used = (registered(runtime.pool()) for _ in range(4))
if os.fork() == 0:
    with mpool.Runtime([counting()], cache=sys.argv[1]) as own:
        for _ in range(2):
            own.pool().register(in_child[0]).release()
        assert own.pool().stats().hits == 1
        use(in_child)
    os._exit(0)
assert os.wait()[1] == 0
assert runtime.finalize().ok
use(after_finalize)
atexit.register(use, at_exit)
unfinalized = registered(mpool.Runtime([counting()], cache=sys.argv[1]).pool())
