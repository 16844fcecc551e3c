"""Tracks memory in a small address space until the ledger is full, and prints the error."""

import os
import resource

import leakcheck

resource.setrlimit(resource.RLIMIT_AS, (128 << 20, -1))
try:
    for address in range(1 << 20):
        leakcheck.track(address, 1, "x")
except MemoryError as error:
    print(error, flush=True)
os._exit(0)
