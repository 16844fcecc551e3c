"""Loads the kernels while the only free addresses near each other are a gap of the given number of pages."""

import sys

import mpool
import mpool._native.object_code
from memory import libc, map_pages
from support import PAGE

large = libc.mmap(0, 8 << 30, 0, 0x4022, -1, 0)  # Private, anonymous and not reserved.
while map_pages(1) > large:
    pass
real_load = mpool._native.loader.link


def load_with_one_gap(code):
    libc.munmap(large + (7 << 30), int(sys.argv[1]) * PAGE)
    return real_load(code)


mpool._native.loader.link = load_with_one_gap
with mpool.Runtime([]) as runtime:
    runtime.alloc(1).free()
