"""Asks for userfaultfd where seccomp blocks it, and prints the error."""

import mpool
from confining import USERFAULTFD, block_system_call

block_system_call(USERFAULTFD)
try:
    mpool.Runtime([], monitor="userfaultfd")
except mpool.MpoolError as error:
    print(error)
