"""What the watcher is built from, and where the built library lies. tools/build_libraries.py builds it."""

import os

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


def translation_unit() -> str:
    """All the sources as one, which compiles quicker and lets the path through `free` be inlined."""
    names = (os.path.relpath(path, SOURCES) for path in source_files(SOURCES, ".c"))
    return c_declarations() + "".join(f'#include "{name}"\n' for name in names)


WATCHER = BuiltLibrary(
    os.path.join(_FOLDER, "lib", f"{LIBRARY_PREFIX}{os.uname().machine}.so"),
    SOURCES,
    lambda: [*FLAGS, translation_unit(), *map(source_text, source_files(SOURCES, ".c", ".h"))],
)
