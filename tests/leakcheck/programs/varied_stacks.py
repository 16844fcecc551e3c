"""Allocates at thousands of different stacks. It leaks and frees twice among them if it is given an argument."""

import os
import sys
from contextlib import suppress

import mpool
from leakcheck._api.process_ledger import current

runtime = mpool.Runtime()


def descend(path, depth, action):
    if not depth:
        return action()
    if path & 1:
        return descend(path >> 1, depth - 1, action)
    return descend(path >> 1, depth - 1, action)


def balanced():
    block = runtime.alloc(64)
    block.free()
    return block


def leak():
    return runtime.alloc(100)


def churn():
    for path in range(4096):
        descend(path, 12, balanced)


def main():
    churn()
    if sys.argv[1:]:
        freed = descend(5, 3, balanced)
        descend(5, 3, leak).free()
    churn()
    if sys.argv[1:]:
        descend(5, 3, leak)
        churn()
        with suppress(mpool.InvalidFreeError):
            freed.free()
    print(len(current().names.stacks), flush=True)
    if sys.argv[1:] == ["killed"]:
        os._exit(0)


main()
