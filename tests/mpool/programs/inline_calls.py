"""Replaces pages by system calls that pass no hook, with default settings. Each way is the process's first."""

import os

import replacing

import mpool

ways = set(replacing.IN_PRIVATE_MEMORY + replacing.IN_SHARED_MEMORY)
for way in set(replacing.IN_PRIVATE_MEMORY) - set(replacing.WITH_NO_EVENT):
    if (child := os.fork()) == 0:
        with mpool.Runtime("uring") as runtime:
            outcomes = {
                replacing.try_every_way(runtime.pool(), [replacing.inline], but=ways - {way}) for _ in "ab"
            }
        os._exit(outcomes != {"hits"})
    assert os.waitpid(child, 0)[1] == 0, way.__name__
