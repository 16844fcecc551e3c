"""Tensors of mixed sizes, twenty live at a time. Prints the peak pinned over the peak live, and the share of hits."""

import random

import torch

import mpool
from memory import counting

ROUNDS = 10_000
with mpool.Runtime([counting(threading="concurrent")], max_idle_bytes=None) as runtime:
    pool, chance, live, peak = runtime.pool(), random.Random(1), [], 0
    for _ in range(ROUNDS):
        live.append(torch.empty(int(2 ** chance.uniform(16, 23)), dtype=torch.uint8))
        pool.register(live[-1]).release()
        peak = max(peak, sum(tensor.nbytes for tensor in live))
        if len(live) > 20:
            live.pop(chance.randrange(len(live)))
    print(pool.stats().peak_registered_bytes / peak, pool.stats().hits / ROUNDS)
