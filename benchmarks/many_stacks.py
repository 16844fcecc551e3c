"""For leak_report.py: allocates and frees under COUNT / 2 different stacks, and prints the KiB that this added."""

import resource
import sys
from pathlib import Path

import mpool

runtime = mpool.Runtime(quarantine_bytes=0)


def walk(path, depth):
    if not depth:
        runtime.alloc(64).free()
    elif path % 3 == 0:  # noqa: SIM114 (each branch is a call site of its own)
        walk(path // 3, depth - 1)
    elif path % 3 == 1:
        walk(path // 3, depth - 1)
    else:
        walk(path // 3, depth - 1)


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


before = resident()
for path in range(int(sys.argv[1]) // 2):
    walk(path, 11)
print((resident() - before) >> 10)
