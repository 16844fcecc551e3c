"""Builds leakcheck's watcher, uring's slot table and mpool's kernels in the source tree, and prints their paths.

Only a library whose source has changed is compiled. $CC names the C compiler, which also links the kernels.
It also brings mpool/_native/functions.py up to date.
"""

import argparse
import importlib.util
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
runpy.run_path(str(ROOT / "tools/declare_builtins.py"))["rewrite"](ROOT / "mpool")  # mpool imports that file.

from btl._transports.uring import slots  # noqa: E402
from leakcheck._support.built import BuiltLibrary, source_text  # noqa: E402
from leakcheck._watcher.build import FLAGS, SOURCES, WATCHER, translation_unit  # noqa: E402
from mpool._native.layout import PAGE  # noqa: E402
from mpool._native.target import kernels_library  # noqa: E402

# An image that was built on one Arm machine may run on another, whose Linux has pages of another size.
PAGE_SIZES = {"aarch64": (4 << 10, 16 << 10, 64 << 10)}
URING = BuiltLibrary(slots.LIBRARY, os.path.dirname(slots.SOURCE), lambda: [source_text(slots.SOURCE)])


def c_compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CC", "")):
        if not shutil.which(chosen[0]):
            sys.exit(
                f"Building mpool from source needs a C compiler, and CC names {chosen[0]}, which was not found."
            )
        return chosen
    if found := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        return [found]
    sys.exit(
        "Building mpool from source needs a C compiler, and there is none on PATH."
        " Install one (Debian: gcc and libc6-dev), or name it in CC."
    )


def compile_watcher(output: Path) -> int:
    command = [*c_compiler(), *FLAGS, f"-I{SOURCES}", "-xc", "-", "-o", str(output), "-ldl"]
    return subprocess.run(command, input=translation_unit(), text=True, stdout=sys.stderr).returncode


def compile_uring(output: Path) -> int:
    flags = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-Wl,-z,now,--as-needed")
    return subprocess.call([*c_compiler(), *flags, slots.SOURCE, "-o", str(output)], stdout=sys.stderr)


def compile_kernels(page_bytes: int, is_checked: bool, parts_file: str, output: Path) -> int:
    if not importlib.util.find_spec("numba"):
        sys.exit(f"Compiling mpool's kernels needs Numba, and {sys.executable} does not have it.")
    environment = os.environ | {"MPOOL_DEBUG": str(int(is_checked))}
    script = [sys.executable, "-P", str(ROOT / "mpool/_kernels/__main__.py")]
    command = [*script, str(page_bytes), parts_file, str(output), *c_compiler()]
    return subprocess.call(command, env=environment, stdout=sys.stderr)


def build(library: BuiltLibrary, compile_to: Callable[[Path], int]) -> None:
    """The new file takes the old one's place whole, so a process that has the old one loaded is not harmed."""
    path, stamp = Path(library.path), Path(library.stamp)
    print(f"Compiling {path.name}", file=sys.stderr, flush=True)
    checksum = library.checksum()  # It is taken first, so that an edit during the build counts as a change.
    path.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        if compile_to(output := Path(scratch, path.name)):
            sys.exit(f"Compiling {path.name} failed.")
        stamp.unlink(missing_ok=True)
        output.replace(path)
    stamp.write_text(checksum)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--checked", action="store_true", help="the kernels that assert their invariants")
    kinds.add_argument("--for-wheel", action="store_true", help="for every page size, and reusing nothing")
    options = parser.parse_args()
    libraries: dict[BuiltLibrary, Callable[[Path], int]] = {WATCHER: compile_watcher, URING: compile_uring}
    for page_bytes in PAGE_SIZES.get(os.uname().machine, [PAGE]) if options.for_wheel else [PAGE]:
        kernels = kernels_library(page_bytes, is_checked=options.checked)
        parts_file = os.devnull if options.for_wheel else f"{kernels.path}.parts"
        libraries[kernels] = partial(compile_kernels, page_bytes, options.checked, parts_file)
    for library, compile_to in libraries.items():
        # What lies in the tree may have been linked to a newer glibc than the wheel is meant for.
        if options.for_wheel or library.problem():
            build(library, compile_to)
        print(Path(library.path).relative_to(ROOT))


if __name__ == "__main__":
    main()
