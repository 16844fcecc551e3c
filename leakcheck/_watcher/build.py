"""What the watcher is built from, and where the built library lies. tools/build_libraries.py builds it."""

import os
import shutil
from pathlib import Path

from leakcheck._support.built import BuiltLibrary, source_files, source_text
from leakcheck._watcher.protocol import c_declarations

LIBRARY_PREFIX = "leakcheck-watcher-"
_FOLDER = os.path.dirname(os.path.abspath(__file__))
SOURCES = os.path.join(_FOLDER, "c")
FLAGS = (
    *("-std=gnu11", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing"),
    *("-O2", "-foptimize-sibling-calls"),  # dlsym must pass its caller on.
    "-fasynchronous-unwind-tables",
    "-static-libgcc",  # An unwinder of our own loads and allocates nothing.
    "-Wl,--wrap=_Unwind_Find_FDE",  # See loader.c.
    "-Wl,-z,now",
    "-Wl,--as-needed",  # The compiler may be a wrapper such as mpicc, which names libraries of its own.
)


class BuildError(Exception):
    pass


def translation_unit() -> str:
    """All the sources as one, which compiles quicker and lets the path through `free` be inlined."""
    names = (os.path.relpath(path, SOURCES) for path in source_files(SOURCES, ".c"))
    return c_declarations() + "".join(f'#include "{name}"\n' for name in names)


WATCHER = BuiltLibrary(
    os.path.join(_FOLDER, "lib", f"{LIBRARY_PREFIX}{os.uname().machine}.so"),
    SOURCES,
    lambda: [*FLAGS, translation_unit(), *map(source_text, source_files(SOURCES, ".c", ".h"))],
)


def _why_not_preloadable(folder: Path) -> str:
    # LD_PRELOAD cannot quote its separators, and the loader expands a dollar sign.
    if not set(" :$").isdisjoint(str(folder)):
        return f"{folder} has a space, a colon or a dollar sign in its path"
    return f"{folder} is mounted noexec" if os.statvfs(folder).f_flag & os.ST_NOEXEC else ""


def library(last_resort: Path) -> Path:
    """Returns the watcher's path. If it cannot be preloaded from where it lies, it is copied to `last_resort`."""
    if problem := WATCHER.problem():
        raise BuildError(problem)
    installed = Path(WATCHER.path)
    if not (first_cause := _why_not_preloadable(installed.parent)):
        return installed
    if second_cause := _why_not_preloadable(last_resort):
        raise BuildError(
            f"the watcher cannot be preloaded, because {first_cause}, and {second_cause}. Set TMPDIR to another folder"
        )
    try:
        return Path(shutil.copy(installed, last_resort))
    except OSError as error:
        raise BuildError(
            f"the watcher must be copied, because {first_cause}, and that failed: {error}"
        ) from None
