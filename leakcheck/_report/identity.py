"""What makes a finding the same one in another run. Baselines and fingerprints both go by it.

It is the finding's sort, and the chain of the project's own functions that led to it. Lines, addresses, folders,
processes and sizes are no part of it. Nor is a leak's kind, which depends on what happened to point at it, nor the
frames of Python and installed libraries, which change with their versions.
"""

import os
import re
from collections.abc import Callable
from functools import lru_cache
from itertools import groupby, takewhile
from typing import NamedTuple

from leakcheck._analysis.findings import Error, Leak
from leakcheck._ledger.stacks import Frame
from leakcheck._report.repository import Source, is_installed

_TEST_RUNNER = re.compile(r"/(_pytest|pluggy)/")
# Since Python 3.12, a comprehension has no frame.
_COMES_AND_GOES = ("<listcomp>", "<dictcomp>", "<setcomp>", "(below main)")
_BRACKETS = re.compile(r"\([^()]*\)|<[^<>]*>|\[[^\[\]]*\]|\{[^{}]*\}")
_BUILD_SUFFIX = re.compile(
    r"(\.(constprop|isra|part|cold|lto_priv|llvm|localalias|_omp_fn|__uniq)\b|@|::h[0-9a-f]{16}$).*| const\b.*"
)
_MAX_NAME = 2000


class Call(NamedTuple):
    function: str
    path: str  # In the repository, or else the file's name. Empty without debugging information.


class Identity(NamedTuple):
    sort: str
    calls: tuple[Call, ...]


@lru_cache(maxsize=4096)
def _bare_name(function: str) -> str:
    """Returns "pin" for "io::pin<int>(int) [clone .isra.0]", which is all that is known of it once it is inlined."""
    name, removed = function[:_MAX_NAME], 1
    while removed:
        name, removed = _BRACKETS.subn("", name)
    words = _BUILD_SUFFIX.sub("", name).rpartition("::")[2].split()
    return words[-1] if words else function


def call_of(frame: Frame, source: Source) -> Call:
    if frame.library and frame.function == "???":
        return Call(f"in {re.split(r'[.]|-[0-9]', os.path.basename(frame.library))[0]}", "")
    function = _bare_name(frame.function) if frame.library else frame.function
    return Call(function, source.path or os.path.basename(frame.file))


def identify(
    found: Leak | Error, source_of: Callable[[Frame], Source], depth: int | None = None
) -> tuple[Identity, tuple[str, ...]]:
    """Returns the identity that the first `depth` frames give, and the digest of the line of each of its calls."""
    sort, stack = "leak" if isinstance(found, Leak) else found.kind, found.stack[:depth]
    if isinstance(found, Error) and not stack:
        sort += " " + re.sub(r"/\S*/|0x[0-9a-f]+|\d[\d,.]*( [KMGT]iB| bytes?| B\b)?", "#", found.message)
    if stack and stack[0].library and not stack[0].file:  # The watched function.
        sort, stack = f"{sort} {stack[0].function}", stack[1:]
    frames = [
        (frame, source_of(frame))
        for frame in takewhile(lambda frame: not _TEST_RUNNER.search(frame.file), stack)
        if not frame.function.endswith(_COMES_AND_GOES)
    ]
    own = [(frame, source) for frame, source in frames if source.path or not is_installed(frame)]
    steps = [(call_of(frame, source), source.digest) for frame, source in own or frames]
    # A run of one call counts once: recursion varies in depth, and so do a stripped library's frames.
    steps = [next(run) for _, run in groupby(steps, lambda step: step[0])]
    return Identity(sort, tuple(call for call, _ in steps)), tuple(digest for _, digest in steps)
