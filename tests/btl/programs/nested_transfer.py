"""Starts a transfer at each point inside another, as a signal handler could, and prints the statuses seen."""

import ctypes
import itertools
import os
import sys

import btl

buffer, (source, sink) = ctypes.create_string_buffer(b"oi"), os.pipe()
address, (device,) = ctypes.addressof(buffer), btl.find("uring").open()
key, outcomes = device.register(btl.Request(address, 2, 1)), set()


def handler(frame, event, _):
    if event in ("call", "c_return") and next(countdown) == 0:
        try:
            expected.append(b"i" * device.write_fixed(sink, address + 1, 1, key))
            outcomes.add(0)
        except btl.TransportError as error:
            outcomes.add(error.status)


for point in range(60):
    countdown, expected = itertools.count(point, -1), [b"o"]
    sys.setprofile(handler)
    device.write_fixed(sink, address, 1, key)
    sys.setprofile(None)
    assert sorted(os.read(source, 9)) == sorted(b"".join(expected))
print(*sorted(outcomes))
