"""The file that a recording goes to."""

import contextlib
import fcntl
import os
import stat
import warnings
import weakref

from btl._spi import Descriptor
from mpool._base.errors import MpoolError
from mpool._state.fork import PerProcess
from mpool._tools.scenario.parse.source import MAX_FILE_BYTES

_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC
_used: set[str] = set()


def _claim(path: str) -> int | None:
    """None if an earlier runtime of this process wrote there, or one of another process is writing."""
    if path in _used:
        return None
    fd = os.open(path, _FLAGS, 0o666)
    if stat.S_ISREG(os.fstat(fd).st_mode):
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(fd)
            return None
        except OSError:
            pass  # This file system has no locks.
        os.ftruncate(fd, 0)
        _used.add(path)
    return fd


class RecordingFile:
    """Unbuffered, so that a program which crashes leaves every step up to the crash."""

    def __init__(self, pattern: str) -> None:
        self._path = os.path.abspath(pattern.replace("%p", str(os.getpid())))
        self._written = 0
        try:
            fd = _claim(self._path)
            self._file: Descriptor | None = Descriptor(self._create_another() if fd is None else fd)
        except OSError as error:
            raise MpoolError(f"MPOOL_RECORD: cannot write {self._path}: {error.strerror}") from None
        _files().add(weakref.ref(self, _files().discard))

    def _create_another(self) -> int:
        stem, suffix = os.path.splitext(self._path)
        number = 1
        while True:
            number += 1
            self._path = f"{stem}.{number}{suffix}"
            with contextlib.suppress(FileExistsError):
                return os.open(self._path, _FLAGS | os.O_EXCL, 0o666)

    def write(self, line: str) -> None:
        """A recording that cannot go on must not stop the program. What it has so far still replays."""
        if self._file is None:
            return
        if (fd := self._file.fileno()) < 0:
            return self._stop(fd, "the program has closed its file descriptor")
        data = f"{line}\n".encode(errors="replace")
        if self._written + len(data) > MAX_FILE_BYTES:
            return self._stop(fd, f"it has reached the limit of {MAX_FILE_BYTES >> 20} MiB")
        try:
            left = data
            while left:
                left = left[os.write(fd, left) :]
        except OSError as error:
            return self._stop(fd, error.strerror or "it cannot be written")
        self._written += len(data)

    def _stop(self, fd: int, reason: str) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(fd, self._written)  # The file must not end in half a line.
        self.close()
        warnings.warn(f"the recording in {self._path} stops here: {reason}", RuntimeWarning, stacklevel=2)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()


def _close_inherited_files(files: set[weakref.ref[RecordingFile]]) -> None:
    for reference in list(files):
        if file := reference():
            file.close()


_files = PerProcess(set[weakref.ref[RecordingFile]], _close_inherited_files)
