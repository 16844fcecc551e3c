"""Keeps compiled code on disk, so that it is built once. It serves the watcher and mpool's kernels.

What is kept here is later run, so a file counts only if no other user could have written it and its checksum
holds. Any other file is built again. The checksum follows the code, where the dynamic loader ignores it.

Every start of a program comes through here, so this module imports nothing heavy.
"""

import fcntl
import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def source_files(folder: str, *suffixes: str) -> Iterator[str]:
    """Yields the files with these suffixes, however deep under `folder`, in a fixed order."""
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        yield from (os.path.join(parent, name) for name in sorted(names) if name.endswith(suffixes))


def source_digest(recipe: str, files: Iterable[str]) -> str:
    """Returns a name for the files' contents and for `recipe`, which states all else that a build depends on."""
    digest = hashlib.sha256(recipe.encode())
    for path in files:
        with open(path, "rb") as source:
            digest.update(hashlib.sha256(source.read()).digest())
    return digest.hexdigest()[:24]


def user_cache_folder(package: str) -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), package)


class CodeCache:
    """One file of compiled code, which is looked for in `folders` (best first) and built if none has it.

        name = f"kernels-{source_digest(compiler_version, source_files(package, '.py'))}.bin"
        code = CodeCache(name, [user_cache_folder("mpool"), fallback], compile_kernels).contents(warn)

    `name` must change whenever the code would. `build` returns the code, and whatever it raises is passed on.
    Of many processes that start at once, one builds and the others wait for it. Call `contents` to load the
    code yourself, or `path` if the dynamic loader is to open it.
    """

    def __init__(self, name: str, folders: Iterable[str], build: Callable[[], bytes]) -> None:
        self._name = name
        self._folders: Sequence[str] = list(folders)
        self._build = build

    def contents(self, warn: Callable[[str], None]) -> bytes:
        """Returns the code. If it cannot be kept, `warn` is told why, and the code is returned all the same."""
        for folder in self._folders:
            if code := _read(os.path.join(folder, self._name)):
                return code
        for folder in self._folders:
            if (lock := _lock_file(folder, folder_mode=0o700)) is None:
                continue
            with lock:
                _wait_for(lock)
                path = os.path.join(folder, self._name)
                if not (code := _read(path)):
                    code = self._build()
                    try:
                        _write(path, code)
                    except OSError as error:
                        warn(f"cannot keep the compiled code in {folder} ({error.strerror})")
                return code
        warn("no cache folder is writable, so every start compiles")
        return self._build()

    def path(self) -> str | None:
        """Returns the path of a checked file that can be mapped as code, or None if no folder can hold one."""
        code = None
        for folder in self._folders:
            path = os.path.join(folder, self._name)
            if _is_loadable(path):
                return path
            # Others may read the folder, because a program that changes its user must still load the file.
            if (lock := _lock_file(folder, folder_mode=0o755)) is None:
                continue
            with lock:
                if not _can_hold_a_library(folder):
                    continue
                _wait_for(lock)
                if not _is_loadable(path):
                    code = code or self._build()
                    try:
                        _write(path, code)
                    except OSError:
                        continue
                return path
        return None


def _has_trusted_owner(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0)


def _is_trusted(status: os.stat_result) -> bool:
    return _has_trusted_owner(status) and not (status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _can_hold_a_library(folder: str) -> bool:
    """The loader opens the file after we have checked it, so nobody else may be able to replace it."""
    try:
        return _is_trusted(os.lstat(folder)) and not (os.statvfs(folder).f_flag & os.ST_NOEXEC)
    except OSError:
        return False


def _is_loadable(path: str) -> bool:
    return _can_hold_a_library(os.path.dirname(path)) and not os.path.islink(path) and bool(_read(path))


def _read(path: str) -> bytes | None:
    try:
        # O_NONBLOCK keeps a pipe of this name from hanging the start.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            contents = (file.read() or b"") if _is_trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    code, checksum = contents[:-_CHECKSUM_BYTES], contents[-_CHECKSUM_BYTES:]
    return code if code and hashlib.sha256(code).digest() == checksum else None


def _write(path: str, code: bytes) -> None:
    """Writes under another name and then renames, so that no reader sees half a file."""
    temporary = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            file.write(code + hashlib.sha256(code).digest())
            with suppress(OSError):  # Some file systems have no modes.
                os.fchmod(file.fileno(), 0o644)
        os.replace(temporary, path)
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def _lock_file(folder: str, *, folder_mode: int) -> BinaryIO | None:
    """Makes the folder and opens its lock. None if the folder is another user's or is not writable.

    Closing the file unlocks it. A file's `with` does that in C, where Ctrl-C cannot come first.
    """
    with suppress(OSError):
        os.makedirs(folder, folder_mode, exist_ok=True)
        if _has_trusted_owner(os.stat(folder)):
            return open(
                os.open(os.path.join(folder, "lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", 0
            )
    return None


def _wait_for(lock: BinaryIO) -> None:
    # On a file system without locks every process builds, which is safe because each writes a whole file.
    with suppress(OSError):
        fcntl.lockf(lock, fcntl.LOCK_EX)
