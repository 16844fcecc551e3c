"""The ofi transport: libfabric's domains as devices, and put and get between processes.

component.py chooses the domains, and device.py registers memory with one. endpoint.py is the public side of put
and get. It hands each transfer to the thread in engine.py, which drives libfabric's endpoints through lane.py.
domain.py is what a device shares with those threads.
"""
