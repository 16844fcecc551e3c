"""Builds the watcher at first use, into a cache that nobody else can write."""

import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from leakcheck._support.code_cache import CodeCache, source_digest, source_files, user_cache_folder
from leakcheck._watcher.protocol import c_declarations

LIBRARY_PREFIX = "leakcheck-watcher-"
_SOURCES = os.path.join(os.path.dirname(__file__), "c")
_SECONDS = 120
_FLAGS = (
    *("-std=gnu11", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing"),
    *("-O2", "-foptimize-sibling-calls"),  # dlsym must pass its caller on.
    *(
        "-fasynchronous-unwind-tables",
        "-static-libgcc",
    ),  # An unwinder of our own loads and allocates nothing.
    "-Wl,--wrap=_Unwind_Find_FDE",  # See loader.c.
    "-Wl,-z,now",
)


class BuildError(Exception):
    pass


def _file_name() -> str:
    """Names all that the library depends on, since unlike hosts may share a home folder."""
    libc = os.confstr("CS_GNU_LIBC_VERSION") if "CS_GNU_LIBC_VERSION" in os.confstr_names else None
    if not libc:
        raise BuildError("the watcher needs glibc")
    recipe = repr((c_declarations(), _FLAGS, libc, os.uname().machine))
    return f"{LIBRARY_PREFIX}{source_digest(recipe, source_files(_SOURCES, '.c', '.h'))}.so"


def _can_be_preloaded_from(folder: str) -> bool:
    # LD_PRELOAD cannot quote its separators, and the loader expands a dollar sign.
    return os.path.isabs(folder) and set(" :$").isdisjoint(folder)


def _compiler() -> list[str]:
    with suppress(ValueError):
        if chosen := shlex.split(os.environ.get("LEAKCHECK_CC", "")):
            return chosen
    # Not $CC, which in these projects is often mpicc or a cross-compiler.
    if found := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        return [found]
    raise BuildError("there is no C compiler on PATH. Install one, or name it in LEAKCHECK_CC")


def compile_to(output: Path, *flags: str) -> None:
    """Compiles the sources as one translation unit, which is quicker and lets the path through `free` be inlined."""
    compiler = _compiler()
    sources = (os.path.relpath(path, _SOURCES) for path in source_files(_SOURCES, ".c"))
    unit = c_declarations() + "".join(f'#include "{source}"\n' for source in sources)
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


def _build() -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "watcher.so")
        compile_to(built)
        return built.read_bytes()


def library(last_resort: Path) -> Path:
    """Returns the watcher's path. `last_resort` is a private temporary folder, for when no cache will do."""
    beside_it = last_resort.with_name(f"leakcheck-cache-{os.geteuid()}")
    folders = filter(
        _can_be_preloaded_from, (user_cache_folder("leakcheck"), str(beside_it), str(last_resort))
    )
    try:
        if path := CodeCache(_file_name(), folders, _build).path():
            return Path(path)
    except OSError as error:
        raise BuildError(f"the watcher could not be built: {error}") from None
    raise BuildError(
        "there is no private folder that can hold a library and has no space, colon or dollar sign in its path."
        " Set XDG_CACHE_HOME to one"
    )
