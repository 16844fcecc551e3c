"""The registration cache's policy. Kernels serve hits, and a native device's ordinary misses. All else is here.

From the top: `miss` serves a request, `overlap` and `no_overlap` deal with the regions around it, `registering` calls
the device, `eviction` and `idle_budget` choose what goes, and `deregister_queue` makes the deregisters.
"""
