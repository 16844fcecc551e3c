"""Two processes move a small model's weights and strided KV pages, both ways, over NIXL on loopback.

It needs torch, and `pip install --no-deps nixl-cu12`.
"""

import multiprocessing
import os

os.environ.setdefault("UCX_NET_DEVICES", "lo")  # Otherwise an agent listens on every interface.
os.environ.setdefault(
    "UCX_MODULES", "^ib"
)  # Loopback needs no InfiniBand, and this wheel's copy crashes at exit.
os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")

import torch
from nixl_cu12 import nixl_agent

import btl
import mpool

torch.set_num_threads(1)
STEPS = 3
PROMPT = torch.linspace(-1, 1, 64)


def new_model():
    return torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64))


def new_kv():
    """Layers, keys and values, pages, tokens, and width. So one page, `kv[:, :, page]`, lies in eight runs."""
    return torch.zeros(4, 2, 32, 16, 64, dtype=torch.bfloat16)


def contents_of_page(seed):
    return torch.randn(4, 2, 16, 64, generator=torch.Generator().manual_seed(seed)).bfloat16()


def server(pipe):
    """Owns a model and a KV cache, and tells the worker where they are. It starts no transfer itself."""
    nixl = btl.Nixl(nixl_agent("server"))
    with mpool.Runtime([nixl]) as runtime, torch.no_grad():
        pool, model, kv = runtime.pool(), new_model(), new_kv()
        for step in range(STEPS):
            kv[:, :, step] = contents_of_page(step)
            weights = nixl.describe([pool.pin(weight) for weight in model.parameters()])
            full, empty = (nixl.describe(pool.pin(kv[:, :, page])) for page in (step, 16 + step))
            pipe.send((weights, full, empty, model(PROMPT).tolist()))
            answer = pipe.recv()  # The tensors must stay as they are until the worker is done.
            assert model(PROMPT).tolist() == answer, "the new weights did not arrive"
            assert torch.equal(kv[:, :, 16 + step], -contents_of_page(step)), "the new page did not arrive"


def worker(pipe):
    """Fetches the weights and a page, changes both, and writes them back."""
    nixl = btl.Nixl(nixl_agent("worker"))
    with mpool.Runtime([nixl]) as runtime, torch.no_grad():
        pool, model, kv = runtime.pool(), new_model(), new_kv()
        for step in range(STEPS):
            weights, full, empty, answer = pipe.recv()
            own_weights, page = [pool.pin(weight) for weight in model.parameters()], kv[:, :, 7]
            for transfer in [nixl.start_get(own_weights, weights), nixl.start_get(pool.pin(page), full)]:
                transfer.wait()
            assert model(PROMPT).tolist() == answer, "the weights did not arrive"
            assert torch.equal(page, contents_of_page(step)), "the page did not arrive"

            for weight in model.parameters():
                weight *= 0.9
            nixl.put(own_weights, weights)
            with pool.register(-page) as new_page:  # This one is contiguous, and lands in eight runs.
                nixl.put(new_page, empty)
            pipe.send(model(PROMPT).tolist())
    print(f"{STEPS} steps arrived both ways; {nixl.loads} regions loaded, {nixl.reloads} reloads")


if __name__ == "__main__":
    near, far = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=server, args=[far], daemon=True)
    process.start()
    far.close()
    worker(near)
    process.join()
    raise SystemExit(process.exitcode)
