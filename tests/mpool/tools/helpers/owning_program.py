"""`owning_program.py DEVICE SETTING=VALUE` registers objects that are freed and resized, and prints its figures."""

import json
import mmap
import random
import sys

import numpy

import btl
import mpool

TRAITS = {"plain": {}, "no-overlap": {"overlap": False}, "by-address": {"by_address": True}}

rng, device = random.Random(0), sys.argv[1]
transport = btl.Simulated("nic", {"0": 1}, **TRAITS[device]) if device in TRAITS else device
runtime = mpool.Runtime([transport], report=None, max_regions=12, **dict([sys.argv[2].split("=")]))
pool = runtime.pool()


def new_object():
    if rng.random() < 0.4:
        return mmap.mmap(-1, 1 << 16, flags=rng.choice([mmap.MAP_SHARED, mmap.MAP_PRIVATE, mmap.MAP_PRIVATE]))
    return numpy.zeros(rng.choice([3000, 50_000, 200_000]), "uint8")


objects, held = [new_object() for _ in range(14)], {}
for _ in range(1200):
    index, action = rng.randrange(len(objects)), rng.random()
    if index in held:
        held.pop(index).release()
    elif action < 0.12:
        objects[index] = new_object()
    elif action < 0.15 and isinstance(objects[index], numpy.ndarray):
        objects[index].resize(rng.choice([4000, 100_000]), refcheck=False)
    elif action < 0.2 and index - 1 not in held:
        pool.register_many([objects[index], objects[index - 1]]).release()
    elif action < 0.3 and len(held) < 3:
        held[index] = pool.register(objects[index])
    elif action < 0.5:
        pool.register(memoryview(objects[index])[100:2000]).release()
    else:
        pool.register(objects[index]).release()

while held:
    held.popitem()[1].release()
kept = pool.register(numpy.zeros(1000, "uint8")[100:150])
print(json.dumps(dict(runtime.stats())))
runtime.finalize()
