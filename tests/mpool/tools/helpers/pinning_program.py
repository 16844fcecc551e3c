"""`pinning_program.py DEVICE` pins arrays, releases others after transfers, and prints its figures."""

import json
import random
import sys
from concurrent.futures import Future

import numpy

import btl
import mpool

TRAITS = {"plain": {}, "no-overlap": {"overlap": False}, "by-address": {"by_address": True}}

rng, device = random.Random(0), sys.argv[1]
transport = btl.Simulated("nic", {"0": 1}, **TRAITS[device]) if device in TRAITS else device
runtime = mpool.Runtime([transport], report=None, cache="owner", finalize_timeout=0.2)
pool, arrays, transfers = runtime.pool(), [numpy.zeros(50_000, "uint8") for _ in range(8)], []
for _ in range(400):
    index, action = rng.randrange(len(arrays)), rng.random()
    if action < 0.15:
        arrays[index] = numpy.zeros(rng.choice([3000, 200_000]), "uint8")
    elif action < 0.45:
        pool.pin(arrays[index][10::2], label="kv")
    elif action < 0.55:
        pool.unpin(arrays[index])
    elif action < 0.7:
        transfers.append(Future())
        pool.register(arrays[index]).release(after=transfers[-1])
    elif action < 0.75:
        transfers.append(Future())
        pool.register_many([arrays[index], arrays[index - 1]]).release(after=transfers[-1])
    elif transfers:
        transfers.pop(rng.randrange(len(transfers))).set_result(None)

pool.register(arrays[0]).release(after=Future())  # It never ends, and is no leak.
print(json.dumps(dict(runtime.stats())))
runtime.finalize()
