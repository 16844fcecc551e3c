"""`nixl_traffic.py TRANSFERS`: two processes get and put each other's tensors at once, and check every byte.

The first quarter is on reused tensors. The rest mixes those with fresh ones, and with ones that are resized to zero
and back. All along, other threads drop pinned tensors. Each process prints what it counted, as JSON.
"""

import collections
import json
import multiprocessing
import os
import queue
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

os.environ.update(UCX_NET_DEVICES="lo", UCX_MODULES="^ib", NIXL_LOG_LEVEL="WARN", OMP_NUM_THREADS="1")

import torch
from nixl_cu12 import nixl_agent

import btl
import mpool

AT_ONCE = 5
ROWS = 8


def contents(seed, width):
    return torch.arange(ROWS * width, dtype=torch.int32).view(ROWS, width) * 7 + seed


class Tensors:
    """One side's tensors. Every second one is a strided view."""

    def __init__(self, trash):
        self.kept, self.trash = {}, trash

    def take(self, kind, slot, width):
        if kind == "fresh" or (kind, slot) not in self.kept:
            self.trash.put(self.kept.pop((kind, slot), None))
            self.kept[kind, slot] = torch.zeros(ROWS, width + 3 * (slot % 2), dtype=torch.int32)
        tensor = self.kept[kind, slot]
        if kind == "resized":
            nbytes = tensor.untyped_storage().nbytes()
            tensor.untyped_storage().resize_(0)
            tensor.untyped_storage().resize_(nbytes)
        return tensor[:, :width]


def drop_tensors(pool, trash, stop):
    while not stop.is_set():
        pool.pin(own := torch.empty(3000))
        del own
        while not trash.empty():
            try:
                trash.get_nowait()
            except queue.Empty:
                break
        time.sleep(0.002)


def serve(agent, nixl, pool, pipe, tensors):
    while orders := pipe.recv():
        views = [tensors.take(*order).copy_(contents(seed, order[-1])) for seed, *order in orders]
        pipe.send([nixl.describe(pool.pin(view)) for view in views])
        awaited, deadline = {b"%d" % order[0] for order in orders}, time.monotonic() + 60
        while awaited:
            assert time.monotonic() < deadline, "a notification was lost"
            awaited.difference_update(*agent.get_new_notifs().values())
            time.sleep(0.0005)
        for (seed, *_, width), view in zip(orders, views, strict=True):
            assert torch.equal(view, -contents(seed, width)), "a put brought wrong bytes"
        del views, view


def ask(nixl, pool, pipe, tensors, count):
    rng, counts = random.Random(0), collections.Counter()
    for first in range(0, count // 2, AT_ONCE):
        kinds = ["reused"] if first < count // 8 else ["reused", "fresh", "resized"]
        orders = [
            (first + slot, kind, slot, rng.randrange(1, 9000) if kind == "fresh" else 40 << 2 * slot)
            for slot, kind in enumerate(rng.choices(kinds, k=AT_ONCE))
        ]
        pipe.send(orders)
        work = [
            (order[0], tensors.take(*order[1:]), there)
            for order, there in zip(orders, pipe.recv(), strict=True)
        ]
        for transfer in [nixl.start_get(pool.pin(view), there) for _, view, there in work]:
            transfer.wait()
        for seed, view, _ in work:
            assert torch.equal(view, contents(seed, view.shape[1])), "a get brought wrong bytes"
            view.neg_()
        puts = [nixl.start_put(pool.pin(view), there, notify=b"%d" % seed) for seed, view, there in work]
        for transfer in puts:
            transfer.wait()
        counts.update(2 * [order[1] for order in orders])
        if len(kinds) == 1:
            counts["reloads while reused"], counts["loads while reused"] = nixl.reloads, nixl.loads
        del work, view
    pipe.send(None)
    return {**counts, "reloads": nixl.reloads}


def end_at_failure(future):
    if error := future.exception():
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)


def main(name, asking, serving, count):
    agent, trash, stop = nixl_agent(name), queue.Queue(), threading.Event()
    nixl = btl.Nixl(agent)
    with mpool.Runtime([nixl]) as runtime, ThreadPoolExecutor(4) as threads:
        pool = runtime.pool()
        jobs = [
            threads.submit(ask, nixl, pool, asking, Tensors(trash), count),
            threads.submit(serve, agent, nixl, pool, serving, Tensors(trash)),
            *(threads.submit(drop_tensors, pool, trash, stop) for _ in range(2)),
        ]
        for job in jobs:
            job.add_done_callback(end_at_failure)
        counts, _ = jobs[0].result(), jobs[1].result()
        stop.set()
    assert runtime.finalize().ok
    os.write(1, json.dumps(counts).encode() + b"\n")


if __name__ == "__main__":
    (asking, far_serving), (serving, far_asking) = multiprocessing.Pipe(), multiprocessing.Pipe()
    each = int(sys.argv[1]) // 2
    other = multiprocessing.get_context("spawn").Process(
        target=main, args=("b", far_asking, far_serving, each)
    )
    other.start()
    far_asking.close()
    far_serving.close()
    main("a", asking, serving, each)
    other.join()
    sys.exit(other.exitcode)
