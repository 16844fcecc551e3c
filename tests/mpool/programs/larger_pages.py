"""Acts as if pages were four times as large. Prints the library that is loaded, and what five small pages take."""

import importlib
import mmap
import os
import re
from pathlib import Path

small, real_sysconf = mmap.PAGESIZE, os.sysconf
mmap.PAGESIZE = 4 * small
os.sysconf = lambda name: mmap.PAGESIZE if name == "SC_PAGE_SIZE" else real_sysconf(name)
runtime = importlib.import_module("mpool").Runtime([], pool_chunk_bytes=64 * small)
first, second = (runtime.alloc(5 * small, permanent=True) for _ in range(2))
print(
    re.search(r"mpool-kernels\S+", Path("/proc/self/maps").read_text())[0],
    abs(second.address - first.address),
)
