"""Ends while its child still holds memory, which the child soon releases."""

import os
import time

import leakcheck

ours, theirs = os.pipe()
if os.fork():
    os.read(ours, 1)
else:
    leakcheck.track(1, 1, "in the background")
    os.write(theirs, b"x")
    time.sleep(0.3)
    leakcheck.untrack(1)
