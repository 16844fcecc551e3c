"""The throughput of examples/kv_transfer.py with no cache, with the lean cache, and with mpool's."""

import statistics
import sys
from functools import partial
from pathlib import Path

from lean_cache import LeanCache
from measuring import row

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import kv_transfer

REQUESTS = 100


class LeanSender:
    """The lean cache keeps each layer registered. The endpoint only shares that region for the time of a transfer."""

    def __init__(self, endpoint):
        import torch  # Here, so that the receiving process does not import it.

        self.endpoint, self.as_tensor = endpoint, torch.from_numpy
        self.cache = LeanCache(partial(endpoint._pool.register_range, permanent=True))

    def start_put(self, layer, window):
        tensor = self.as_tensor(layer)
        try:
            return self.endpoint.start_put(self.cache.add(tensor), window)
        finally:
            self.cache.remove(tensor)


def send_with_the_lean_cache(endpoint, names, requests):
    return kv_transfer.prefill(LeanSender(endpoint), names, requests)


def throughput(cache, send=kv_transfer.prefill):
    mebibytes, seconds, _ = kv_transfer.run("tcp", REQUESTS, cache, send)
    return mebibytes / seconds


if __name__ == "__main__":
    turns = [
        (throughput("auto"), throughput("held", send_with_the_lean_cache), throughput("off"))
        for _ in range(7)
    ]
    ours, lean, none = (statistics.median(column) for column in zip(*turns, strict=True))
    row("The KV example over libfabric's tcp: no cache", ours, none, "MiB/s")
    row("The same: the lean cache", ours, lean, "MiB/s")
