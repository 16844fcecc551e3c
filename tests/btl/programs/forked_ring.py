"""Writes a pinned buffer to standard output before and after a forked child closes the ring."""

import ctypes
import os

import btl

buffer = ctypes.create_string_buffer(b"kept")
address, component = ctypes.addressof(buffer), btl.find("uring")
(device,) = component.open()
key = device.register(btl.Request(address, 4, 1))
device.write_fixed(1, address, 4, key, offset=-1)
if os.fork() == 0:
    inherited = [fd for fd in range(64) if "io_uring" in os.path.realpath(f"/proc/self/fd/{fd}")]
    device.close()
    component.after_fork()
    os._exit(len(inherited))
assert os.wait()[1] == 0
device.write_fixed(1, address, 4, key, offset=-1)
