"""Gets the watcher into a program, and says where that cannot be done."""

import os
import re
import shutil
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from leakcheck._watcher.build import LIBRARY_PREFIX
from leakcheck._watcher.protocol import PROGRAM_SUFFIX

_PT_INTERP = 3
_SETGID = stat.S_ISGID | stat.S_IXGRP
_MAX_INTERPRETERS = 5  # As in the kernel.
# ldconfig is static and pins nothing. ctypes.util.find_library runs it, so every program that imports torch does.
_PINS_NOTHING = re.compile(r"(/usr)?/s?bin/ldconfig(\.real)?")


def environment(library: Path | None) -> dict[str, str]:
    """Returns the variables to set. An outer leakcheck's watcher is removed, even if `library` is None."""
    given = re.split("[ :]", os.environ.get("LD_PRELOAD", ""))
    others = [path for path in given if path and not os.path.basename(path).startswith(LIBRARY_PREFIX)]
    if library is None:
        return {"LD_PRELOAD": ":".join(others)} if any(given) and others != given else {}
    return {
        "LD_PRELOAD": ":".join([str(library), *others]),
        # AddressSanitizer refuses to start behind a preloaded library, although ours passes everything on to it.
        "ASAN_OPTIONS": ":".join(filter(None, ["verify_asan_link_order=0", os.environ.get("ASAN_OPTIONS")])),
    }


def not_watched(cause: str) -> str:
    return f"Native calls were not watched: {cause}."


def _gains_privilege(path: str) -> bool:
    status = os.stat(path)
    if os.statvfs(path).f_flag & os.ST_NOSUID:
        return False
    return bool(
        ((status.st_mode & stat.S_ISUID) and status.st_uid != os.getuid())
        or ((status.st_mode & _SETGID) == _SETGID and status.st_gid != os.getgid())
        or (os.getuid() and "security.capability" in os.listxattr(path))
    )


def _head(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(1 << 14)


def _platform(elf: bytes) -> bytes:
    return elf[4:6] + elf[18:20]  # Word size, byte order and machine.


def _obstacle(path: str, depth: int = 0) -> str:
    if not os.path.isfile(path):
        return ""
    is_privileged = _gains_privilege(path)
    head = _head(path) if not is_privileged or os.access(path, os.R_OK) else b""
    if script := re.match(rb"#![ \t]*([^\s\0]+)", head):
        return _obstacle(os.fsdecode(script[1]), depth + 1) if depth < _MAX_INTERPRETERS else ""
    if is_privileged:
        return f"{path} is setuid, setgid or has capabilities"
    if not head.startswith(b"\x7fELF"):
        return ""
    if _platform(head) != _platform(_head(sys.executable)):
        return f"{path} is built for another architecture"
    table, size, count = struct.unpack_from("=Q14xHH", head, 32)
    kinds = [struct.unpack_from("=I", head, table + index * size)[0] for index in range(count)]
    is_the_loader = re.match(r"ld(64|-linux.*)?\.so", os.path.basename(path))
    return "" if _PT_INTERP in kinds or is_the_loader else f"{path} is statically linked"


def obstacles(*programs: str) -> Iterator[str]:
    """Yields a line for each of these programs that the loader would not put the watcher into."""
    for program in programs:
        with suppress(OSError, struct.error, OverflowError):
            if cause := _obstacle(shutil.which(program) or ""):
                yield not_watched(cause)


def programs_started(folder: Path) -> list[str]:
    """Returns the programs that the run's processes started, except those that are known to pin nothing."""
    started = (os.readlink(link) for link in folder.glob(f"*{PROGRAM_SUFFIX}") if link.is_symlink())
    return sorted(path for path in started if not _PINS_NOTHING.fullmatch(shutil.which(path) or path))
