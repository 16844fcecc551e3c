"""Reading the kernel's own counts."""

import pytest

import btl
import mpool
from leakcheck._support import procfs
from support import PAGE


def test_the_empty_slots_of_a_ring_pin_nothing(monkeypatch):
    try:
        runtime = mpool.Runtime("uring")
    except btl.UnavailableError as error:
        pytest.skip(str(error))
    with runtime, runtime.alloc(PAGE):
        registered = runtime.stats().registered_bytes
        assert [registered] in [
            [nbytes for _, nbytes in ring] for ring in procfs.ring_buffers("self").values()
        ]
        as_linux_6_12 = b"UserBufs:\t2\n    0: 0xffff8000/4096\n    1: 0xffffffffffffffff/4294967295\n"
        monkeypatch.setattr(procfs, "_ring_details", lambda pid, descriptor: as_linux_6_12)
        assert [(0xFFFF8000, 4096)] in procfs.ring_buffers("self").values()
