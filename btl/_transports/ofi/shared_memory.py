"""Checks on local peers and their keys, and a repair at close, that libfabric's shm provider does not make."""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterable, Iterator

from btl._core.descriptor import Descriptor
from btl._transports.ofi.window import Peer

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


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


def _byte_lock(descriptor: int, command: int, kind: int, key: int) -> int:
    """Set or ask about the lock on the byte that stands for a key. Return the kind that Linux answers with."""
    request = _FLOCK.pack(kind, os.SEEK_SET, key % (1 << 63), 1, 0)
    return int(_FLOCK.unpack(fcntl.fcntl(descriptor, command, request))[0])


class ExposedKeys:
    """Shows an endpoint's peers which of its keys are good.

    shm never reports a key that it refuses. On libfabric 1.17 the operation hangs, and on 2.6 it succeeds without
    moving anything. So for each key that it has exposed, an endpoint locks the byte of its own file at that offset.
    Such a lock is only advice to `are_exposed`, may lie past the file's end, and ends with the process.
    """

    def __init__(self, address: bytes) -> None:
        self._file = Descriptor(os.open(_file_of(address), os.O_RDONLY | os.O_CLOEXEC))
        self._keys: set[int] = set()

    def _set(self, kind: int, key: int) -> None:
        # Where there are no such locks, peers cannot ask about them either.
        with contextlib.suppress(OSError):
            if (descriptor := self._file.fileno()) >= 0:
                _byte_lock(descriptor, fcntl.F_OFD_SETLK, kind, key)

    def add(self, key: int) -> None:
        self._keys.add(key)
        self._set(fcntl.F_RDLCK, key)

    def discard(self, key: int) -> None:
        if key in self._keys:
            self._set(fcntl.F_UNLCK, key)
            self._keys.discard(key)

    def close(self) -> None:
        self._file.close()


def are_exposed(peer: Peer, keys: Iterable[int]) -> bool:
    try:
        with open(_file_of(peer.address), "rb", buffering=0) as file:
            kinds = [_byte_lock(file.fileno(), fcntl.F_OFD_GETLK, fcntl.F_WRLCK, key) for key in keys]
    except FileNotFoundError:
        return False
    except OSError:
        # We may be out of descriptors. The provider still keeps a bad key from the peer's memory.
        return True
    return fcntl.F_UNLCK not in kinds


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
