"""Asks for userfaultfd where seccomp blocks it, and prints the error."""

import os

from surroundings import block_system_call

import mpool

block_system_call({"x86_64": 323}.get(os.uname().machine, 282))
try:
    mpool.Runtime([], monitor="userfaultfd")
except mpool.MpoolError as error:
    print(error)
