"""Installs the hooks in new processes whose other threads are mapping, and prints how those ended.

Usage: installs_under_threads.py COUNT
"""

import collections
import os
import sys

from replacing import count_of, helper

import mpool
from memory import counting, wait_until
from mpool._freshness import patches


def install():
    helper.start_mapping(2)
    wait_until(lambda: count_of("rounds") > 2)
    with mpool.Runtime([counting()], monitor="hooks"):
        rounds = count_of("rounds")
        wait_until(lambda: count_of("rounds") > rounds + 4)
    return count_of("failures")


mpool.Runtime([counting()], monitor="off").finalize()  # So that the children need import nothing.
assert not patches._patched
statuses = collections.Counter()
for _ in range(int(sys.argv[1])):
    if (child := os.fork()) == 0:
        os._exit(install())
    statuses[os.waitpid(child, 0)[1]] += 1
print(dict(statuses))
