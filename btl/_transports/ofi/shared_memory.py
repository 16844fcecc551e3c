"""Checks on local peers, and a repair at close, that libfabric's shm provider does not make for itself."""

import contextlib
import os
from collections.abc import Iterator

from btl._transports.ofi.window import Peer


def has_exited(peer: Peer) -> bool:
    try:
        with open(f"/proc/{peer.pid}/stat", "rb", buffering=0) as status:
            return status.read(256).rpartition(b") ")[2][:1] in (b"Z", b"X")
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError:
        return False  # We may be out of descriptors. Taking the peer for alive costs at most a timeout.


def _file_of(address: bytes) -> bytes:
    return b"/dev/shm/" + os.path.basename(address.partition(b"\0")[0])


def is_listening(peer: Peer) -> bool:
    return os.path.exists(_file_of(peer.address)) and not has_exited(peer)


@contextlib.contextmanager
def file_kept(address: bytes) -> Iterator[None]:
    """Puts back the file that closing an endpoint removes.

    A peer that has yet to read our request to connect will map that file, and on libfabric 1.17 it crashes if
    the file is gone.
    """
    path = _file_of(address)
    with contextlib.suppress(OSError):
        os.link(path, path + b".kept")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.rename(path + b".kept", path)
