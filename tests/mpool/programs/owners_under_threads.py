"""One thread sweeps the owners while another frees mappings; and two threads meet the same new tensor at once."""

import sys
import threading

import torch

import mpool
from memory import counting, private_map
from mpool._freshness import owners

with mpool.Runtime([counting(threading="concurrent")], cache="owner") as runtime:
    pool, is_done = runtime.pool(), False

    def sweep():
        while not is_done:
            pool.progress()

    sys.setswitchinterval(1e-5)
    (sweeper := threading.Thread(target=sweep)).start()
    for _ in range(300):
        mapping = private_map(256)
        mapping[::4096] = bytes(len(mapping) // 4096)  # So that unmapping it takes a while.
        pool.register(mapping).release()
        del mapping
    is_done = True
    sweeper.join()

    tensor, held = torch.ones(5000), []

    def overtake(frame, event, function):
        if event == "c_call" and function is owners.native.observe:
            other = threading.Thread(target=lambda: held.append(pool.register(tensor[:10])))
            other.start(), other.join()

    sys.setprofile(overtake)
    held.append(pool.register(tensor[10:]))
    sys.setprofile(None)
    assert len(held) == 2
    for registration in held:
        registration.release()
assert runtime.finalize().ok, runtime.finalize()
