"""The kernels' object code: from the cache on disk, or else compiled by a child process."""

import contextlib
import os
import sys
from collections.abc import Iterator

from leakcheck._spi import CodeCache, Record, layout, source_digest, source_files, user_cache_folder
from mpool._base.alignment import PAGE
from mpool._base.errors import MpoolError
from mpool._base.package import PACKAGE_FOLDER
from mpool._native.cpython import unsupported
from mpool._native.target import LACKS_FUNCTIONS, is_checked_build


def _sources() -> Iterator[str]:
    """Every file that the compiled code may depend on, the ledger's layouts too."""
    for layer in ("_kernels", "_native"):
        yield from source_files(os.path.join(PACKAGE_FOLDER, layer), ".py", ".pyc")
    yield from (str(sys.modules[declared.__module__].__file__) for declared in (Record, layout))


def file_name() -> str:
    """Names all that the code depends on. The CPU model is no part of that."""
    from llvmlite import __version__ as llvmlite_version

    digest = source_digest(f"{llvmlite_version} {PAGE} {is_checked_build()}", _sources())
    return f"kernels-{sys.implementation.cache_tag}-{os.uname().machine}-{digest}.bin"


def _notice(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"mpool: {text}\n")


def compile_kernels() -> bytes:
    """In a child, so that the program neither pays for Numba's memory nor shares its settings."""
    import subprocess

    _notice("compiling its kernels, once; this takes some seconds")
    unwanted = ("NUMBA_", "LEAKCHECK_", "LD_PRELOAD", "PYTHONWARNINGS", "PYTHONINSPECT", "PYTHONTRACEMALLOC")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    environment["PYTHONPATH"] = os.pathsep.join(
        [os.path.dirname(PACKAGE_FOLDER), *filter(None, map(str, sys.path))]
    )
    environment["NUMBA_OPT"] = "0"  # The linked whole is optimized instead.
    command = [sys.executable or "python3", "-P", "-m", "mpool._kernels"]
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    except OSError as error:
        raise MpoolError(f"cannot start {command[0]} to compile mpool's kernels: {error}") from error
    if child.returncode == LACKS_FUNCTIONS:
        raise unsupported(
            f"it lacks the C functions {child.stderr.decode(errors='replace').splitlines()[-1]}"
        )
    start = child.stdout.find(b"\x7fELF")  # A sitecustomize may have printed first.
    if child.returncode or start < 0:
        output = child.stderr.decode(errors="replace")[-3000:]
        raise MpoolError(f"compiling mpool's kernels failed with status {child.returncode}:\n{output}")
    return child.stdout[start:]


def object_code() -> bytes:
    folders = (
        os.environ.get("MPOOL_CACHE_DIR") or user_cache_folder("mpool"),
        os.path.join(os.environ.get("TMPDIR") or "/tmp", f"mpool-{os.geteuid()}"),
    )
    cache = CodeCache(file_name(), folders, compile_kernels)
    return cache.contents(lambda problem: _notice(f"{problem}; set MPOOL_CACHE_DIR"))
