"""The files that a command line names: scenarios, folders of them, those that ship with mpool, and outputs."""

import os
from pathlib import Path
from typing import NamedTuple

from btl._spi import did_you_mean
from leakcheck._spi import InputError
from mpool._base.package import PACKAGE_FOLDER

SUFFIX = ".scn"
_PACKAGE = Path(PACKAGE_FOLDER).resolve()


class Found(NamedTuple):
    path: str
    title: str
    was_named: bool  # As opposed to being found in a folder.


def shipped_folder() -> Path:
    """Finds the shipped scenarios, which are inside the package in a wheel and beside it in a checkout."""
    inside = _PACKAGE / "scenarios"
    return inside if inside.is_dir() else _PACKAGE.parent / "scenarios"


def _in_folder(folder: str) -> list[str]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [
            os.path.join(parent, name)
            for name in sorted(names)
            if name.lower().endswith(SUFFIX) and name[0] != "."
        ]
    return found


def find(names: list[str], *, shipped: bool) -> list[Found]:
    root = str(shipped_folder()) if shipped else ""
    found = []
    for name in names or [""]:
        path = os.path.join(root, name)
        if shipped and not os.path.exists(path):
            path += SUFFIX
            if not os.path.exists(path):
                known = [os.path.relpath(each, root).removesuffix(SUFFIX) for each in _in_folder(root)]
                raise InputError(
                    f"no shipped scenario is named {name!r}.{did_you_mean(name, known)} --list shows them."
                )
        is_folder = os.path.isdir(path)
        paths = _in_folder(path) if is_folder else [path]
        if not paths:
            raise InputError(f"{name}: there is no {SUFFIX} file in this folder")
        found += [
            Found(each, os.path.relpath(each, root) if shipped else each, not is_folder) for each in paths
        ]
    return found


def write(path: str, text: str) -> None:
    try:
        os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
