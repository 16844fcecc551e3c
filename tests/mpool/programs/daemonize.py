"""Closes every descriptor, as a daemon does, and opens files under the same numbers. Prints how often it was warned.

Usage: daemonize.py FOLDER NEXT, where NEXT is munmap, register, fork or exit.
"""

import os
import sys
import time
import warnings

import mpool
from memory import counting, private_map

folder, then = sys.argv[1:]
with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
    runtime, mapping = (
        mpool.Runtime([counting(threading="concurrent")], monitor="userfaultfd"),
        private_map(256),
    )
    runtime.pool().register(mapping).release()
    os.closerange(3, 1024)
    descriptors = [os.open(f"{folder}/{number}", os.O_RDWR | os.O_CREAT) for number in range(8)]
    if then == "munmap":
        mapping.close()
    elif then == "register":
        for _ in range(3):
            runtime.pool().register(private_map(1)).release()
    elif then == "fork":
        if os.fork() == 0:
            os._exit(not all(os.path.exists(f"/proc/self/fd/{fd}") for fd in descriptors))
        assert os.wait()[1] == 0
    time.sleep(0.05)
    assert runtime.finalize().ok
mapping.close()
assert [os.fstat(fd).st_size for fd in descriptors] == [0] * 8
print(sum("monitor failed" in str(each.message) for each in caught))
