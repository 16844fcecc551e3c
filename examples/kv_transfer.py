"""A prefill process sends each request's KV cache to a decode process, with the registration cache on and off.

    python examples/kv_transfer.py [--provider shm] [--requests 16]

Prefill has one array a layer, shaped (K and V, tokens, heads, head size). It starts each layer's put as soon as
that layer is computed, so that sending overlaps the next layer's work. Decode receives into one block a request,
and checks it. The name service carries the windows and the checksums.
"""

import argparse
import multiprocessing
import os
import secrets
import time
import zlib

import numpy as np

import btl
import mpool

LAYERS = 8
LAYER_SHAPE = (2, 256, 8, 128)
LAYER_BYTES = 2 * int(np.prod(LAYER_SHAPE))  # float16


def decode(provider, requests, job, secret, port):
    names = btl.NameClient(job, secret=secret, port=port)
    with mpool.Runtime([btl.Ofi(providers=provider, domains="lo")]) as runtime:
        pool = runtime.pool()
        with btl.Endpoint(pool) as endpoint:
            for request in range(requests):
                with pool.alloc(LAYERS * LAYER_BYTES) as block:
                    names.publish(f"window/{request}", endpoint.expose(block))
                    try:
                        checksum = int.from_bytes(names.lookup(f"sent/{request}"))
                    except btl.TransportError:
                        block.set_aside()  # A late put may still land, so no other request may get it.
                        raise
                    if zlib.crc32(block.array("float16", (LAYERS, *LAYER_SHAPE))) != checksum:
                        raise SystemExit(f"request {request} arrived damaged")


def prefill(endpoint, names, requests):
    """Returns the seconds from each request's first layer to its last one's arrival, summed."""
    layers = [np.empty(LAYER_SHAPE, "float16") for _ in range(LAYERS)]
    weights = np.random.default_rng(0).integers(1 << 12, size=LAYER_SHAPE, dtype="uint16")
    seconds = 0.0
    for request in range(requests):
        window = btl.Window.from_bytes(names.lookup(f"window/{request}"))
        started, transfers = time.perf_counter(), []
        for index, layer in enumerate(layers):
            np.add(weights, (request * LAYERS + index) % 4096, out=layer.view("uint16"))  # The "model".
            transfers.append(endpoint.start_put(layer, window[index * LAYER_BYTES :]))
        for transfer in transfers:
            transfer.wait()
        seconds += time.perf_counter() - started
        checksum = 0
        for layer in layers:
            checksum = zlib.crc32(layer, checksum)
        names.publish(f"sent/{request}", checksum.to_bytes(4))
    return seconds


def run(provider, requests, cache, send=prefill):
    """Returns the MiB that arrived, the seconds that they took, and the sender's figures."""
    ofi = btl.Ofi(providers=provider, domains="lo")
    job, secret = f"kv-{os.getpid()}", secrets.token_hex()
    with mpool.Runtime([ofi], cache=cache) as runtime, btl.Endpoint(runtime.pool()) as endpoint:
        port = btl.NameServer(ofi, job, secret=secret, port=0).port  # It stops when ofi closes.
        decoder = multiprocessing.get_context("spawn").Process(
            target=decode, args=(provider, requests, job, secret, port), daemon=True
        )
        decoder.start()
        seconds = send(endpoint, btl.NameClient(job, secret=secret, port=port), requests)
        decoder.join()
        if decoder.exitcode:
            raise SystemExit("decode failed")
        return requests * LAYERS * LAYER_BYTES >> 20, seconds, runtime.pool().stats()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--provider", default="tcp", help="libfabric's provider (default: tcp, on loopback)")
    parser.add_argument("--requests", type=int, default=16)
    options = parser.parse_args()
    if options.requests < 1:
        parser.error("--requests must be at least 1")
    for cache in ("auto", "off"):
        mebibytes, seconds, stats = run(options.provider, options.requests, cache)
        print(
            f"cache={cache}: {mebibytes} MiB arrived intact at {mebibytes / seconds:,.0f} MiB/s, "
            f"with {stats.misses} registrations and {stats.hits} hits"
        )


if __name__ == "__main__":
    main()
