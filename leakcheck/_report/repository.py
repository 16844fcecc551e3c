"""Finds a stack's source files in the user's repository, wherever the program was built or run."""

import filecmp
import os
import re
import subprocess
import zlib
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from leakcheck._analysis.findings import Error, Leak
from leakcheck._ledger.stacks import Frame, Stack

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_SYSTEM_SOURCE = re.compile(
    r"<frozen |/usr/(?:include|lib|lib64)/|/rustc/|.*/(?:lib|lib64)/python3[.\d]*t?/|.*/include/c\+\+/"
)
_SYSTEM_LIBRARY = re.compile(r"(?:/usr)?/lib(?:64)?/")
_GIT_SECONDS = 30
_MAX_FOLDERS = 40


class Source(NamedTuple):
    """Where a frame is, in terms that another checkout shares."""

    path: str = ""  # From the repository's root, or empty for a file that is not there.
    digest: str = ""  # Of the line's text without its spaces, or empty if that could not be read.


def is_installed(frame: Frame) -> bool:
    """Whether the frame's code came with the system, with Python or from a package."""
    is_in_library = _SYSTEM_LIBRARY.match(frame.library) or _INSTALLED.match(frame.library)
    return bool(is_in_library or _SYSTEM_SOURCE.match(frame.file) or _INSTALLED.match(frame.file))


def _root() -> str:
    try:
        folder = Path.cwd()
    except FileNotFoundError:  # The program removed it.
        return os.devnull
    checkouts = (str(parent) for parent in (folder, *folder.parents) if os.path.exists(parent / ".git"))
    named = os.environ.get("GITHUB_WORKSPACE") or os.environ.get("CI_PROJECT_DIR")
    return os.path.realpath(next(checkouts, named or folder))


class Repository:
    """The git checkout around the current folder. Without one, it is the CI job's folder or the current one."""

    def __init__(self) -> None:
        self.root = _root()
        # Stacks repeat their frames, so each file is looked up and read once.
        self._path = cache(self._path_of)
        self._lines = cache(self._lines_of)
        self._is_ours = cache(self._belongs)

    def has(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self.root, path))

    def _path_of(self, file: str) -> str:
        if installed := _INSTALLED.match(file):
            # The project's own package, after `pip install .`.
            inside = os.path.normpath(file[installed.end() :])
            paths = () if inside.startswith(("/", "..")) else (inside, f"src/{inside}", f"python/{inside}")
            return next(filter(self.has, paths), "")
        if _SYSTEM_SOURCE.match(file):
            return ""
        if os.path.isfile(file) and (real := Path(os.path.realpath(file))).is_relative_to(self.root):
            return str(real.relative_to(self.root))
        # It was built or run in another checkout, so the longest ending that exists here is taken.
        parts = [part for part in os.path.normpath(file).split("/") if part not in ("", "..")][-_MAX_FOLDERS:]
        return next(filter(self.has, ("/".join(parts[start:]) for start in range(len(parts)))), "")

    def _lines_of(self, path: str) -> list[bytes]:
        try:
            return Path(self.root, path).read_bytes().splitlines()
        except OSError:
            return []

    def source(self, frame: Frame) -> Source:
        path = self._path(frame.file) if frame.file and not _SYSTEM_LIBRARY.match(frame.library) else ""
        if not path or not 0 < frame.line <= len(lines := self._lines(path)):
            return Source(path)
        return Source(path, f"{zlib.crc32(b''.join(lines[frame.line - 1].split())):08x}")

    @cached_property
    def _listed(self) -> frozenset[str]:
        """The files that git has or would add. That leaves out build folders and submodules."""
        command = "git", "-C", self.root, "ls-files", "-z", "--cached", "--others", "--exclude-standard"
        try:
            listing = subprocess.run(command, capture_output=True, check=True, timeout=_GIT_SECONDS).stdout
        except (OSError, subprocess.SubprocessError):
            return frozenset()
        return frozenset(os.fsdecode(listing).split("\0")[:-1])

    def _belongs(self, file: str, path: str) -> bool:
        if self._listed and path not in self._listed:
            return False
        try:
            # A dependency's util.c is not ours for sharing a name with one of our files.
            return not os.path.isfile(file) or filecmp.cmp(file, os.path.join(self.root, path))
        except OSError:
            return False

    def path(self, frame: Frame) -> str:
        """Returns the path by which a pull request shows the frame's file, or nothing if it cannot."""
        path = self.source(frame).path
        return path if path and self._is_ours(frame.file, path) else ""

    def frames(self, stack: Stack) -> Stack:
        """Returns the frames that are in the repository, with relative paths."""
        return tuple(
            frame._replace(file=path, line=max(frame.line, 1))
            for frame in stack
            if (path := self.path(frame))
        )

    def place_of(self, found: Leak | Error) -> Frame | None:
        """Returns the innermost such frame. If a finding's own stack has none, those related to it are tried."""
        stacks = found.stack, *(stack for _, stack in found.related)
        return next((frame for stack in stacks for frame in self.frames(stack)), None)

    def width(self, frame: Frame) -> int:
        """Returns the length of the line of a frame that has a relative path."""
        lines = self._lines(frame.file) if self.has(frame.file) else []
        return len(b"".join(lines[frame.line - 1 : frame.line]).decode(errors="replace"))
