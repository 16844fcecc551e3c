"""Exits with one block lost and one registration still held, on the transport that the argument names."""

import sys

import btl
import mpool

runtime = mpool.Runtime(sys.argv[1])
runtime.alloc(3000)
held = runtime.pool().register(bytearray(70_000))
if sys.argv[1] == "ofi":
    endpoint = btl.Endpoint(runtime.pool())
