"""Leaves a leak of each kind, and then three things that are no leak."""

import numpy

import mpool

rt = mpool.Runtime()
rt.alloc(100)
rt.pool().register(rt.alloc(2000))
rt.alloc(300).address  # noqa: B018 (reading the address makes the block possibly lost)
cache = {"w": rt.alloc(400).array("float32")[1:]}
rt.pool().register(numpy.zeros(5000, "u1"))
rt.alloc(600, permanent=True)
rt.pool().register(numpy.zeros(1 << 20, "u1")).release()
rt.alloc(700).free()
