"""A small KV store: bf16 pages in a fixed amount of pinned, shared memory, which a second process reads in place.

    pip install '.[prometheus]' torch
    leakcheck --error-exitcode=1 python kv_store.py

It needs neither io_uring nor userfaultfd, so it also runs in a container with the default seccomp profile.
"""

import math
import multiprocessing
from collections import OrderedDict
from http.client import HTTPConnection
from multiprocessing.shared_memory import SharedMemory

import prometheus_client
import torch

import mpool
from mpool.prometheus import Collector

BUDGET_BYTES = 4 << 20
PAGE_SHAPE = (2, 16, 8, 128)  # Keys and values, tokens, heads, and a head's size.
PAGE_BYTES = math.prod(PAGE_SHAPE) * torch.bfloat16.itemsize


class KVStore:
    """Keeps the most recently used pages that fit in its heap."""

    def __init__(self, heap: mpool.Heap) -> None:
        self._heap = heap
        self._pages: OrderedDict[int, mpool.Block] = OrderedDict()
        self.evictions = 0

    def put(self, key: int, page: torch.Tensor) -> None:
        if key in self._pages:
            self._pages.pop(key).free()
        while (block := self._heap.try_alloc(PAGE_BYTES, label="kv page")) is None:
            _, oldest = self._pages.popitem(last=False)
            oldest.free()
            self.evictions += 1
        self._pages[key] = block
        block.tensor(torch.bfloat16, PAGE_SHAPE).copy_(page)

    def locate(self, key: int) -> int | None:
        """Where a page lies in the shared memory, until the next `put`. A transfer would also need `block.key`."""
        if key not in self._pages:
            return None
        self._pages.move_to_end(key)
        return self._pages[key].offset

    def close(self) -> None:
        self._heap.free_many(self._pages.values())
        self._pages.clear()


def page_for(key: int) -> torch.Tensor:
    """Stands in for a model's prefill."""
    return torch.randn(PAGE_SHAPE, generator=torch.Generator().manual_seed(key)).bfloat16()


def count_right_pages(memory_name: str, offsets: dict[int, int]) -> int:
    """Runs in the second process, which pins nothing."""
    memory = SharedMemory(memory_name)
    pages = torch.frombuffer(memory.buf, dtype=torch.uint8)
    right = sum(
        torch.equal(pages[offset : offset + PAGE_BYTES].view(torch.bfloat16).view(PAGE_SHAPE), page_for(key))
        for key, offset in offsets.items()
    )
    del pages
    memory.close()
    return right


def scrape(runtime: mpool.Runtime) -> list[str]:
    """Serves the metrics on loopback, and fetches them once as Prometheus would."""
    prometheus_client.REGISTRY.register(Collector(runtime))
    server, _ = prometheus_client.start_http_server(0, addr="127.0.0.1")
    connection = HTTPConnection("127.0.0.1", server.server_port, timeout=60)
    try:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode().splitlines()
    finally:
        connection.close()
        server.shutdown()
        server.server_close()


def serve(memory: SharedMemory) -> None:
    with (
        mpool.Runtime(max_bytes=BUDGET_BYTES) as runtime,
        runtime.pool().heap(memory, label="kv store") as heap,
    ):
        store = KVStore(heap)
        for key in range(200):
            store.put(key, page_for(key))
            store.locate(0)  # Every request shares this prefix, so it is never the oldest.
        offsets = {key: offset for key in range(200) if (offset := store.locate(key)) is not None}
        print(
            f"{len(offsets)} pages kept, {store.evictions} evicted; the shared prefix is kept: {0 in offsets}"
        )

        with multiprocessing.get_context("spawn").Pool(1) as reader:
            print(
                f"{reader.apply(count_right_pages, (memory.name, offsets))} pages read right by another process"
            )
            reader.close()
            reader.join()

        for line in scrape(runtime):
            if line.startswith(("mpool_blocks{", "mpool_registered_bytes{")) and runtime.pool().name in line:
                print(line)
        store.close()


if __name__ == "__main__":
    shared = SharedMemory(create=True, size=BUDGET_BYTES)
    try:
        serve(shared)
        shared.close()
    finally:
        shared.unlink()
