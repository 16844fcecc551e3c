"""Prints the hits in 100 registrations of each sort of memory, on a Python transport and on the default one.

Usage: default_hits.py FOLDER
"""

import mmap
import sys
from multiprocessing.shared_memory import SharedMemory

import numpy
import safetensors.torch
import torch

import btl
import mpool

folder = sys.argv[1]
torch.save(torch.ones(50_000), f"{folder}/saved.pt")
safetensors.torch.save_file({"weight": torch.ones(50_000)}, f"{folder}/saved.safetensors")
named = SharedMemory(create=True, size=1 << 16)
named.buf[:] = bytes(1 << 16)
named.unlink()
raw = numpy.frombuffer(mmap.mmap(-1, 1 << 16, flags=mmap.MAP_PRIVATE), "uint8")
values = {
    "array": numpy.ones(9999),
    "tensor": torch.ones(9999),
    "shared": torch.ones(9999).share_memory_(),
    "loaded": torch.load(f"{folder}/saved.pt", mmap=True),
    "safetensors": safetensors.torch.load_file(f"{folder}/saved.safetensors")["weight"],
    "named": named.buf,
    "raw": None,
}
for transports in ([btl.from_functions("mine", lambda request: request.address, lambda key: None)], None):
    with mpool.Runtime(transports) as runtime:
        pool = runtime.pool()
        for name, value in values.items():
            before = pool.stats().hits
            for _ in range(100):
                (
                    pool.register_range(raw.ctypes.data, 4096) if value is None else pool.register(value)
                ).release()
            print(pool.name, name, pool.stats().hits - before)
        pool.flush()
values.clear()
