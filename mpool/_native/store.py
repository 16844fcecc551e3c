"""The cache of compiled object code on disk. Any file in it may be missing, damaged or being written."""

import contextlib
import fcntl
import hashlib
import os
import stat
import sys
from collections.abc import Iterator

from leakcheck._spi import Record, layout
from mpool._errors import MpoolError
from mpool._native.layout import PAGE

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_DIGEST_BYTES = 32


def _sources() -> Iterator[str]:
    """Every module under the kernels' and the layouts' folders, however deep, and the ledger's layouts."""
    for top in ("_kernels", "_native"):
        for folder, below, names in os.walk(os.path.join(_PACKAGE, top)):
            below[:] = sorted(set(below) - {"__pycache__"})
            yield from (
                os.path.join(folder, name) for name in sorted(names) if name.endswith((".py", ".pyc"))
            )
    yield from (str(sys.modules[declared.__module__].__file__) for declared in (Record, layout))


def file_name() -> str:
    """Names all that the code depends on. The CPU model is no part of that."""
    from llvmlite import __version__ as llvmlite_version

    digest = hashlib.sha256(f"{llvmlite_version} {PAGE}".encode())
    for path in _sources():
        with open(path, "rb") as source:
            digest.update(source.read())
    return f"kernels-{sys.implementation.cache_tag}-{os.uname().machine}-{digest.hexdigest()[:24]}.bin"


def folders() -> Iterator[str]:
    """Where the cache may be, best first."""
    if chosen := os.environ.get("MPOOL_CACHE_DIR"):
        yield chosen
    else:
        yield os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mpool")
    yield os.path.join(os.environ.get("TMPDIR") or "/tmp", f"mpool-{os.geteuid()}")


def _is_trusted(status: os.stat_result) -> bool:
    """The file is run as code, so nobody else may have been able to write it."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _read(path: str) -> bytes | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            contents = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    digest, code = contents[:_DIGEST_BYTES], contents[_DIGEST_BYTES:]
    return code if code and hashlib.sha256(code).digest() == digest else None


def _write(path: str, code: bytes) -> None:
    temporary = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(temporary, path)
    except OSError as error:
        _notice(
            f"cannot keep the compiled code in {os.path.dirname(path)} ({error.strerror}); set MPOOL_CACHE_DIR"
        )
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _notice(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"mpool: {text}\n")


def _compile() -> bytes:
    """In a child, so that the program neither pays for Numba's memory nor shares its settings."""
    import subprocess

    _notice("compiling its kernels, once; this takes some seconds")
    unwanted = ("NUMBA_", "LEAKCHECK_", "LD_PRELOAD", "PYTHONWARNINGS", "PYTHONINSPECT", "PYTHONTRACEMALLOC")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    environment["PYTHONPATH"] = os.pathsep.join(
        [os.path.dirname(_PACKAGE), *filter(None, map(str, sys.path))]
    )
    environment["NUMBA_OPT"] = "0"  # The linked whole is optimized instead.
    command = [sys.executable or "python3", "-P", "-m", "mpool._native.build"]
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    except OSError as error:
        raise MpoolError(f"cannot start {command[0]} to compile mpool's kernels: {error}") from error
    start = child.stdout.find(b"\x7fELF")  # A sitecustomize may have printed first.
    if child.returncode or start < 0:
        output = child.stderr.decode(errors="replace")[-3000:]
        raise MpoolError(f"compiling mpool's kernels failed with status {child.returncode}:\n{output}")
    return child.stdout[start:]


def _open_lock(folder: str) -> int | None:
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        if os.stat(folder).st_uid in (os.geteuid(), 0):
            return os.open(os.path.join(folder, "lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError:
        pass
    return None


def object_code() -> bytes:
    name = file_name()
    for folder in folders():
        if code := _read(os.path.join(folder, name)):
            return code
    for folder in folders():
        if (lock := _open_lock(folder)) is None:
            continue
        try:
            # Of many ranks that start at once, one compiles. Without locks, each does, and writes whole files.
            with contextlib.suppress(OSError):
                fcntl.lockf(lock, fcntl.LOCK_EX)
            if not (code := _read(os.path.join(folder, name))):
                _write(os.path.join(folder, name), code := _compile())
            return code
        finally:
            os.close(lock)
    _notice("no cache folder is writable, so every start compiles; set MPOOL_CACHE_DIR")
    return _compile()
