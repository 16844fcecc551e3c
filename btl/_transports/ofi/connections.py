"""Breaking an endpoint's TCP connections, for which libfabric has no call.

Before libfabric 1.18, the tcp provider lists a get whose data has begun to arrive in two places. Closing the
endpoint cancels it twice, and the second time follows a null pointer. Nothing shows whether a get has reached that
state, and waiting for it to end would depend on the peer. But the provider does cope with a connection that
breaks, so a lane breaks its own before it closes.
"""

import contextlib
import os
import re
import socket
from collections.abc import Iterator

from btl._core.libc import libc
from btl._transports.ofi import abi

_FIRST_SAFE_VERSION = (1 << 16) | 18


def crashes_on_closing_a_get(provider: str) -> bool:
    return provider == "tcp" and abi.LIBRARY.load().fi_version() < _FIRST_SAFE_VERSION


def _watched_by(epoll: int) -> Iterator[int]:
    """Gives the descriptors in an epoll set and in the sets nested in it, unless a number has gone to another file."""
    with open(f"/proc/self/fdinfo/{epoll}") as listing:
        entries = re.findall(r"^tfd: *(\d+) .* ino:([0-9a-f]+)", listing.read(), re.MULTILINE)
    for number, inode in entries:
        with contextlib.suppress(OSError):
            if os.fstat(descriptor := int(number)).st_ino == int(inode, 16):
                yield descriptor
                yield from _watched_by(descriptor)


def break_connections(epoll: int) -> None:
    """Shuts down the connections behind a completion queue's wait descriptor. Those are one endpoint's alone."""
    with contextlib.suppress(OSError):
        for descriptor in _watched_by(epoll):
            libc.shutdown(descriptor, socket.SHUT_RDWR)  # This does nothing to what is not a socket.
