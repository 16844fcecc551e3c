"""An adapter with no active port, on a C transport:  portless_adapter.py CASE LIBRARY DEVICES"""

import _ctypes
import ctypes
import sys
from pathlib import Path

import btl
import mpool

case, library, devices = sys.argv[1:]
component = btl.from_library(library, options=f"devices={devices}")


def is_mapped():
    return library in Path("/proc/self/maps").read_text()


def leak():
    runtime = mpool.Runtime([component])
    assert is_mapped() and runtime.pools["openib:hca1"].state == "orphaned"
    assert set(runtime.alloc(1 << 20).keys) == {"openib:hca0", "openib:hca1"}
    report = runtime.finalize()
    assert not is_mapped()
    [leak] = report.leaks
    assert (leak.kind, leak.nbytes, leak.blocks, leak.stack[0].line) == ("definite", 1 << 20, 1, 22), leak


def no_port():
    with mpool.Runtime([component]) as runtime:
        assert not is_mapped()
        assert {pool.state for pool in runtime.pools.values()} == {"detached"}
        with runtime.alloc(4096) as block:
            block.view()[:] = bytes(4096)
            assert block.keys == {}


def raw_call():
    runtime = mpool.Runtime([component])
    handle = ctypes.CDLL(library)
    table = (ctypes.c_void_p * 6).in_dll(handle, "btl_component_v1")
    deregister = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(table[4])
    _ctypes.dlclose(handle._handle)
    assert is_mapped()
    runtime.finalize()
    print("unloaded", flush=True)
    deregister(None, None)


globals()[case]()
