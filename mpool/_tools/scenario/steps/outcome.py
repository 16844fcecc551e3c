"""How a replay ends."""

from collections.abc import Mapping
from typing import NamedTuple

from leakcheck._spi import Findings


class Failure(Exception):
    """An expectation or an invariant does not hold. `rule` says which, in words that shrinking keeps."""

    def __init__(self, message: str, rule: str = "expectation", line: int = 0) -> None:
        super().__init__(message)
        self.rule = rule
        self.line = line


class Skip(Exception):
    """This machine lacks what the file requires."""


class Outcome(NamedTuple):
    verdict: str  # PASS, SKIP, FAIL, or ERROR for a malformed file.
    message: str = ""
    line: int = 0
    rule: str = ""
    reports: tuple[Findings, ...] = ()
    warnings: tuple[str, ...] = ()
    stats: Mapping[str, int] = {}  # Summed over its runtimes, each just before it finalized.
    calls: Mapping[tuple[str, str], int] = {}  # How many the transports got, by target and name.
    failed_calls: int = 0
    passed_over: frozenset[int] = frozenset()  # After `tolerate`: the lines whose variable was never made.
