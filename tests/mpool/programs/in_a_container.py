"""Runs a command with userfaultfd and io_uring blocked, as Docker's default seccomp profile has them."""

import os
import sys

from surroundings import block_system_call

IO_URING_SETUP = 425
block_system_call({"x86_64": 323}.get(os.uname().machine, 282))
block_system_call(IO_URING_SETUP)
os.execv(sys.argv[1], sys.argv[1:])
