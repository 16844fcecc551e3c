"""Raises KeyboardInterrupt at each point of opening a ring, and prints how often its descriptor stayed open."""

import itertools
import os
import sys

from btl._transports.uring import ring
from btl._transports.uring.device import UringDevice

before, leaks = set(os.listdir("/proc/self/fd")), 0
for point in itertools.count():
    countdown = itertools.count(point, -1)

    def interrupt(frame, event, _, countdown=countdown):
        callers = (frame.f_code, frame.f_back and frame.f_back.f_code)
        if ring.Ring.open.__code__ in callers and event != "return" and next(countdown) == 0:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        UringDevice().close()
        break
    except KeyboardInterrupt:
        leaks += set(os.listdir("/proc/self/fd")) != before
sys.setprofile(None)
assert point > 5
print(leaks)
