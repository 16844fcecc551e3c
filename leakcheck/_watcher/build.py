"""Builds the watcher at first use, into a cache that nobody else can write."""

import fcntl
import hashlib
import os
import shlex
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from leakcheck._watcher.protocol import c_declarations

LIBRARY_PREFIX = "leakcheck-watcher-"
_SOURCES = Path(__file__).with_name("c")
_SECONDS = 120
_FLAGS = (
    *("-std=gnu11", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing"),
    *("-O2", "-foptimize-sibling-calls"),  # dlsym must pass its caller on.
    *(
        "-fasynchronous-unwind-tables",
        "-static-libgcc",
    ),  # An unwinder of our own loads and allocates nothing.
    "-Wl,-z,now",
)


class BuildError(Exception):
    pass


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]


def _stem() -> str:
    """Names all that the library depends on. A home folder may be shared by unlike hosts."""
    libc = os.confstr("CS_GNU_LIBC_VERSION") if "CS_GNU_LIBC_VERSION" in os.confstr_names else None
    if not libc:
        raise BuildError("the watcher needs glibc")
    recipe = repr((c_declarations(), _FLAGS, libc, os.uname().machine)).encode()
    return LIBRARY_PREFIX + _digest(
        b"".join([recipe, *map(Path.read_bytes, sorted(_SOURCES.glob("*.[ch]")))])
    )


def _is_private(path: Path) -> bool:
    status = path.lstat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _folders(last_resort: Path) -> Iterator[Path]:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for folder in (
        Path(home, "leakcheck"),
        last_resort.with_name(f"leakcheck-cache-{os.geteuid()}"),
        last_resort,
    ):
        # LD_PRELOAD cannot quote its separators, and the loader expands a dollar sign.
        if folder.is_absolute() and set(" :$").isdisjoint(str(folder)):
            with suppress(OSError):
                folder.mkdir(0o755, parents=True, exist_ok=True)
                if _is_private(folder) and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
                    yield folder


def _cached(folder: Path, stem: str) -> Path | None:
    """A library's name ends in the digest of its contents, since a damaged one would crash every program."""
    for path in folder.glob(f"{stem}-*.so"):
        if _is_private(path) and path.name == f"{stem}-{_digest(path.read_bytes())}.so":
            return path
    return None


def _compiler() -> list[str]:
    with suppress(ValueError):
        if chosen := shlex.split(os.environ.get("LEAKCHECK_CC", "")):
            return chosen
    # Not $CC, which in these projects is often mpicc or a cross-compiler.
    if found := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        return [found]
    raise BuildError("there is no C compiler on PATH. Install one, or name it in LEAKCHECK_CC")


def compile_to(output: Path, *flags: str) -> None:
    """As one translation unit, which is quicker and lets the path through `free` be inlined."""
    compiler = _compiler()
    unit = c_declarations() + "".join(f'#include "{path.name}"\n' for path in sorted(_SOURCES.glob("*.c")))
    command = [*compiler, *_FLAGS, *flags, f"-I{_SOURCES}", "-xc", "-", "-o", str(output), "-ldl"]
    try:
        result = subprocess.run(
            command, input=unit, capture_output=True, errors="replace", cwd=output.parent, timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = error.strerror if isinstance(error, OSError) else f"it took more than {_SECONDS} s"
        raise BuildError(f"the C compiler {compiler[0]} cannot be run: {cause}") from None
    if result.returncode or not output.exists():
        lines = [line for line in result.stderr.splitlines() if "error" in line] or result.stderr.splitlines()
        cause = lines[0][:300] if lines else f"status {result.returncode}"
        raise BuildError(f"{compiler[0]} could not build the watcher: {cause}")


def _build(folder: Path, stem: str) -> Path:
    with open(folder / "lock", "w") as lock:
        with suppress(OSError):  # The lock only saves the ranks of a job from all compiling at once.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if path := _cached(folder, stem):
            return path
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, "watcher.so")
            compile_to(built)
            built.chmod(0o644)
            return built.replace(folder / f"{stem}-{_digest(built.read_bytes())}.so")


def library(last_resort: Path) -> Path:
    """The watcher's path. `last_resort` is a private temporary folder, for when no cache will do."""
    stem = _stem()
    for folder in _folders(last_resort):
        with suppress(OSError):
            return _cached(folder, stem) or _build(folder, stem)
    raise BuildError(
        "there is no private folder that can hold a library and has no space, colon or dollar sign in its path."
        " Set XDG_CACHE_HOME to one"
    )
