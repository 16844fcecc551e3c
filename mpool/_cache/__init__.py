"""The registration cache's policy. Hits are served by the kernels; whatever calls a device is here.

From the top: `miss` serves a request, `overlap` and `no_overlap` deal with the regions around it, `registering` calls
the device, `eviction` and `idle_budget` choose what goes, and `deregister_queue` makes every deregister.
"""
