"""On a real GPU: tensors are dropped behind a slow kernel, and during a graph capture."""

import torch

import mpool

with mpool.Runtime("cuda") as runtime:
    pool, copies = runtime.pool(), []
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        for number in range(8):
            copies.append(pool.empty(1 << 20, torch.uint8).fill_(number).to("cuda", non_blocking=True))
        block = pool.alloc(1 << 20)
        copies.append(block.tensor(torch.uint8).fill_(8).to("cuda", non_blocking=True))
        block.free(after=torch.cuda.current_stream().record_event())
        pool.empty(1 << 20, torch.uint8).fill_(99)
    torch.cuda.synchronize()
    assert [copy.unique().tolist() for copy in copies] == [[number] for number in range(9)]

    graph, total, dropped = torch.cuda.CUDAGraph(), torch.zeros(8, device="cuda"), torch.ones(1 << 20)
    pool.register(dropped).release()
    with torch.cuda.graph(graph):
        total += 1
        del dropped
        for _ in range(8):
            pool.empty(1 << 22, torch.uint8)
        pool.register(torch.ones(1 << 20)).release()
        pool.progress()
    graph.replay()
    assert total.sum() == 8
