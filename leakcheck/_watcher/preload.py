"""Gets the watcher into a program, and says where that cannot be done."""

import os
import re
import shutil
import stat
import struct
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from leakcheck._analysis.findings import Error
from leakcheck._ledger.journal import RUN_VARIABLE
from leakcheck._watcher.board import Board, Note
from leakcheck._watcher.build import LIBRARY_PREFIX, WATCHER
from leakcheck._watcher.protocol import ANY_LINK_ORDER, MUSL_LOADER

_PT_INTERP = 3
_SETGID = stat.S_ISGID | stat.S_IXGRP
_MAX_INTERPRETERS = 5  # As in the kernel.
_CAUSES = {
    Note.STATIC: "is statically linked",
    Note.FOREIGN: "is built for another architecture or C library",
    Note.MAY_GAIN_PRIVILEGE: "is setuid, setgid or has capabilities",
    Note.SHUT_OUT: "ran as another user or in a sandbox, and could not reach the watcher or the ledger",
    Note.OLD_VERSION: "is bound to an old version of a watched function",
}
# These are static, and hide nothing. ldconfig pins nothing, and every program that imports torch runs it. The loader
# and valgrind's tools load another program, and the watcher with it.
_HIDES_NOTHING = re.compile(
    r"(/usr)?/s?bin/ldconfig(\.real)?|.*/ld(64|-linux.*)?\.so[.\d]*|.*/valgrind/[\w-]+-linux"
)


def environment(library: Path | None) -> dict[str, str]:
    """Returns the variables to set. An outer leakcheck's watcher is removed, even if `library` is None."""
    given = re.split("[ :]", os.environ.get("LD_PRELOAD", ""))
    others = [path for path in given if path and not os.path.basename(path).startswith(LIBRARY_PREFIX)]
    if library is None:
        return {"LD_PRELOAD": ":".join(others)} if any(given) and others != given else {}
    return {
        "LD_PRELOAD": ":".join([str(library), *others]),
        "ASAN_OPTIONS": ":".join(filter(None, [ANY_LINK_ORDER, os.environ.get("ASAN_OPTIONS")])),
    }


def _why_not_loadable(library: Path) -> str:
    # LD_PRELOAD cannot quote its separators, and the loader expands a dollar sign.
    if not set(" :$").isdisjoint(str(library.parent)):
        return f"{library.parent} has a space, a colon or a dollar sign in its path"
    if os.statvfs(library).f_flag & os.ST_NOEXEC:
        return f"{library.parent} is mounted noexec"
    # It is tried in a shell that does nothing, so that the loader never complains in the program's output.
    variables = {"LD_PRELOAD": str(library), RUN_VARIABLE: ""}
    with suppress(OSError):
        result = subprocess.run(["/bin/sh", "-c", ""], env=variables, capture_output=True)
        if result.returncode or result.stderr:
            said = os.fsdecode(result.stderr).partition("\n")[0].removesuffix(": ignored.")
            return said or f"status {result.returncode}"
    return ""


def _is_readable_by_all(library: Path) -> bool:
    parents = *library.parents, *library.resolve().parents
    can_enter = all(each.stat().st_mode & stat.S_IXOTH for each in parents)
    return can_enter and bool(library.stat().st_mode & stat.S_IROTH)


def library(folder: Path) -> tuple[Path | None, str]:
    """Returns the library to preload, or else why there is none.

    That is a copy in `folder` if the installed one cannot be loaded, or if a child of root's that changes its user
    could not read it.
    """
    if problem := WATCHER.problem():
        return None, problem
    installed = Path(WATCHER.path)
    cause = _why_not_loadable(installed)
    if not cause and (os.geteuid() or _is_readable_by_all(installed)):
        return installed, ""
    try:
        copy = shutil.copyfile(installed, folder / installed.name)
        copy.chmod(0o644)
        copys_cause = _why_not_loadable(copy)
    except OSError as error:
        copys_cause = str(error)
    if not copys_cause:
        return copy, ""
    (folder / installed.name).unlink(missing_ok=True)  # The ledger needs the space.
    if not cause:
        return installed, ""
    remedy = "Set TMPDIR to another folder, or install it again"
    return None, f"the watcher cannot be loaded: {cause}. Nor can a copy: {copys_cause}. {remedy}"


def gains_privilege(program: str) -> bool:
    """Whether the program is setuid or the like. The loader then ignores LD_PRELOAD, and tracing it would disarm it."""
    with suppress(OSError):
        status = os.stat(path := shutil.which(program) or program)
        return not os.statvfs(path).f_flag & os.ST_NOSUID and bool(
            ((status.st_mode & stat.S_ISUID) and status.st_uid != os.getuid())
            or ((status.st_mode & _SETGID) == _SETGID and status.st_gid != os.getgid())
            or (os.getuid() and "security.capability" in os.listxattr(path))
        )
    return False


def _head(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(1 << 14)
    return b""


def _platform(elf: bytes) -> bytes:
    return elf[4:6] + elf[18:20]  # Word size, byte order and machine.


def obstacle(program: str, depth: int = 0) -> tuple[Note, str] | None:
    """Returns what keeps the watcher out of a program, and the file that is to blame."""
    if not os.path.isfile(path := shutil.which(program) or ""):
        return None
    head = _head(path)
    if script := re.match(rb"#![ \t]*([^\s\0]+)", head):
        return obstacle(os.fsdecode(script[1]), depth + 1) if depth < _MAX_INTERPRETERS else None
    if head.startswith(b"\x7fELF"):
        if _platform(head) != _platform(_head(sys.executable)) or MUSL_LOADER.encode() in head[:2048]:
            return Note.FOREIGN, path
        with suppress(struct.error, OverflowError):
            table, size, count = struct.unpack_from("=Q14xHH", head, 32)
            kinds = [struct.unpack_from("=I", head, table + index * size)[0] for index in range(count)]
            if _PT_INTERP not in kinds:
                return Note.STATIC, path
    return (Note.MAY_GAIN_PRIVILEGE, path) if gains_privilege(path) else None


def not_watched(
    board: Board, program: str, failure: str, is_checked: Callable[[str], bool], *, must_watch: bool
) -> list[Error]:
    """Returns a warning for each program that was not watched. If none was, and one must be, they are errors.

    `failure` says why there was no watcher to load, and `is_checked` whether a child's path is of interest.
    """
    root = obstacle(program)
    notes = [root] if root else []
    for note, path in board.notes():
        if is_checked(path) and (note != Note.MAY_GAIN_PRIVILEGE or obstacle(path)):
            notes.append((note, path))
    causes = [f"{path} {_CAUSES[note]}" for note, path in notes if not _HIDES_NOTHING.fullmatch(path)]
    if board.is_full:
        causes.append("there were more such programs than can be listed")
    if not board.was_any_watched:
        causes = [failure] if failure else causes or [f"{program} never loaded the watcher"]
    is_warning = board.was_any_watched or not must_watch
    advice = (
        "Give --kernel-check=fail to go by the kernel's counts, or --native=no to do without native calls"
    )
    return [
        Error(
            "not-watched",
            f"Native calls were not watched: {cause}.",
            related=() if is_warning else ((advice, ()),),
            is_warning=is_warning,
        )
        for cause in dict.fromkeys(causes)
    ]
