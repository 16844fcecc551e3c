"""Keeping a fork from cutting a process off from the memory that it has registered through libibverbs.

Before Linux 5.12, a fork shares pinned pages with the child. The parent's next write then moves it to a copy, while
the adapter goes on using the original. `ibv_fork_init` prevents that by leaving registered pages out of children.
"""

import ctypes
import os
import re

from btl._core.errors import UnavailableError, describe_errno

IBV_FORK_DISABLED = 0
_COPIES_PINNED_PAGES = (5, 12)


def make_fork_safe(transport: str, verbs: ctypes.CDLL) -> None:
    """Call `ibv_fork_init` if this kernel needs it. Raise `UnavailableError` if it is too late for that."""
    release = os.uname().release
    if tuple(map(int, re.findall(r"\d+", release)[:2])) >= _COPIES_PINNED_PAGES:
        return
    # From rdma-core 35, the library can tell that it was done already, or that an older kernel has been mended.
    if hasattr(verbs, "ibv_is_fork_initialized") and verbs.ibv_is_fork_initialized() != IBV_FORK_DISABLED:
        return
    if failure := verbs.ibv_fork_init():
        raise UnavailableError(
            f"{transport}: ibv_fork_init failed: {describe_errno(failure)}. Without it, on Linux {release}, transfers "
            "lose their data after a fork. Set RDMAV_FORK_SAFE=1 before the program starts.",
            status=failure,
        )
