"""The registration cache's policy. Kernels serve hits and ordinary misses, and make every call to a device.

From the top: `miss` plans any other request, `overlap` and `no_overlap` deal with the regions around it, `registering`
with limits and refusals, `eviction` and `idle_budget` choose what goes, and `deregister_queue` deals with failures.
"""
