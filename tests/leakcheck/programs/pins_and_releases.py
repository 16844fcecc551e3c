"""Pins memory with each default transport, and releases all of it."""

import os

import numpy

import leakcheck
import mpool
from leakcheck._support import procfs

for transport in ("uring", "mlock"):
    with mpool.Runtime(transport) as rt, rt.alloc(1 << 20), rt.pool().register(numpy.ones(1 << 17)):
        rt.alloc(1, permanent=True)
        assert procfs.pinned_bytes() >= 2 << 20
        assert not leakcheck.snapshot().notes
os._exit(0)
