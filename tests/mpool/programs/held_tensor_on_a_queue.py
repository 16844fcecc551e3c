"""A tensor is put on a multiprocessing queue while it is registered. Prints what arrives after its release."""

import time

import torch
import torch.multiprocessing

import mpool

queue, tensor = torch.multiprocessing.Queue(), torch.full((1 << 14,), 7)
with mpool.Runtime(finalize_timeout=60) as runtime:
    with runtime.pool().register(tensor) as held:
        queue.put(tensor)
        time.sleep(0.5)  # The queue's thread reaches the storage meanwhile.
        assert tensor.data_ptr() == held.address
    print(queue.get(timeout=20).unique().item(), tensor.is_shared())
