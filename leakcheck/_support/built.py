"""A shared library that is built with the package: the watcher, or mpool's kernels.

A wheel holds the library and none of its source. A checkout holds both, and a stamp with the checksum of what the
library was built from. So only a checkout can be out of date, and only a checkout pays for finding that out.
"""

import os
import zlib
from collections.abc import Callable, Iterable


def source_files(folder: str, *suffixes: str) -> list[str]:
    """Returns the files with these suffixes, however deep under `folder`. An editor's hidden files are left out."""
    return sorted(
        os.path.join(parent, name)
        for parent, _, names in os.walk(folder)
        for name in names
        if name.endswith(suffixes) and not name.startswith(".")
    )


def source_text(path: str) -> str:
    with open(path, encoding="utf-8") as file:
        return file.read()


class BuiltLibrary:
    """`sources` is a folder that no wheel has. `inputs` returns, as texts, all that the library is made from."""

    def __init__(self, path: str, sources: str, inputs: Callable[[], Iterable[str]]) -> None:
        self.path, self.stamp = path, f"{path}.stamp"
        self._sources, self._inputs = sources, inputs

    def checksum(self) -> str:
        return f"{zlib.crc32(chr(0).join(self._inputs()).encode()):08x}"

    def problem(self, target: str = "build") -> str:
        """Says why the library must not be loaded, or returns "". `target` is the make target that builds it."""
        if not os.path.isdir(self._sources):
            return "" if os.path.exists(self.path) else f"this installation has no {self.path}"
        remedy = f"Run `make {target}` in its checkout"
        try:
            os.stat(self.path)
            is_current = source_text(self.stamp) == self.checksum()
        except FileNotFoundError:
            return f"{self.path} has not been built. {remedy}"
        except OSError as error:
            return f"cannot compare {self.path} with its source: {error}"
        return "" if is_current else f"the source of {self.path} has changed since it was built. {remedy}"
